import json
import os
import re
import shutil
import struct

import gguf
import pytest
from conftest import ROOT, error_message, run_lockstep
from model_files import FIXTURES, IDS, copy_folder, rewrite_gguf, score, update_json

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 4920734272\n"


@pytest.mark.parametrize("file", ["model.gguf", "qwen3/model.safetensors", "qwen3/config.json"])
def test_a_git_lfs_pointer_is_named_with_its_remedy(tmp_path, file):
    copy_folder("qwen3", tmp_path)
    (tmp_path / file).write_text(LFS_POINTER)
    message = error_message("score", tmp_path / file.split("/")[0], *IDS)
    assert file in message and "Git LFS pointer" in message and "git lfs pull" in message


def test_any_part_of_a_split_file_answers_as_the_whole_and_a_missing_one_is_named(tmp_path):
    rewrite_gguf("llama.gguf", tmp_path / "m.gguf", part_tensors=8)
    parts = [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    whole = score(FIXTURES / "llama.gguf")
    assert [score(part) for part in parts] == [whole] * 3
    parts[2].unlink()
    assert parts[2].name in error_message("score", parts[0], *IDS)


def test_the_fitted_context_and_concurrency_are_printed():
    log = run_lockstep("score", FIXTURES / "qwen3.5", *IDS, "--memory-limit", "16MB").stderr
    assert 256 <= int(re.search(r"context (\d+) tokens", log)[1]) < 32768
    assert "at once" in log and "recurrent states" in log


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_made():
    twin = [ROOT / "bench/configs/Qwen3.5-35B-A3B.json", "--format", "f32"]
    message = error_message("score", *twin, *IDS, "--memory-limit", "100MB", timeout=20)
    needed, free = map(int, re.search(r"needs (\d+) bytes.* but (\d+) bytes", message).groups())
    assert needed > 138e9 and free == 100e6 and "--memory-limit" in message


def test_info_describes_a_twin_that_does_not_fit_and_gives_true_figures(tmp_path):
    config = shutil.copy(ROOT / "bench/configs/Qwen3-8B.json", tmp_path / "huge.json")
    update_json(config, {"intermediate_size": 1 << 20})
    text, data = (
        run_lockstep("info", config, "--format", "f32", "--device", "cpu", *flags, check=False)
        for flags in ([], ["--json"])
    )
    assert (text.returncode, data.returncode) == (1, 1)
    assert "36 x feed-forward of width 1048576" in text.stdout and "a token" in text.stdout
    info = json.loads(data.stdout)
    needed, free = map(int, re.search(r"needs (\d+) bytes.* but (\d+) bytes", data.stderr).groups())
    assert (needed, free) == (info["memory"]["total_bytes"], info["memory"]["free_bytes"])
    assert needed >= info["stored_bytes"] + info["memory"]["weight_bytes"]
    assert 100e6 < free < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("kept", [0.0001, 0.003, 0.9])
@pytest.mark.parametrize("file", ["qwen3.gguf", "qwen3/model.safetensors"])
def test_a_truncated_file_is_called_so(tmp_path, file, kept):
    copy_folder("qwen3", tmp_path)
    content = (FIXTURES / file).read_bytes()
    (tmp_path / file).write_bytes(content[: int(len(content) * kept)])
    message = error_message("score", tmp_path / file.split("/")[0], *IDS)
    assert file in message and "truncated" in message


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen3", {"model_type": "mamba"}, '"mamba" is not supported; these are: gemma3, gemma4'),
        ("qwen3", {"hidden_size": 128}, "embed_tokens.weight has the shape [320, 64]"),
        ("qwen3", {"hidden_size": -1}, '"hidden_size" must be from 1'),
        ("qwen3", {"hidden_size": "wide"}, '"hidden_size" must be a 32-bit integer'),
        ("qwen3", {"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ("qwen3", {"num_hidden_layers": 1}, "has no place"),
        ("qwen3", {"model_type": "llama", "architectures": None}, "_norm.weight has no place in a Llama model"),
        ("qwen3", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ("qwen3", {"rope_parameters": {"rope_type": "longrope"}}, '"longrope" is not supported'),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, '"hqq" is not supported'),
        ("llama", {"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ("llama", {"sliding_window": 128}, "sliding-window attention"),
        ("qwen3.5", {"layer_types": ["linear_attention"]}, "1 layer types are listed for 3 layers"),
        ("qwen3-moe", {"num_experts_per_tok": 9}, '"num_experts_per_tok" must be from 1 to 8'),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "embed_tokens_per_layer.weight is missing"),
        ("gemma4", {"attention_k_eq_v": False}, "layers.2.self_attn.k_proj.weight has the shape"),
        ("gemma4", {"rope_parameters": {}}, '"rope_parameters" has no "sliding_attention"'),
        ("gemma4-moe", {"enable_moe_block": False}, "has no place in a Gemma 4 model"),
        ("kimi-linear", {"mla_use_nope": False}, "latent attention with RoPE"),
        ("kimi-linear", {"num_expert_group": 2}, "groups of experts"),
        ("glm5", {"indexer_types": ["full", "shared"]}, "share another's indexer"),
        ("glm5", {"index_topk": 30}, "30 tokens in pools of 4"),
        ("glm5", {"hc_mult": 2}, "2 residual streams"),
    ],
)
def test_a_config_that_is_unsupported_or_contradicts_the_tensors_names_the_cause(tmp_path, name, settings, cause):
    assert cause in error_message("score", copy_folder(name, tmp_path, **settings), *IDS)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"architecture": "rwkv7"}, '"rwkv7" is not supported'),
        ({"without": ["qwen3.embedding_length"]}, "qwen3.embedding_length is missing"),
        ({"without": ["blk.1.ffn_up.weight"]}, "blk.1.ffn_up.weight is missing"),
        ({"changed": {"qwen3.block_count": 1}}, "has no place"),
        ({"changed": {"qwen3.feed_forward_length": 64}}, "ffn_gate.weight has the shape [192, 64]"),
    ],
)
def test_a_gguf_file_that_is_unsupported_or_contradicts_itself_names_the_cause(tmp_path, edit, cause):
    assert cause in error_message("score", rewrite_gguf("qwen3.gguf", tmp_path / "m.gguf", **edit), *IDS)


