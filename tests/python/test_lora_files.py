"""PEFT folders through the command line. tests/model/accuracy_test.cc compares their logits with PEFT's."""

import json
import struct

import pytest
from adapter_files import ADAPTERS, LLAMA, QUERY, copy_adapter
from conftest import TINY_MODELS, error_message, run_lockstep

CPU = ["--device", "cpu", "--threads", 1, "--context", 256]
IDS = ["--ids", "5,6,7,8,9"]
ONE_VALUE = ("F32", [1, 1], struct.pack("<f", 1))


def score(*flags, model=LLAMA):
    return json.loads(run_lockstep("score", model, *CPU, *IDS, "--json", *flags).stdout)


def refusal(folder, model=LLAMA):
    return error_message("score", model, *CPU, *IDS, "--lora", f"mine={folder}", exit_code=2)


@pytest.fixture(scope="module")
def usual():
    return score("--lora", ADAPTERS / "llama")


def test_score_gives_the_bits_that_run_generated_under_the_adapters_own_fingerprint(device):
    flags = [LLAMA, *device, "--context", 256, "--json"]
    lora = ["--lora", f"a={ADAPTERS / 'llama'}"]
    reply = json.loads(run_lockstep("run", *flags, *lora, *IDS, "-n", 12, "--ignore-eos", "--seed", 1).stdout)
    ids = ",".join(map(str, reply["prompt_ids"] + reply["ids"]))
    adapted, base = (json.loads(run_lockstep("score", *flags, *more, "--ids", ids).stdout) for more in (lora, []))
    assert adapted["logprobs"][5:] == reply["logprobs"] != base["logprobs"][5:]
    with_tokenizer = json.loads(run_lockstep("run", *flags, *IDS, "-n", 1).stdout)["fingerprint"]
    assert adapted["fingerprint"] == reply["fingerprint"] != with_tokenizer == base["fingerprint"]


def test_the_fingerprint_goes_by_every_value_and_not_by_the_name(usual, tmp_path):
    def flip_last_bit(tensors):
        dtype, shape, data = tensors[f"{QUERY}.lora_B.weight"]
        tensors[f"{QUERY}.lora_B.weight"] = (dtype, shape, data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])

    assert score("--lora", f"other={copy_adapter(tmp_path / 'a=b')}") == usual == score("--lora", tmp_path / "a=b")
    changed = [copy_adapter(tmp_path / "bit", edit_tensors=flip_last_bit), copy_adapter(tmp_path / "x", lora_alpha=9)]
    assert len({usual["fingerprint"], *(score("--lora", folder)["fingerprint"] for folder in changed)}) == 3


