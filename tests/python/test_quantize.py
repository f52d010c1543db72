import json
import os
import resource
import shutil
import signal
import subprocess
import time

import gguf
import numpy as np
import pytest
from conftest import PROGRAM, ROOT, error_message, run_lockstep
from tokenizers import Tokenizer, decoders, models, normalizers, trainers

MODELS = ROOT / "tests" / "fixtures" / "models"
# The converter may join these. llama.cpp also reads them apart, as we write them.
FUSED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "hc_attn_down_inject": ["hc_attn_down", "hc_attn_inject"],
    "hc_ffn_down_inject": ["hc_ffn_down", "hc_ffn_inject"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}
TEXT = "It's 2048 o'clock, naïve 世界!\n\n  The fox  runs. 🦊"


def quantize(model, weight_format, output, *options):
    assert run_lockstep("quantize", model, "--format", weight_format, "-o", output, *options).stdout == f"{output}\n"
    return output


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def logprobs(model):
    ids = ",".join(str(7 * index % 250) for index in range(40))
    result = run_lockstep("score", model, "--ids", ids, "--device", "reference", "--json")
    return np.array(json.loads(result.stdout)["logprobs"][1:])


def token_ids(model, folder):
    (folder / "text").write_text(TEXT)
    return json.loads(run_lockstep("tokenize", model, "--file", folder / "text").stdout)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3.5",
        "qwen3-moe",
        "qwen3.5-moe",
        "qwen4-exp",
        "gemma3",
        "gemma4",
        "gemma4-e2b",
        "kimi-linear",
    ],
)
def test_q8_0_has_the_tensors_that_llama_cpps_converter_writes(tmp_path, name):
    ours = tensors(quantize(MODELS / name, "q8_0", tmp_path / "m.gguf"))
    theirs = tensors(MODELS / f"{name}.gguf")
    for key, tensor in theirs.items():
        role = key.split(".")[-2]
        parts = [ours.pop(key.replace(role, part)) for part in FUSED.get(role, [role])]
        # The converter narrows this one convolution to F16.
        kind = gguf.GGMLQuantizationType.F32 if role == "ple_conv1d" else tensor.tensor_type
        assert {part.tensor_type for part in parts} == {kind}, key
        joined = np.concatenate([np.atleast_2d(values(part)) for part in parts], axis=-2)
        np.testing.assert_allclose(joined.ravel(), values(tensor).ravel(), rtol=1e-6, err_msg=key)
    assert not ours
    np.testing.assert_allclose(logprobs(tmp_path / "m.gguf"), logprobs(MODELS / f"{name}.gguf"), atol=1e-3)
    assert token_ids(tmp_path / "m.gguf", tmp_path) == token_ids(MODELS / name, tmp_path)


@pytest.mark.parametrize(("name", "suffix"), [("modelopt", "_exps"), ("compressed-tensors", "")])
def test_nvfp4_weights_keep_their_values(tmp_path, name, suffix):
    exact = tensors(quantize(MODELS / name, "f32", tmp_path / "f32.gguf"))
    packed = tensors(quantize(MODELS / name, "nvfp4", tmp_path / "nvfp4.gguf"))
    for role in [f"ffn_gate{suffix}", f"ffn_down{suffix}"]:
        scale = packed[f"blk.0.{role}.scale"].data.reshape((-1, 1, 1) if suffix else ())
        np.testing.assert_array_equal(
            values(packed[f"blk.0.{role}.weight"]) * scale, exact[f"blk.0.{role}.weight"].data
        )


def test_an_mtp_head_has_no_scale_tensors_which_llama_cpp_would_refuse(tmp_path):
    names = tensors(quantize(MODELS / "qwen3.5", "nvfp4", tmp_path / "m.gguf"))
    assert "blk.2.ffn_up.scale" in names and "blk.3.nextn.eh_proj.weight" in names
    assert [name for name in names if name.startswith("blk.3.") and name.endswith(".scale")] == []


@pytest.mark.parametrize(("name", "warns"), [("kimi-linear", True), ("gemma4", False)])
def test_a_file_that_only_lockstep_can_read_brings_a_warning(tmp_path, name, warns):
    log = run_lockstep("quantize", MODELS / name, "--format", "nvfp4", "-o", tmp_path / "m.gguf").stderr
    assert ("llama.cpp" in log) == warns


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    config = json.loads((MODELS / "qwen3" / "config.json").read_text())
    config.pop("layer_types", None)
    config |= {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "tie_word_embeddings": False}
    (folder / "wide.json").write_text(json.dumps(config))
    run_lockstep("twin", folder / "wide.json", "--format", "bf16", "-o", folder / "model")
    return folder / "model", tensors(quantize(folder / "model", "f32", folder / "f32.gguf"))