@pytest.mark.parametrize(("type_id", "named"), [(34, "TQ1_0"), (999, "999")])
def test_an_unknown_tensor_type_is_named(tmp_path, type_id, named):
    content = bytearray((FIXTURES / "block-types.gguf").read_bytes())
    name = b"blk.0.ffn_up.weight"
    struct.pack_into("<I", content, content.index(name) + len(name) + 4 + 2 * 8, type_id)
    (tmp_path / "m.gguf").write_bytes(content)
    message = error_message("score", tmp_path / "m.gguf", *IDS)
    assert name.decode() in message and named in message


def test_too_many_tokens_are_refused_with_both_numbers():
    message = error_message("score", FIXTURES / "llama", "--ids", ",".join(["7"] * 100), "--context", "64")
    assert "100" in message and "64" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    config = copy_folder("qwen3", tmp_path) / "config.json"
    config.write_bytes(f"\n{config.read_text()}\n\n".replace("\n", "\r\n").encode(encoding))
    assert score(config.parent) == score(FIXTURES / "qwen3")


def test_rope_settings_read_alike_in_the_old_and_the_new_style(tmp_path):
    scaling = json.loads((FIXTURES / "llama/config.json").read_text())["rope_parameters"]
    base = scaling.pop("rope_theta")
    old = copy_folder("llama", tmp_path / "old", rope_parameters=None, rope_theta=base, rope_scaling=scaling)
    unscaled = copy_folder("llama", tmp_path / "unscaled", rope_parameters=None, rope_theta=base)
    assert score(old) == score(FIXTURES / "llama")
    assert score(old)["logprobs"] != score(unscaled)["logprobs"]


