"""Whole small models in one block format, against the same model in F32 as the gguf package decodes it."""

import json

import gguf
import numpy as np
import pytest
from conftest import TINY_MODELS, run_lockstep

REFERENCE = ["--device", "reference"]
SHAPES = {
    "qwen3": {"hidden_size": 256, "intermediate_size": 512},
    "qwen3-moe": {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts_per_tok": 8},  # no near ties to flip
}


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def logprobs(model, flags):
    ids = ",".join(str(7 * index % 250) for index in range(40))
    return np.array(json.loads(run_lockstep("score", model, "--ids", ids, *flags, "--json").stdout)["logprobs"][1:])


@pytest.fixture(scope="module", params=["qwen3 q2_k", "qwen3-moe q2_k", "qwen3 q3_k", "qwen3 q4_k"])
def models(request, tmp_path_factory):
    family, weight_format = request.param.split()
    folder = tmp_path_factory.mktemp(weight_format)
    config = json.loads((TINY_MODELS / family / "config.json").read_text())
    (folder / "wide.json").write_text(json.dumps(config | SHAPES[family]))
    blocks, floats = folder / "blocks.gguf", folder / "floats.gguf"
    run_lockstep("twin", folder / "wide.json", "--format", weight_format, "-o", blocks)
    run_lockstep("quantize", blocks, "--format", "f32", "-o", floats)
    assert tensors(blocks)["token_embd.weight"].tensor_type.name == weight_format.upper()
    return blocks, floats


def test_quantize_reads_the_values_that_the_gguf_package_does(models):
    blocks, floats = map(tensors, models)
    for name, tensor in blocks.items():
        np.testing.assert_array_equal(floats[name].data, gguf.dequantize(tensor.data, tensor.tensor_type), name)


def test_the_reference_gives_the_bits_of_the_decoded_model(models):
    blocks, floats = models
    np.testing.assert_array_equal(logprobs(blocks, REFERENCE), logprobs(floats, REFERENCE))


def test_a_fast_back_end_is_close_to_the_decoded_model(models, device):
    blocks, floats = models
    exact = logprobs(floats, REFERENCE)
    error = np.std(logprobs(blocks, device) - exact) / np.std(exact)
    assert error < 0.06  # The CPU rounds activations to 8 bits, which gives 0.01 to 0.04 in any format.
