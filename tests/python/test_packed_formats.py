"""Models that compressed-tensors, AutoAWQ, GPTQModel and llama-quantize wrote, against their own decoding."""

import hashlib
import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from tensor_edits import read_tensors, write_tensors

PACKED = TINY_MODELS.parent / "packed"
LOW_BITS = PACKED / "low-bits.gguf"
TYPES = {
    "int4-experts": "INT4",
    "int4-asym": "INT4_ASYM",
    "int8-asym": "INT8_ASYM",
    "int8-unpacked": "INT8",
    "awq-experts": "INT4_ASYM",
    "gptq": "INT4",
    "gptq-act-order": "INT4_ASYM",
    "gptq-experts": "INT8",
}
REFERENCE = ["--device", "reference"]
DOWN = "model.layers.0.mlp.down_proj"


def score(model, flags=REFERENCE):
    ids = ",".join(str(7 * index % 250) for index in range(40))
    return json.loads(run_lockstep("score", model, "--ids", ids, *flags, "--json").stdout)


def logprobs(model, flags=REFERENCE):
    return np.array(score(model, flags)["logprobs"][1:])


def in_f32(model, folder):
    run_lockstep("quantize", model, "--format", "f32", "-o", folder / "floats.gguf")
    return folder / "floats.gguf"


def matrices(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def find(stored, name):
    """The matrix that a folder calls `name`, among those of a GGUF file."""
    _, _, layer, *module, _ = name.split(".")
    part = module[-1].removesuffix("_proj")
    if "experts" in module:
        return stored[f"blk.{layer}.ffn_{part}_exps.weight"][int(module[-2])]
    kind = "ffn" if "mlp" in module else "attn"
    return stored[f"blk.{layer}.{kind}_{'output' if part == 'o' else part}.weight"]


@pytest.fixture(scope="module", params=[*TYPES, LOW_BITS.name])
def models(request, tmp_path_factory):
    return PACKED / request.param, in_f32(PACKED / request.param, tmp_path_factory.mktemp("floats"))


def test_every_weight_is_the_one_that_its_library_decodes(models):
    model, floats = models
    stored = matrices(floats)
    if model == LOW_BITS:
        tensors = gguf.GGUFReader(model).tensors
        assert len({tensor.tensor_type for tensor in tensors}) == 11
        for tensor in tensors:
            np.testing.assert_array_equal(stored[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))
        return
    expected = json.loads((model / "decoded.json").read_text())
    assert len(expected) >= 7
    got = {name: hashlib.sha256((find(stored, name) + np.float32(0)).tobytes()).hexdigest()[:16] for name in expected}
    assert got == expected
    assert f"mostly {TYPES[model.name]})" in run_lockstep("info", model, "--device", "cpu").stdout


def test_the_reference_gives_the_bits_of_the_decoded_model(models):
    np.testing.assert_array_equal(*map(logprobs, models))


def test_a_fast_back_end_is_close_to_the_decoded_model(models, device):
    exact = logprobs(models[1])
    error = np.std(logprobs(models[0], device) - exact) / np.std(exact)
    assert error < 0.03  # The CPU rounds activations to 8 bits.


class Edited:
    """A copy of a fixture, which is written when the block ends."""

    def __init__(self, name, folder):
        self.path = shutil.copytree(PACKED / name, folder / "edited")
        self.config = json.loads((self.path / "config.json").read_text())
        self.settings = self.config["quantization_config"]
        self.tensors = read_tensors(self.path / "model.safetensors")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        (self.path / "config.json").write_text(json.dumps(self.config))
        write_tensors(self.path / "model.safetensors", self.tensors)

    def overwrite(self, name, start):
        kind, shape, data = self.tensors[name]
        self.tensors[name] = (kind, shape, start + data[len(start) :])


def test_a_bias_of_zeros_passes_as_autogptq_writes_it_and_no_other(tmp_path):
    with Edited("gptq", tmp_path) as model:
        model.tensors[f"{DOWN}.bias"] = ("F16", [128], bytes(256))
    np.testing.assert_array_equal(logprobs(model.path), logprobs(PACKED / "gptq"))
    with model:
        model.overwrite(f"{DOWN}.bias", b"\x00\x3c")
    assert f"{DOWN}.bias has no place" in error_message("info", model.path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        # Qwen3.5's releases, and what transformers saves.
        ("gptq", {"static_groups": False, "dynamic": {"lm_head": {}, "-:.*mtp.*": {}}, "modules_to_not_convert": []}),
        ("gptq", {"damp_percent": 0.1, "dataset": "c4", "exllama_config": {"version": 1}, "use_cuda_fp16": False}),
        ("gptq", {"desc_act": True}),
        ("awq-experts", {"version": "GEMM", "backend": "autoawq", "do_fuse": False, "modules_to_fuse": None}),
    ],
)
def test_settings_that_change_no_weight_pass(tmp_path, name, settings):
    with Edited(name, tmp_path) as model:
        model.settings.update(settings)
    np.testing.assert_array_equal(logprobs(model.path), logprobs(PACKED / name))