def test_a_file_without_its_mtp_block_runs_with_the_same_bits(tmp_path):
    block = [tensor.name for tensor in gguf.GGUFReader(FIXTURES / "qwen3.5.gguf").tensors if "blk.3." in tensor.name]
    plain = rewrite_gguf("qwen3.5.gguf", tmp_path / "m.gguf", without=block)
    assert score(plain) == score(FIXTURES / "qwen3.5.gguf")
    infos = [json.loads(run_lockstep("info", model, "--json").stdout) for model in (plain, FIXTURES / "qwen3.5.gguf")]
    assert [info["draft_head"] for info in infos] == [False, True]


def test_info_gives_the_publishers_defaults(tmp_path):
    folder = copy_folder("qwen3.5-moe", tmp_path)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "eos_token_id": [2, 0]}')
    info = json.loads(run_lockstep("info", folder, "--json").stdout)
    assert info["generation"] == {"stop_tokens": [2, 0], "temperature": 0.6, "top_k": 20}
    assert (info["family"], info["layers"], info["recurrent_layers"]) == ("Qwen3.5-MoE", 2, 1)
    assert "3 of 8 experts of width 64 and a shared one" in run_lockstep("info", folder).stdout


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3-moe"])
def test_a_twin_has_the_tensors_and_settings_that_llama_cpps_converter_writes(tmp_path, name):
    def contents(path):
        reader = gguf.GGUFReader(path)
        prefix = reader.fields["general.architecture"].contents()
        settings = {key: field.contents() for key, field in reader.fields.items() if key.startswith(prefix)}
        return settings, {tensor.name: (tensor.tensor_type, list(tensor.shape)) for tensor in reader.tensors}

    run_lockstep("twin", FIXTURES / name, "--format", "q8_0", "-o", tmp_path / "twin.gguf")
    settings, tensors = contents(tmp_path / "twin.gguf")
    their_settings, their_tensors = contents(FIXTURES / f"{name}.gguf")
    assert tensors == their_tensors
    their_settings.pop("qwen3moe.feed_forward_length", None)  # No layer has that feed-forward.
    assert settings | their_settings == settings


def test_windows_take_no_room_that_grows_with_the_context(tmp_path):
    def memory(**settings):
        folder = copy_folder("gemma4", tmp_path / str(len(list(tmp_path.iterdir()))), **settings)
        return json.loads(run_lockstep("info", folder, "--device", "cpu", "--json").stdout)["memory"]

    narrow, wide = memory(), memory(sliding_window=1024)
    assert narrow["bytes_per_token"] == wide["bytes_per_token"] == pytest.approx(2 * 512 * 2, abs=8)  # the global layer
    assert 4 * narrow["bytes_per_recurrent_state"] < wide["bytes_per_recurrent_state"] < 1.2 * 2 * 1024 * 2 * 2 * 64 * 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4", {"sliding_window": 2}),
        ("gemma4", {"final_logit_softcapping": 9}),
        ("kimi-linear", {"routed_scaling_factor": 1}),
        ("glm5", {"swiglu_limit": 1}),
        ("glm5", {"index_topk": 4}),
        ("glm5", {"hc_sinkhorn_iters": 1}),
    ],
)
def test_a_setting_that_changes_the_results_changes_the_fingerprint(tmp_path, name, settings):
    assert score(copy_folder(name, tmp_path, **settings))["fingerprint"] != score(FIXTURES / name)["fingerprint"]


def test_a_twin_never_overwrites_a_folder(tmp_path):
    folder = copy_folder("qwen3", tmp_path)
    assert "exists already" in error_message("twin", folder, "--format", "bf16", "-o", folder)
    assert score(folder) == score(FIXTURES / "qwen3")
