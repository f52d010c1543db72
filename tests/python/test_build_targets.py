"""Which GPUs a build compiles for. A script stands in for nvidia-smi, and nothing is compiled."""

import os
import re
import shutil
import subprocess

import pytest
from conftest import ROOT

ALL = "80,86,89,90,100,120,ptx"
CUDA = ROOT / "src" / "backend" / "cuda"


def choose(folder, gpus, report, tests="OFF"):
    """Runs cmake/GpuTargets.cmake where nvidia-smi prints `report`, or fails if that is None."""
    program = folder / "nvidia-smi"
    failure = "echo 'Driver/library version mismatch: 580.9'; exit 18"
    program.write_text(f"#!/bin/sh\n{failure if report is None else f'printf {report!r}'}\n")
    program.chmod(0o755)
    script = folder / "choose.cmake"
    script.write_text(f'cmake_minimum_required(VERSION 3.22)\ninclude("{ROOT}/cmake/GpuTargets.cmake")\n')
    command = ["cmake", f"-DLOCKSTEP_GPUS:STRING={gpus}", f"-DLOCKSTEP_TESTS={tests}", "-P", script]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": f"{folder}:{os.environ['PATH']}"})


@pytest.mark.parametrize(
    ("gpus", "report", "targets"),
    [
        ("present", "8.6\n", "86"),
        ("present", "12.0\n8.9\n8.9\n7.5\n", "89,120"),
        ("present", "10.3\n12.1\n", "100,ptx"),
        ("auto", "9.0\n", "90"),
        ("auto", None, ALL),
        ("all", "9.0\n", ALL),
        ("120, 80", "9.0\n", "80,120"),
    ],
)
def test_targets_follow_the_cards_or_the_choice(tmp_path, gpus, report, targets):
    assert choose(tmp_path, gpus, report).stdout == f"-- GPU targets: {targets}\n"


@pytest.mark.parametrize("report", [None, "", "7.5\n"])
def test_the_demo_compiles_no_cuda_without_a_card_that_it_runs_on(tmp_path, report):
    assert "CPU only" in choose(tmp_path, "present", report).stdout


def test_the_tests_compile_one_target_without_a_card(tmp_path):
    assert choose(tmp_path, "auto", None, tests="ON").stdout == "-- GPU targets: 90\n"


@pytest.mark.parametrize(("gpus", "message"), [("8.6", "no GPU target '8.6'"), ("90,80-on-90", "the same cards")])
def test_a_wrong_choice_is_refused(tmp_path, gpus, message):
    result = choose(tmp_path, gpus, "")
    assert result.returncode != 0 and message in result.stderr


@pytest.mark.parametrize(
    ("goal", "remembered", "chosen"),
    [
        (["demo"], None, ["present"]),
        (["demo"], "86", []),
        (["build"], None, ["auto"]),
        (["build"], "present", ["auto"]),
        (["build"], "86", []),
        (["build", "GPUS=89"], "86", ["89"]),
        (["install"], "86", ["86"]),
        (["package"], "86", ["all"]),
    ],
)
def test_each_make_goal_configures_its_own_targets(tmp_path, goal, remembered, chosen):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in ["tools", "build"]:
        (tmp_path / name).mkdir()
    (tmp_path / "tools" / "requirements.txt").touch()
    if remembered is not None:
        (tmp_path / "build" / "build.ninja").touch()
        (tmp_path / "build" / "CMakeCache.txt").write_text(
            f"LOCKSTEP_GPUS:STRING={remembered}\nLOCKSTEP_TESTS:BOOL=ON\n"
        )
    where = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}, "text": True}
    recipe = subprocess.check_output(["make", "--dry-run", *goal], **where)
    [line] = [line for line in recipe.splitlines() if "cmake -S" in line]
    configured = subprocess.check_output(line.replace("cmake -S", "echo"), shell=True, **where)
    assert re.findall(r"-DLOCKSTEP_GPUS=(\S+)", configured) == chosen


def test_the_program_knows_every_target_that_cmake_builds():
    built = re.findall(r"set\(gencode_(\S+)", (ROOT / "cmake" / "GpuTargets.cmake").read_text())
    known = re.findall(r'Target\{"([^"]+)"', (CUDA / "runtime" / "features.cc").read_text())
    assert sorted(built) == sorted(known) != []


def test_a_build_without_hopper_defines_every_getter_of_a_wgmma_kernel():
    def getters(*files):
        return {name for file in files for name in re.findall(r"^Kernel\S+ (\w+_kernel)\(", file.read_text(), re.M)}

    assert getters(CUDA / "without_hopper.cc") == getters(*CUDA.rglob("wgmma_*.cu")) != set()
