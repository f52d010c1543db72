"""The default of --activations: what a checkpoint was quantised for, where the GPU has the tensor cores for it."""

import json

import pytest
from conftest import TINY_MODELS, run_lockstep
from lockstep import LLM
from model_files import copy_folder

FP8 = TINY_MODELS / "fp8-blocks"
W8A8 = {"weights": {"type": "float", "num_bits": 8}, "input_activations": {"type": "float", "num_bits": 8}}
W8A16 = {"weights": {"type": "float", "num_bits": 8}, "input_activations": None}
W4A16 = {"weights": {"type": "float", "num_bits": 4}}


def info(*model):
    return json.loads(run_lockstep("info", *model, "--context", 64, "--json").stdout)


def wants_8_bits(*model):
    report = info(*model, "--device", "cpu")
    assert report["activation_bits"] == 16
    return report["quantized_for_8_bit_activations"]


def compressed_tensors(*groups):
    return {"quant_method": "compressed-tensors", "config_groups": {f"group_{i}": one for i, one in enumerate(groups)}}


def mixed_precision(*algorithms):
    layers = {f"layer.{i}": {"quant_algo": name} for i, name in enumerate(algorithms)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, True),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, False),
        (mixed_precision("FP8", "W4A16_NVFP4"), True),
        (mixed_precision("NVFP4"), False),
        (compressed_tensors(W8A8, W4A16), True),
        (compressed_tensors(W8A16), False),
        (compressed_tensors(W8A8, W8A16), False),
        (None, False),
    ],
)
def test_the_checkpoint_says_what_it_was_quantized_for(tmp_path, settings, expected):
    assert wants_8_bits(copy_folder(FP8.name, tmp_path, quantization_config=settings)) == expected


def test_modelopt_may_say_it_in_a_file_of_its_own(tmp_path):
    folder = copy_folder(FP8.name, tmp_path, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert wants_8_bits(folder)


def test_settings_without_fp8_matrices_ask_for_nothing(tmp_path):
    assert not wants_8_bits(copy_folder("qwen3", tmp_path, quantization_config={"quant_method": "fp8"}))


@pytest.mark.parametrize(("weights", "expected"), [("fp8", True), ("fp8_row", True), ("bf16", False)])
def test_a_twin_and_its_folder_agree(tmp_path, weights, expected):
    twin = [FP8 / "config.json", "--format", weights]
    run_lockstep("twin", *twin, "-o", tmp_path / "twin")
    assert wants_8_bits(*twin) == wants_8_bits(tmp_path / "twin") == expected


@pytest.mark.gpu
def test_a_gpu_with_fp8_tensor_cores_follows_the_checkpoint():
    model = [FP8, "--device", "cuda", "--memory-limit", "2GB"]
    score = ["score", *model, "--ids", "5,6,7,8,9,10", "--json"]
    has_cores = any(name in run_lockstep("info", *model).stdout for name in ("H100", "H200", "H800", "H20"))
    bits = 8 if has_cores else 16
    assert info(*model)["activation_bits"] == bits
    assert info(*model, "--instruction-set", "portable")["activation_bits"] == 16
    default = json.loads(run_lockstep(*score).stdout)
    for given in (8, 16):
        assert (json.loads(run_lockstep(*score, "--activations", given).stdout) == default) == (given == bits)
    assert info(*model)["fingerprint"] == default["fingerprint"]
    with LLM(FP8, device="cuda", memory_limit=2**31, quiet=True) as llm:
        assert llm.fingerprint == default["fingerprint"]
