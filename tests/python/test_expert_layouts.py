"""Fused and per-expert tensors of the same weights must give the same bits."""

import json
import re

import numpy as np
import pytest
from conftest import run_lockstep
from model_files import FIXTURES
from tensor_edits import read_tensors, write_tensors

EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight(.*)")


def fuse(tensors, order):
    result, stacks = {}, {}
    for name, tensor in tensors.items():
        if match := EXPERT.fullmatch(name):
            prefix, expert, part, suffix = match.groups()
            fused = prefix + ("down_proj" if part == "down" else "gate_up_proj") + suffix
            stacks.setdefault(fused, {})[int(expert), order.index(part)] = tensor
        else:
            result[name] = tensor
    for name, parts in stacks.items():
        dtype, (rows, cols), _ = parts[min(parts)]
        experts = max(parts)[0] + 1
        data = b"".join(parts[key][2] for key in sorted(parts))
        result[name] = (dtype, [experts, rows * len(parts) // experts, cols], data)
    return result


def transpose(tensors):
    """As released Qwen3-VL-MoE folders have their experts."""
    result = dict(tensors)
    for name, (dtype, shape, data) in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            words = np.frombuffer(data, np.uint16).reshape(shape).swapaxes(1, 2)
            result[name] = (dtype, list(words.shape), words.tobytes())
    return result


@pytest.mark.parametrize("weight_format", ["bf16", "fp8"])
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-moe"])
def test_fusing_the_experts_changes_no_bit_but_swapping_gate_and_up_does(tmp_path, family, weight_format):
    config = json.loads((FIXTURES / family / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 384, "moe_intermediate_size": 128}))
    model = tmp_path / "model"
    run_lockstep("twin", tmp_path / "config.json", "--format", weight_format, "-o", model)

    def logprobs():
        output = run_lockstep("score", model, "--ids", "5,300,17,42,99,7", "--device", "cpu", "--json").stdout
        return json.loads(output)["logprobs"]

    apart = logprobs()
    tensors = read_tensors(model / "model.safetensors")
    write_tensors(model / "model.safetensors", fuse(tensors, ["gate", "up", "down"]))
    assert logprobs() == apart
    if weight_format == "bf16":
        write_tensors(model / "model.safetensors", transpose(fuse(tensors, ["gate", "up", "down"])))
        assert logprobs() == apart
    write_tensors(model / "model.safetensors", fuse(tensors, ["up", "gate", "down"]))
    assert logprobs() != apart
