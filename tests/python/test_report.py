"""The report that an owner of a card pastes into a bug."""

import getpass
import os
import re
import shutil
import socket
import subprocess

import pytest
from conftest import PROGRAM, TINY_MODELS

SECRET = "acme-secret"


def report(*arguments, **options):
    command = [PROGRAM, "report", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=600, **options)


def assert_nothing_private(text, folder):
    words = set(re.findall(r"[\w.-]+", text))
    assert SECRET not in text and str(folder) not in text and not {getpass.getuser(), socket.gethostname()} & words


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / f"{SECRET} models"
    folder.mkdir()
    return shutil.copy(TINY_MODELS / "qwen3.gguf", folder / f"{SECRET}.gguf")


def test_a_sound_machine_passes_and_the_model_stays_private(device, model, tmp_path):
    result = report(model, "--device", "cuda:0,0" if "cuda" in device else "cpu", "--size", "quick")
    assert result.returncode == 0, result.stdout
    assert result.stdout.startswith("```text\nlockstep ") and result.stdout.endswith("\nPASSED\n```\n")
    for pattern in (r"\d+ passed, 0 failed", r"verify MODEL \(Qwen3, 2 layers.*: ok", "digest of the logits", "tok/s"):
        assert re.search(pattern, result.stdout), pattern
    assert len(result.stdout.splitlines()) < 40
    assert_nothing_private(result.stdout, tmp_path)


def test_a_crash_and_a_hang_are_reported_and_the_other_parts_still_run(model, tmp_path):
    """A stand-in for timeout(1) plays the three parts."""
    stand_in = tmp_path / "timeout"
    stand_in.write_text(
        '#!/bin/sh\ncase "$5" in\n'
        "check) seq 100; printf 'attend 8 heads'; kill -SEGV $$;;\n"
        f"verify) echo \"error: cannot read $6: see '{tmp_path}/{SECRET} notes.txt'\"; exit 124;;\n"
        "bench) echo 100 tok/s;;\nesac\n"
    )
    stand_in.chmod(0o755)
    result = report(model, "--device", "cpu", env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert result.returncode == 1 and result.stdout.endswith("\nFAILED\n```\n")
    for part in (
        "ended by signal 11",
        "more lines",
        "attend 8 heads",
        "limit of 900 s",
        "read MODEL: see 'PATH'",
        "tok/s",
    ):
        assert part in result.stdout
    assert_nothing_private(result.stdout, tmp_path)