def test_the_order_of_columns_counts_for_the_fingerprint(tmp_path):
    with Edited("gptq-act-order", tmp_path) as model:
        # Swapping neighbours of different groups, codes and all, changes nothing but the order.
        groups = np.frombuffer(model.tensors[f"{DOWN}.g_idx"][2], np.int32).copy()
        _, shape, data = model.tensors[f"{DOWN}.qweight"]
        words = np.frombuffer(data, np.uint32).reshape(shape).copy()
        at = next(at for at in range(0, len(groups), 8) if groups[at] != groups[at + 1])
        groups[[at, at + 1]] = groups[[at + 1, at]]
        words[at // 8] = words[at // 8] >> 8 << 8 | (words[at // 8] & 15) << 4 | words[at // 8] >> 4 & 15
        model.overwrite(f"{DOWN}.g_idx", groups.tobytes())
        model.overwrite(f"{DOWN}.qweight", words.tobytes())
    assert score(model.path)["fingerprint"] != score(PACKED / "gptq-act-order")["fingerprint"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq-act-order", {"sym": True}, "not those of symmetric weights"),
        ("gptq-act-order", {"desc_act": False}, 'does not set "desc_act"'),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "not those of symmetric weights"),
        ("gptq", {"checkpoint_format": "marlin"}, '"marlin" is not supported'),
        ("gptq", {"bits": 3}, "must be 4 or 8"),
        ("gptq", {"group_size": 16}, "a scale for every"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"quant_method": "awq", "version": "gemm"}, "qweight has the shape"),
        ("awq-experts", {"version": "gemv"}, '"gemv" is not supported'),
        ("int4-asym", {"format": "marlin-24"}, "Marlin is not supported"),
    ],
)
def test_settings_that_do_not_fit_are_refused_by_name(tmp_path, name, settings, message):
    with Edited(name, tmp_path) as model:
        model.settings.update(settings)
        if "group_size" in settings:
            model.tensors["model.layers.0.self_attn.q_proj.scales"] = ("F16", [8, 64], bytes(1024))
    assert message in error_message("score", model.path, "--ids", "1,2", "--device", "cpu")


@pytest.mark.parametrize(
    ("tensor", "start", "message"),
    [
        (f"{DOWN}.g_idx", struct.pack("<i", 6), "does not divide the columns into groups of 32"),
        (f"{DOWN}.g_idx", struct.pack("<i", -7), "does not divide the columns into groups of 32"),
        (f"{DOWN}.g_idx", bytes(4 * 33), "does not divide the columns into groups of 32"),
        ("model.layers.0.mlp.up_proj.scales", b"\x00\x7e", "not finite"),
    ],
)
def test_damaged_tensors_are_refused_by_name(tmp_path, tensor, start, message):
    with Edited("gptq-act-order", tmp_path) as model:
        model.overwrite(tensor, start)
    assert message in error_message("score", model.path, "--ids", "1,2", "--device", "cpu")


def test_qweights_need_their_settings(tmp_path):
    with Edited("gptq", tmp_path) as model:
        del model.config["quantization_config"]
    assert "no quantization_config says which" in error_message("info", model.path)


@pytest.mark.parametrize("is_stacked", [True, False], ids=["gpt-oss", "compressed-tensors"])
def test_mxfp4_experts_in_safetensors(tmp_path, is_stacked):
    random = np.random.default_rng(0)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
    prefix = "model.layers.0.mlp.experts"
    expected = {}
    with Edited("int4-experts", tmp_path) as model:
        model.config["quantization_config"] = {"quant_method": "mxfp4"}
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(prefix)}
        for parts, rows, cols in [(["gate", "up"], 256, 64), (["down"], 64, 128)]:
            codes = random.integers(0, 256, (3, rows, cols // 32, 16), np.uint8)
            scales = random.integers(118, 124, (3, rows, cols // 32), np.uint8)
            values = levels[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** (scales - 127.0)[..., None, None]
            stored = {f"{'_'.join(parts)}_proj_blocks": codes, f"{'_'.join(parts)}_proj_scales": scales}
            if not is_stacked:
                stored = {}
            for index, part in enumerate(parts):
                own = np.s_[index :: len(parts)]
                expected[part] = values[:, own].reshape(3, -1, cols)
                for expert in range(0 if is_stacked else 3):
                    stored[f"{expert}.{part}_proj.weight_packed"] = codes[expert, own].reshape(-1, cols // 2)
                    stored[f"{expert}.{part}_proj.weight_scale"] = scales[expert, own]
            model.tensors |= {f"{prefix}.{name}": ("U8", data.shape, data.tobytes()) for name, data in stored.items()}
    floats = in_f32(model.path, tmp_path)
    for part, values in expected.items():
        np.testing.assert_array_equal(matrices(floats)[f"blk.0.ffn_{part}_exps.weight"], values)
    exact = logprobs(floats)
    assert np.std(logprobs(model.path, ["--device", "cpu"]) - exact) < 0.03 * np.std(exact)
