"""The parts of the comparison with vLLM that need neither vLLM nor a GPU."""

import importlib
import json

import pytest
from conftest import ROOT


@pytest.fixture
def bench_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


@pytest.mark.parametrize(
    ("times", "best", "left"),
    [([9, 2, 2.01, 1], 2, [1]), ([2, 2.01, 1], 2, [1]), ([9, 8, 7, 6, 5, 4, 1], 4, [1])],
)
def test_rounds_go_on_until_two_agree(bench_module, times, best, left):
    rounds = iter(times)
    assert bench_module("offline").settled_time(lambda: next(rounds)) == best
    assert list(rounds) == left


def test_a_server_is_timed_over_http(bench_module, tiny):
    offline = bench_module("offline")
    generate = offline.through_http(int(tiny.url.rsplit(":", 1)[1]))
    workloads = {"replies": offline.Workload(4, 16, 8), "prompts": offline.Workload(1, 64, 1)}
    rates = offline.measure(generate, workloads, ids=range(200))
    assert set(rates) == set(workloads) and min(rates.values()) > 0
    with pytest.raises(offline.CommandError, match="28 tokens were generated"):
        offline.measure(lambda prompts, tokens: generate(prompts, tokens - 1), workloads, ids=range(200))


@pytest.mark.parametrize(
    ("name", "architecture", "last_layer"),
    [("9B", "Qwen3_5ForConditionalGeneration", 31), ("35B-A3B", "Qwen3_5MoeForConditionalGeneration", 39)],
)
def test_the_peer_gets_the_same_shapes(bench_module, name, architecture, last_layer):
    ours = json.loads((ROOT / "bench" / "configs" / f"Qwen3.5-{name}.json").read_text())
    theirs = bench_module("vllm_rates").as_fp8_checkpoint(ours)
    assert theirs["architectures"] == [architecture]
    assert [key for key, value in ours.items() if theirs["text_config"][key] != value] == ["rope_parameters"]
    router = f"model.language_model.layers.{last_layer}.mlp.gate"
    assert router in theirs["quantization_config"]["modules_to_not_convert"]
