"""Whatever can change a reply changes the fingerprint, and nothing else does."""

import json
import shutil

import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from tensor_edits import BF16_NAN, break_embedding, overwrite, read_header

CPU = ["--device", "cpu", "--context", 256]


def fingerprint(model, *flags, command="info"):
    return json.loads(run_lockstep(command, model, *CPU, *flags, "--json").stdout)["fingerprint"]


def copy_of(name, tmp_path):
    return shutil.copytree(TINY_MODELS / name, tmp_path / "copy")


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["qwen3-moe", "modelopt", "fp8-blocks"])
def test_one_bit_at_either_end_of_any_weight(tmp_path, name):
    model = copy_of(name, tmp_path)
    whole = (model / "model.safetensors").read_bytes()
    seen = [fingerprint(model)]
    for tensor, (_, _, begin, end) in read_header(model / "model.safetensors").items():
        # Stored scales of activations are not used.
        if ("layers" in tensor and "layers.0." not in tensor) or tensor.endswith(("input_scale", "k_scale", "v_scale")):
            continue
        for at in {begin, max(begin, end - 4)}:
            overwrite(model, at, bytes([whole[at] ^ 2]))
            seen.append(fingerprint(model))
            assert seen[-1] not in seen[:-1], tensor
            overwrite(model, at, whole[at : at + 1])
    assert len(seen) > 20


def test_a_weight_of_a_gguf_file_far_from_any_edge(tmp_path):
    config = {**json.loads((TINY_MODELS / "llama" / "config.json").read_text()), "vocab_size": 100_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    path = tmp_path / "twin.gguf"
    run_lockstep("twin", tmp_path / "config.json", "--format", "bf16", "-o", path)
    seen = {fingerprint(path, "--threads", 1), fingerprint(path, "--threads", 3)}
    assert len(seen) == 1
    data = bytearray(path.read_bytes())
    for fifth in range(1, 5):
        data[len(data) * fifth // 10 * 2] ^= 1
        path.write_bytes(data)
        seen.add(fingerprint(path))
    assert len(seen) == 5


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("tokenizer.json", swap_two_tokens),
        ("tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop()),
        ("tokenizer.json", lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"})),
        ("tokenizer.json", lambda tokenizer: tokenizer["added_tokens"][-1].update(rstrip=True)),
        ("tokenizer_config.json", lambda settings: settings.update(bos_token="<|im_start|>")),
        ("generation_config.json", lambda settings: settings.update(top_k=3)),
        ("generation_config.json", lambda settings: settings.update(eos_token_id=[2, 77])),
        ("generation_config.json", lambda settings: settings.update(suppress_tokens=[77])),
        ("config.json", lambda settings: settings.update(rms_norm_eps=1e-4)),
    ],
)
def test_a_setting_of_the_tokenizer_or_of_generation(tmp_path, file, edit):
    model = copy_of("qwen3", tmp_path)
    edit_json(model / file, edit)
    assert fingerprint(model) != fingerprint(TINY_MODELS / "qwen3")


def test_the_models_template_and_one_that_replaces_it(tmp_path):
    model = copy_of("qwen3", tmp_path)
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}")
    ask = ["Hi", "-n", 1]
    seen = {fingerprint(model, *ask, command="run")}
    seen.add(fingerprint(model, *ask, "--chat-template", tmp_path / "other.jinja", command="run"))
    (model / "chat_template.jinja").write_text("!" + (model / "chat_template.jinja").read_text())
    seen.add(fingerprint(model, *ask, command="run"))
    assert len(seen) == 3


def test_every_command_agrees_wherever_the_model_lies_and_however_its_json_is_laid_out(tmp_path):
    model = copy_of("qwen3.5", tmp_path)
    edit_json(
        model / "generation_config.json", lambda settings: settings.update(eos_token_id=float(settings["eos_token_id"]))
    )
    for path in model.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=3), encoding="utf-8-sig", newline="\r\n")
    assert {
        fingerprint(model),
        fingerprint(model, "Hi", "-n", 1, "--speculation", "off", command="run"),
        fingerprint(model, "--ids", "1,2", "--instruction-set", "portable", command="score"),
        fingerprint(model, "--longest-prompt", 100, "--one-load", command="verify"),
    } == {fingerprint(TINY_MODELS / "qwen3.5")}


def test_ids_are_scored_without_a_tokenizer(tmp_path):
    model = copy_of("qwen3", tmp_path)
    (model / "tokenizer.json").unlink()
    assert fingerprint(model, "--ids", "1,2", command="score") != fingerprint(TINY_MODELS / "qwen3")


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("fp8-blocks", "layers.0.mlp.down_proj.weight", b"\x7f"),
        ("compressed-tensors", "layers.0.mlp.down_proj.weight_scale", b"\xff"),
        ("qwen3", "layers.0.self_attn.v_proj.weight", BF16_NAN),
    ],
)
def test_a_nan_that_could_hide_is_refused_at_load_and_by_quantize(tmp_path, name, tensor, value):
    model = copy_of(name, tmp_path)
    overwrite(model, read_header(model / "model.safetensors")[f"model.{tensor}"][2], value)
    for command in (
        ["serve", model, *CPU, "--port", 0],
        ["quantize", model, "--format", "q8_0", "-o", tmp_path / "q.gguf"],
    ):
        assert f"{tensor.removesuffix('_scale')} holds a value that is not finite" in error_message(
            *command, timeout=60
        )


def test_a_nan_in_one_embedding_fails_only_the_prompts_that_have_its_token(tmp_path, device):
    model = copy_of("qwen3.5", tmp_path)
    break_embedding(model, token=9)
    for command in (["score"], ["run", "-n", 2, "--json"]):
        assert "are not numbers" in error_message(*command, model, *device, "--ids", "5,9,6,7")
    sound, spared = (
        run_lockstep("score", one, *device, "--ids", "5,8,6,7") for one in (TINY_MODELS / "qwen3.5", model)
    )
    assert spared.stdout == sound.stdout
    # The second prompt could resume from a state that the first left in the cache.
    lines = "".join(json.dumps({"prompt": [*range(20, 60), last], "max_tokens": 3}) + "\n" for last in (9, 10))
    result = run_lockstep("batch", model, "-", *device, "--max-sequences", 1, input=lines, check=False)
    assert [json.loads(line)["response"]["status_code"] for line in result.stdout.splitlines()] == [500, 200]