def test_an_untrained_adapter_gives_the_base_models_bits(tmp_path):
    def zero_b(tensors):
        tensors.update({name: (*one[:2], bytes(len(one[2]))) for name, one in tensors.items() if "lora_B" in name})

    assert score("--lora", copy_adapter(tmp_path, edit_tensors=zero_b))["logprobs"] == score()["logprobs"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it_or_an_old_peft_wrote_it_reads_alike(usual, tmp_path, encoding):
    config = {"r": 4, "lora_alpha": 8.0, "peft_type": "LORA", "enable_lora": None, "merge_weights": False}
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (copy_adapter(tmp_path) / "adapter_config.json").write_bytes(text.encode(encoding))
    assert score("--lora", f"{tmp_path}/") == usual


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("use_dora", True),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "IA3"),
        ("a_later_variant", {"blocks": 2}),
        ("r", 0),
        ("r", 513),
        ("lora_alpha", "8"),
        ("rank_pattern", {"(q_proj": 4}),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(tmp_path, setting, value):
    message = refusal(copy_adapter(tmp_path, **{setting: value}))
    assert "'mine'" in message
    assert f'adapter_config.json: "{setting}' in message


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{QUERY}.lora_magnitude_vector", "DoRA"),
        (f"{QUERY}.lora_B.bias", "bias"),
        ("base_model.model.lm_head.lora_A.weight", "the head"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", "the embeddings"),
        ("base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight", "the experts"),
        ("base_model.model.model.layers.9.self_attn.q_proj.lora_A.weight", "no matrix of this model"),
        ("base_model.model.model.norm.weight", "not a LoRA matrix"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(tmp_path, name, cause):
    message = refusal(copy_adapter(tmp_path, edit_tensors=lambda tensors: tensors.update({name: ONE_VALUE})))
    assert name in message
    assert cause in message


@pytest.mark.parametrize("module", ["self_attn.kv_b_proj", "mlp.gate", "mlp.shared_experts.up_proj"])
def test_matrices_inside_other_operations_are_refused(tmp_path, module):
    name = f"base_model.model.model.layers.1.{module}.lora_A.weight"
    folder = copy_adapter(tmp_path, "kimi-linear", lambda tensors: tensors.update({name: ONE_VALUE}))
    assert name in refusal(folder, TINY_MODELS / "kimi-linear")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda dtype, shape, data: (dtype, shape, struct.pack("<f", float("nan")) + data[4:]), "not finite"),
        (lambda dtype, shape, data: (dtype, shape[::-1], data), "has the shape"),
        (lambda _, shape, data: ("F8_E4M3", shape, data[: len(data) // 4]), "must be F32, F16 or BF16"),
        (None, "is missing"),
    ],
)
@pytest.mark.parametrize("half", ["A", "B"])
def test_a_broken_matrix_is_refused_by_name(tmp_path, half, edit, cause):
    name = f"{QUERY}.lora_{half}.weight"

    def apply(tensors):
        old = tensors.pop(name)
        if edit:
            tensors[name] = edit(*old)

    message = refusal(copy_adapter(tmp_path, edit_tensors=apply))
    assert name in message
    assert cause in message


def test_folders_that_hold_no_adapter_for_this_model_say_why(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "is not a folder" in refusal(TINY_MODELS / "llama.gguf")
    assert "has no file adapter_config.json" in refusal(LLAMA)
    assert "has the shape" in refusal(copy_adapter(tmp_path / "rank", r=5))
    assert "holds no LoRA matrix" in refusal(copy_adapter(tmp_path / "empty", edit_tensors=dict.clear))
    weights = copy_adapter(tmp_path / "cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "adapter_model.safetensors" in refusal(weights.parent)
    weights.rename(weights.with_suffix(".bin"))
    assert "save the adapter as safetensors" in refusal(weights.parent)


def test_limits_and_names_are_checked_before_the_model_loads():
    def run(*flags):
        return error_message("run", LLAMA, *CPU, *IDS, *flags, exit_code=2)

    lora = ["--lora", f"a={ADAPTERS / 'llama'}"]
    assert "has rank 4, but the limit is 3" in run(*lora, "--max-lora-rank", 3)
    assert "applies one --lora" in run(*lora, *lora)
    assert "name must be" in run("--lora", f"={ADAPTERS / 'llama'}")


def test_batch_chooses_by_model_and_never_resumes_under_another_adapter(usual, tmp_path):
    lines = [{"model": name, "prompt": [5, 6, 7], "max_tokens": 4, "seed": 1} for name in ("a", "llama", "b")]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    output = tmp_path / "out.jsonl"
    command = ["batch", LLAMA, tmp_path / "in.jsonl", "-o", output, *CPU, "--lora", f"a={tmp_path / 'adapter'}"]
    copy_adapter(tmp_path / "adapter")
    run_lockstep(*command)
    adapted, base, unknown = (json.loads(line)["response"] for line in output.read_text().splitlines())
    assert adapted["body"]["system_fingerprint"] == usual["fingerprint"] != base["body"]["system_fingerprint"]
    assert (adapted["body"]["model"], base["body"]["model"], unknown["status_code"]) == ("a", "llama", 404)
    assert "3 kept" in run_lockstep(*command).stderr
    copy_adapter(tmp_path / "adapter", lora_alpha=1)
    assert "an adapter" in error_message(*command)
