"""An MTP head in a file of its own, beside its model."""

import json
from pathlib import Path

import gguf
import pytest
from conftest import run_lockstep
from mock_hub import REPOSITORY
from model_files import FIXTURES, rewrite_gguf

WHOLE = "qwen3.5.gguf"
NAMES = [tensor.name for tensor in gguf.GGUFReader(FIXTURES / WHOLE).tensors]


def write_trunk(path):
    """As llama.cpp's converter does with --no-mtp."""
    path.parent.mkdir(exist_ok=True)
    without = [name for name in NAMES if name.startswith("blk.3.")] + ["qwen35.nextn_predict_layers"]
    return rewrite_gguf(WHOLE, path, changed={"qwen35.block_count": 3}, without=without)


def write_head(path, without=(), **changes):
    """As it does with --mtp."""
    path.parent.mkdir(exist_ok=True)
    trunk = [name for name in NAMES if name.startswith("blk.") and not name.startswith("blk.3.")]
    return rewrite_gguf(WHOLE, path, without=[*trunk, *without], **changes)


def info(model):
    return json.loads(run_lockstep("info", model, "--device", "cpu", "--json").stdout)


def test_the_two_files_are_the_whole_model(tmp_path):
    trunk = write_trunk(tmp_path / "m-Q8_0.gguf")
    alone = info(trunk)
    write_head(tmp_path / "mtp-m-Q8_0.gguf")
    assert not alone["draft_head"] and info(trunk)["draft_head"]
    assert info(trunk)["fingerprint"] == alone["fingerprint"]
    for name, model in [("joined", trunk), ("whole", FIXTURES / WHOLE)]:
        run_lockstep("quantize", model, "--format", "f32", "-o", tmp_path / f"{name}.gguf")
    joined, whole = (gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors for name in ("joined", "whole"))
    assert [(one.name, one.data.tobytes()) for one in joined] == [(one.name, one.data.tobytes()) for one in whole]
    run = ["run", trunk, "--raw", "Once", "-n", 12, "--seed", 1, "--device", "cpu", "--speculation"]
    assert run_lockstep(*run, "mtp", "--draft-length", 2).stdout == run_lockstep(*run, "off").stdout


@pytest.mark.parametrize(
    ("model", "head", "is_found"),
    [
        ("Q4_K_M/M-Q4_K_M.gguf", "mtp-m-Q4_0.gguf", True),
        ("m-UD-Q4_K_XL.gguf", "MTP/mtp-m-BF16.gguf", True),
        ("m.gguf", "mtp-m.gguf", True),
        ("m-Q8_0.gguf", "mtp-m-tuned-Q8_0.gguf", False),
    ],
)
def test_a_head_is_found_by_its_name(tmp_path, model, head, is_found):
    write_head(tmp_path / head)
    assert info(write_trunk(tmp_path / model))["draft_head"] == is_found


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "gemma4-assistant"}, "gemma4-assistant"),
        ({"changed": {"qwen35.embedding_length": 128}}, "another size"),
        ({"without": ["blk.3.attn_q.weight"]}, "blk.3.attn_q.weight is missing"),
    ],
)
def test_a_head_that_does_not_fit_is_left_out_with_a_warning(tmp_path, changes, cause):
    write_head(tmp_path / "mtp-m.gguf", **changes)
    result = run_lockstep("info", write_trunk(tmp_path / "m.gguf"), "--json")
    assert cause in result.stderr and not json.loads(result.stdout)["draft_head"]


def pulled(quant):
    model = Path(run_lockstep("pull", f"hf:{REPOSITORY}:{quant}").stdout.strip())
    return sorted(path.name for path in model.parent.iterdir())


@pytest.mark.parametrize(("quant", "chosen"), [("Q4_K_M", "Q4_0"), ("Q8_0", "Q8_0"), ("F16", "BF16")])
def test_the_nearest_head_comes_with_its_model(hub, tmp_path, quant, chosen):
    head = write_head(tmp_path / "head.gguf").read_bytes()
    hub.files = {f"mtp-m-{name}.gguf": head + name.encode() for name in ("BF16", "Q4_0", "Q8_0")}
    hub.files[f"m-{quant}.gguf"] = write_trunk(tmp_path / "trunk.gguf").read_bytes()
    assert info(f"hf:{REPOSITORY}:{quant}")["draft_head"]
    assert pulled(quant) == [f"m-{quant}.gguf", f"mtp-m-{chosen}.gguf"]
    hub.requests.clear()
    assert info(f"hf:{REPOSITORY}:{quant}")["draft_head"] and hub.requests == []


def test_a_head_of_no_use_is_not_downloaded(hub, tmp_path):
    hub.files = {
        "m-Q8_0.gguf": (FIXTURES / WHOLE).read_bytes(),
        "mtp-m-Q8_0.gguf": write_head(tmp_path / "head.gguf").read_bytes(),
        "m-Q4_0.gguf": write_trunk(tmp_path / "trunk.gguf").read_bytes(),
        "mtp-m-Q4_0.gguf": write_head(tmp_path / "other.gguf", architecture="gemma4-assistant").read_bytes(),
    }
    assert pulled("Q8_0") == ["m-Q8_0.gguf"]
    assert pulled("Q4_0") == ["m-Q4_0.gguf", "m-Q8_0.gguf"]
