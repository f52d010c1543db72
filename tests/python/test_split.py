"""A model split over logical devices, as users ask for it. tests/engine/split_test.cc has every family."""

import json

import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from lockstep import LLM, SamplingParams

HYBRID = TINY_MODELS / "qwen3.5"


def report(*arguments):
    return json.loads(run_lockstep(*arguments, "--json").stdout)


def split(device, stages):
    if "cuda" in device:
        return ["--device", "cuda:" + ",".join("0" * stages)]
    return [*device, "--pipeline-parallel-size", stages]


@pytest.fixture(scope="module")
def deep_twin(tmp_path_factory):
    """Eight hybrid MoE layers and an MTP head."""
    config = json.loads((TINY_MODELS / "qwen3.5-moe" / "config.json").read_text())
    config.update(num_hidden_layers=8, layer_types=config["layer_types"] * 4)
    path = tmp_path_factory.mktemp("twin") / "config.json"
    path.write_text(json.dumps(config))
    return [path, "--format", "bf16"]


def test_verify_passes_on_any_number_of_stages_with_one_digest(device, deep_twin):
    def verified(stages, *flags):
        result = report("verify", *deep_twin, *split(device, stages), "--sequences", 4, "--longest-prompt", 80, *flags)
        verdicts = {condition["name"]: condition["result"] for condition in result["conditions"]}
        assert result["passed"] and verdicts["MTP drafts"] == verdicts["sleep, level 2"] == "ok"
        return (result["fingerprint"], result["digest"]), verdicts

    whole, verdicts = verified(1)
    assert verdicts["2 stages"] == verdicts["8 stages"] == "ok"
    halves, verdicts = verified(2)
    assert halves == whole and verdicts["1 stage"] == "ok"
    assert verified(4, "--one-load")[0] == verified(8, "--one-load")[0] == whole


def test_the_plan_names_each_stage(device, deep_twin):
    lines = run_lockstep("info", *deep_twin, *split(device, 4)).stdout.splitlines()
    assert len([line for line in lines if " has layer" in line]) == 4
    assert "layers 0 to" in run_lockstep("score", *deep_twin, "--ids", "1,2", *split(device, 2)).stderr


def test_the_library_takes_vllms_argument():
    def outcome(**options):
        with LLM(HYBRID, device="cpu", quiet=True, max_model_len=256, **options) as llm:
            replies = llm.generate(["Once upon a time", "x" * 200], SamplingParams(max_tokens=8, seed=1, logprobs=0))
            return llm.fingerprint, [reply.outputs[0].token_logprobs for reply in replies]

    assert outcome(pipeline_parallel_size=3) == outcome()
    with pytest.raises(ValueError, match="use pipeline_parallel_size"):
        outcome(tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", HYBRID, "Hi", "--device", "cpu", "--pipeline-parallel-size", 4], "at most 3 stages"),
        (["run", HYBRID, "Hi", "--device", "cuda:0,1", "--pipeline-parallel-size", 3], "the device names 2 GPUs"),
        (["run", HYBRID, "Hi", "--device", "cuda:0,"], "not 'cuda:0,'"),
        (["run", HYBRID, "Hi", "--device", "cpu,cuda:0"], "not 'cpu,cuda:0'"),
        (["check", "--device", "cuda:0,1"], "one GPU at a time"),
        (["bench", HYBRID, "--device", "cpu", "--pipeline-parallel-size", 2, "--profile"], "this model is split"),
    ],
)
def test_what_cannot_be_split_is_refused(arguments, cause):
    assert cause in error_message(*arguments, exit_code=2)


def test_a_cache_folder_outlives_a_split_model_and_serves_no_other_division(tmp_path):
    def reply(stages):
        options = {"pipeline_parallel_size": stages, "cache_folder": tmp_path, "max_model_len": 1024}
        with LLM(HYBRID, device="cpu", quiet=True, **options) as llm:
            prompt = [5 + index * index % 200 for index in range(700)]
            result = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=4, seed=1, logprobs=0))[0]
            return result.num_cached_tokens > 0, result.outputs[0].token_logprobs

    cached, logprobs = zip(*map(reply, (3, 3, 2)), strict=True)
    assert cached == (False, True, False) and logprobs[0] == logprobs[1] == logprobs[2]
