"""What only a GPU has: its name, the portable kernels, few-bit activations, experts off the card and real sizes."""

import json
import os

import pytest
from conftest import ROOT, TINY_MODELS, error_message, run_lockstep

pytestmark = pytest.mark.gpu

CONFIGS = ROOT / "bench" / "configs"
DENSE = [CONFIGS / "Qwen3.5-9B.json", "--device", "cuda"]
EXPERTS = [CONFIGS / "Qwen3.5-35B-A3B.json", "--device", "cuda", "--format", "nvfp4"]
TINY = TINY_MODELS / "qwen3.5-trained"


def report(*arguments):
    return json.loads(run_lockstep(*arguments, "--json").stdout)


def reply(*model):
    prompt = ",".join(str(7 + 31 * index) for index in range(700))
    answer = report("run", *model, "--ids", prompt, "-n", 24, "--seed", 1, "--ignore-eos", "--context", 1024)
    return answer["fingerprint"], answer["ids"], answer["logprobs"]


def verified(*arguments):
    result = report("verify", *arguments)
    assert result["passed"]
    return {condition["name"] for condition in result["conditions"] if condition["result"] == "ok"}


def test_a_gpu_is_chosen_by_its_number():
    chosen, default = (report("score", TINY, "--ids", "1,2,3", "--device", name) for name in ("cuda:0", "auto"))
    assert chosen == default != report("score", TINY, "--ids", "1,2,3", "--device", "cpu")
    assert "there is no cuda:99" in error_message("score", TINY, "--ids", "1,2", "--device", "cuda:99")


def test_a_gpu_that_goes_unused_is_a_warning():
    result = run_lockstep("score", TINY, "--ids", "1,2", "--quiet", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert "warning: using the CPU and no GPU: no GPU is visible" in result.stderr


def test_a_shape_that_the_kernels_lack_is_refused_before_the_server_is_ready(tmp_path):
    config = {**json.loads((TINY_MODELS / "llama" / "config.json").read_text()), "vocab_size": 2**20 + 64}
    (tmp_path / "wide.json").write_text(json.dumps(config))
    command = ["serve", tmp_path / "wide.json", "--format", "bf16", "--device", "cuda", "--port", 0]
    message = error_message(*command, timeout=60)
    assert "samples from at most" in message and message.count("use --device cpu") == 1


@pytest.mark.parametrize("model", [[*DENSE, "--format", "nvfp4"], EXPERTS], ids=["dense", "experts"])
def test_a_full_size_twin_keeps_its_bits_under_every_condition(model):
    assert verified(*model) >= {"all together", "host tier", "graphs on", "grids for 66 SMs"}


@pytest.mark.parametrize("model", [[*DENSE, "--format", "q4_k_m"], EXPERTS], ids=["dense", "experts"])
def test_the_portable_kernels_give_the_bits_of_the_best(model):
    assert reply(*model, "--layers", 8, "--instruction-set", "portable") == reply(*model, "--layers", 8)
    assert "all together" in verified(*model, "--layers", 4, "--instruction-set", "portable", "--one-load")


@pytest.mark.parametrize("kernels", ["best", "portable"])
@pytest.mark.parametrize(("weights", "bits"), [("fp8", 8), ("nvfp4", 4)])
def test_few_bit_activations_change_the_bits_and_keep_the_promise(weights, bits, kernels):
    model = [*DENSE, "--format", weights, "--layers", 4, "--instruction-set", kernels]
    narrow, wide = reply(*model, "--activations", bits), reply(*model, "--activations", 16)
    assert narrow[0] != wide[0] and narrow[2] != wide[2]
    assert "all together" in verified(*model, "--activations", bits, "--one-load")


def test_fp8_experts_keep_the_promise_with_8_bit_activations():
    model = [CONFIGS / "Qwen3.5-35B-A3B.json", "--device", "cuda", "--format", "fp8", "--layers", 8]
    assert "all together" in verified(*model, "--activations", 8, "--one-load")


@pytest.mark.parametrize(
    ("name", "weights", "layers"),
    [
        ("Qwen3.8-Flash-Next", "nvfp4", 4),
        ("Qwen3-Next-80B-A3B", "q4_k_m", 4),
        ("Gemma-4-E2B", "q4_0", 20),
        ("Gemma-3-27B", "q4_0", 6),
        ("Qwen3-8B", "int4_act_order", 2),
        ("Qwen3-8B", "iq2_xs", 2),
        ("Qwen3-8B", "iq3_xxs", 2),
        ("Qwen3-30B-A3B", "int4", 2),
        ("Qwen3-30B-A3B", "q2_k", 2),
    ],
)
def test_other_families_and_formats_keep_the_promise_at_full_width(name, weights, layers):
    model = [CONFIGS / f"{name}.json", "--device", "cuda", "--format", weights, "--layers", layers]
    assert "all together" in verified(*model, "--one-load", "--sequences", 20, "--longest-prompt", 2500)


def test_gpt_oss_keeps_the_promise_with_either_kernels_and_with_experts_off_the_gpu():
    model = [CONFIGS / "gpt-oss-20b.json", "--device", "cuda", "--format", "mxfp4_moe", "--layers", 4]
    small = [*model, "--memory-limit", "3GB"]
    assert "the rest in host memory" in run_lockstep("info", *small, "--context", 1024).stdout
    assert reply(*model) == reply(*model, "--instruction-set", "portable") == reply(*small)
    assert "all together" in verified(*model, "--one-load")


@pytest.mark.parametrize(("flags", "place"), [([], "in host memory"), (["--pinned-limit", "100MB"], "on disk")])
def test_experts_off_the_gpu_give_the_same_bits(flags, place):
    model = [*EXPERTS, "--layers", 8]
    small = [*model, "--memory-limit", "3500MB", *flags]
    assert f"the rest {place}" in run_lockstep("info", *small, "--context", 1024).stdout
    assert reply(*small) == reply(*model)
