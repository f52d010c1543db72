import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "bin" / "lockstep"
REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_MODELS = ROOT / "tests" / "fixtures" / "models"


def pytest_addoption(parser):
    parser.addoption("--server-bin", type=Path, default=PROGRAM.parent, help="where the servers under test are built")
    parser.addoption("--soak-requests", type=int, default=1000, help="the length of the server's soak")
    templates = ROOT.parent / "shared" / "templates"
    parser.addoption("--templates", type=Path, default=templates, help="a folder of published chat templates")


def run_lockstep(*arguments, check=True, timeout=300, **options):
    options.setdefault("input", "")
    command = [PROGRAM, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def error_message(*arguments, exit_code=1, **options):
    """Runs a command that must fail with exactly one error line and no output, and returns that line."""
    result = run_lockstep(*arguments, check=False, **options)
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert (result.returncode, result.stdout, len(errors)) == (exit_code, "", 1), result.stderr
    return errors[0]


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small real chat model, downloaded once into the standard cache."""
    result = run_lockstep("pull", REAL_MODEL, check=False, timeout=1800)
    if result.returncode != 0:
        pytest.skip(f"the real model could not be downloaded: {result.stderr.strip()}")
    return Path(result.stdout.strip())