@pytest.mark.parametrize(
    ("weight_format", "body", "head", "bound"),
    [
        ("q4_0", "Q4_0", "Q4_0", 0.09),
        ("q4_1", "Q4_1", "Q4_1", 0.09),
        ("q5_0", "Q5_0", "Q5_0", 0.045),
        ("q5_1", "Q5_1", "Q5_1", 0.045),
        ("q4_k", "Q4_K", "Q4_K", 0.07),
        ("q5_k", "Q5_K", "Q5_K", 0.04),
        ("q4_k_m", "Q4_K", "Q6_K", 0.07),
        ("q5_k_m", "Q5_K", "Q6_K", 0.04),
        ("q6_k", "Q6_K", "Q6_K", 0.02),
        ("nvfp4", "NVFP4", "NVFP4", 0.09),
    ],
)
def test_the_gguf_package_reads_each_recipe_back(tmp_path, wide_model, weight_format, body, head, bound):
    model, exact = wide_model
    ours = tensors(quantize(model, weight_format, tmp_path / "m.gguf"))
    assert [ours[name].tensor_type.name for name in ["blk.1.ffn_up.weight", "output.weight"]] == [body, head]
    for name, tensor in exact.items():
        scale = ours.get(name.replace(".weight", ".scale"))
        error = values(ours[name]) * (scale.data[0] if scale else 1) - tensor.data
        assert np.linalg.norm(error) <= bound * np.linalg.norm(tensor.data), name
        if ours[name].tensor_type.name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1"):
            np.testing.assert_array_equal(ours[name].data, gguf.quantize(tensor.data, ours[name].tensor_type))
    one_thread = quantize(model, weight_format, tmp_path / "one.gguf", "--threads", 1)
    assert one_thread.read_bytes() == (tmp_path / "m.gguf").read_bytes()


def test_a_gguf_source_gives_the_same_tensors_and_tokens(tmp_path):
    direct = quantize(MODELS / "qwen3.5", "q4_k_m", tmp_path / "direct.gguf")
    again = quantize(quantize(MODELS / "qwen3.5", "f32", tmp_path / "f32.gguf"), "q4_k_m", tmp_path / "again.gguf")
    np.testing.assert_array_equal(logprobs(again), logprobs(direct))
    assert token_ids(again, tmp_path) == token_ids(direct, tmp_path)


@pytest.fixture
def model_copy(tmp_path):
    return shutil.copytree(MODELS / "qwen3", tmp_path / "model")


def test_a_sentencepiece_vocabulary_keeps_its_ids(tmp_path, model_copy):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.ByteFallback()
    size = json.loads((model_copy / "config.json").read_text())["vocab_size"]
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(
        ["The fox runs", "runs"], trainers.BpeTrainer(vocab_size=size, special_tokens=reserved)
    )
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][:1]
    (model_copy / "tokenizer.json").write_text(json.dumps(saved))
    (model_copy / "tokenizer_config.json").unlink()
    assert saved["model"]["merges"]
    assert token_ids(quantize(model_copy, "q8_0", tmp_path / "m.gguf"), tmp_path) == tokenizer.encode(TEXT).ids


def refusal(model, folder, **options):
    output = folder / "out" / "m.gguf"
    output.parent.mkdir()
    output.write_text("old")
    message = error_message("quantize", model, "--format", "q8_0", "-o", output, **options)
    assert [path.read_text() for path in output.parent.iterdir()] == ["old"]
    return message


def test_an_unknown_word_split_is_refused(tmp_path, model_copy):
    saved = json.loads((model_copy / "tokenizer.json").read_text())
    saved["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    (model_copy / "tokenizer.json").write_text(json.dumps(saved))
    assert "GGUF has no name for" in refusal(model_copy, tmp_path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("up_proj", "layers.1.mlp.up_proj.weight holds a value that is not finite"),
        ("down_proj", "blk.1.ffn_down.weight holds the weight"),
    ],
)
def test_a_weight_that_is_not_a_number_is_named(tmp_path, model_copy, tensor, message):
    for path in model_copy.glob("*.safetensors"):
        content = bytearray(path.read_bytes())
        start = 8 + int.from_bytes(content[:8], "little")
        if entry := json.loads(content[8:start]).get(f"model.layers.1.mlp.{tensor}.weight"):
            at = start + entry["data_offsets"][0]
            content[at : at + 4] = b"\xff" * 4
            path.write_bytes(content)
    assert message in refusal(model_copy, tmp_path)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert "cannot write" in refusal(MODELS / "qwen3", tmp_path, preexec_fn=limit_file_size)


def test_wrong_calls(tmp_path):
    model = shutil.copy(MODELS / "qwen3.gguf", tmp_path)
    assert "the model itself" in error_message("quantize", model, "--format", "q8_0", "-o", model, exit_code=2)
    unknown = error_message("quantize", model, "--format", "q4km", exit_code=2)
    assert "--format: q4km not in {" in unknown and ",q4_k_m," in unknown


def test_a_real_model_converts_in_less_memory_than_its_size(tmp_path, real_model):
    # A child's peak includes its parent's size at the fork, so it is read from the process itself.
    process = subprocess.Popen([PROGRAM, "quantize", real_model, "--format", "q4_k_m"], cwd=tmp_path)
    peak = 0
    while process.poll() is None:
        with open(f"/proc/{process.pid}/status") as status:
            peak = max([peak] + [1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM")])
        time.sleep(0.05)
    assert process.returncode == 0
    assert 0 < peak < (real_model / "model.safetensors").stat().st_size / 2
    output = tmp_path / "SmolLM2-135M-Instruct-q4_k_m.gguf"
    assert token_ids(output, tmp_path) == token_ids(real_model, tmp_path)
    (tmp_path / "request.json").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    prompts = {run_lockstep("template", m, "--request", tmp_path / "request.json").stdout for m in (output, real_model)}
    assert len(prompts) == 1


def test_a_killed_conversion_leaves_nothing(tmp_path, real_model):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no nameless files")
    process = subprocess.Popen([PROGRAM, "quantize", real_model, "--format", "q6_k"], cwd=tmp_path)
    descriptors = f"/proc/{process.pid}/fd"
    while str(tmp_path) not in subprocess.run(["ls", "-l", descriptors], capture_output=True, text=True).stdout:
        assert process.poll() is None
    process.kill()
    assert (process.wait(), list(tmp_path.iterdir())) == (-signal.SIGKILL, [])
