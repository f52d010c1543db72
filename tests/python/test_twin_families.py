"""Families whose evidence is a twin that transformers has scored: see tools/fixtures/score_twins.py."""

import json

import pytest
from conftest import ROOT, run_lockstep

TWINS = ROOT / "tests" / "fixtures" / "twins"
RECORD = json.loads(TWINS.with_suffix(".json").read_text())


def logprobs(*model):
    ids = ",".join(map(str, RECORD["ids"]))
    output = run_lockstep("score", *model, "--ids", ids, "--context", 256, "--json").stdout
    return [value for value in json.loads(output)["logprobs"] if value is not None]


@pytest.mark.parametrize("name", RECORD["logprobs"])
def test_the_folder_scores_as_in_transformers(tmp_path, name):
    run_lockstep("twin", TWINS / name, "--format", "bf16", "-o", tmp_path)
    assert logprobs(tmp_path, "--device", "reference") == pytest.approx(RECORD["logprobs"][name], abs=1e-3)


@pytest.mark.parametrize("name", RECORD["logprobs"])
def test_a_fast_back_end_is_close_and_keeps_the_promise(device, name):
    twin = [TWINS / name, "--format", "bf16", *device]
    errors = sorted(abs(ours - exact) for ours, exact in zip(logprobs(*twin), RECORD["logprobs"][name], strict=True))
    # Near ties in a router or the indexer may fall the other way.
    assert errors[len(errors) * 3 // 4] < 0.05
    assert json.loads(run_lockstep("verify", *twin, "--one-load", "--json").stdout)["passed"]


def test_qwen3_next_keeps_its_rows_by_key_head_in_gguf(tmp_path):
    run_lockstep("twin", TWINS / "qwen3-next.json", "--format", "bf16", "--dequantize", "-o", tmp_path / "m.gguf")
    expected = RECORD["logprobs"]["qwen3-next.json"]
    assert logprobs(tmp_path / "m.gguf", "--device", "reference") == pytest.approx(expected, abs=1e-3)
