import json

import pytest
from conftest import error_message, run_lockstep

OPERATIONS = {"embed", "weights", "project", "attend", "delta_rule", "sample", "replay", "experts", "refuses"}
OPERATIONS |= {"place_embeddings", "keep_hidden", "refill", "supports", "vision"}


def checked_operations(result):
    cases = [json.loads(line) for line in result.stdout.splitlines()]
    assert [case for case in cases if not case["passed"]] == []
    assert result.returncode == 0, result.stderr
    return {case["case"].split()[0] for case in cases if "skipped" not in case}


def test_every_cpu_kernel_passes():
    assert checked_operations(run_lockstep("check", "--device", "cpu", "--json", check=False)) >= OPERATIONS


def test_the_reference_back_end_passes():
    result = run_lockstep("check", "--device", "reference", "--size", "quick", "--json", check=False)
    assert checked_operations(result) >= OPERATIONS - {"weights", "refuses", "supports"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernels", [[], ["--instruction-set", "portable", "--size", "small"]], ids=["best", "portable"]
)
def test_every_gpu_kernel_passes(kernels):
    assert checked_operations(run_lockstep("check", "--device", "cuda", *kernels, "--json", check=False)) >= OPERATIONS


def test_filters_choose_cases_by_name():
    lines = run_lockstep("check", "--device", "cpu", "--only", "embed q4", "--skip", "Q4_1").stdout.splitlines()
    assert [line.split()[:2] for line in lines[1:-1]] == [["embed", "Q4_0"], ["embed", "Q4_K"]]
    assert lines[-1] == "2 passed, 0 failed, 0 skipped"
    assert "no case matches" in error_message("check", "--only", "nothing", exit_code=2)


def test_shards_run_each_case_once():
    def cases(*flags):
        lines = run_lockstep("check", "--device", "cpu", "--only", "embed q", "--json", *flags).stdout.splitlines()
        return [json.loads(line)["case"] for line in lines]

    whole = cases()
    assert [cases("--shards", 3, "--shard", shard + 1) for shard in range(3)] == [whole[at::3] for at in range(3)]
    assert "at most" in error_message("check", "--shard", 2, exit_code=2)


def test_bench_times_kernels_beside_the_ceiling():
    chosen = ["--only", "floats 128x", "--only", "attend 16/4x256 prefill", "--only", "delta_rule", "--only", "greedy"]
    report = json.loads(run_lockstep("bench", "--kernels", "--device", "cpu", "-r", 1, "--json", *chosen).stdout)
    operations = {kernel["name"].split()[0] for kernel in report["kernels"]}
    assert operations == {"project_floats", "attend", "delta_rule", "sample"}
    first = report["kernels"][0]
    assert first["gb_s"] == pytest.approx((128 + 1) * 4096 * 4 / first["microseconds"] / 1e3)
    assert first["ceiling_share"] == pytest.approx(first["gb_s"] / report["read_ceiling_gb_s"])
    assert "MODEL or --kernels is required" in error_message("bench", exit_code=2)
