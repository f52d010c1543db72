import functools
import os
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from mock_hub import MockHub

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "bin" / "lockstep"
REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_MODELS = ROOT / "tests" / "fixtures" / "models"


def pytest_addoption(parser):
    parser.addoption("--server-bin", type=Path, default=PROGRAM.parent, help="where the servers under test are built")
    parser.addoption("--soak-requests", type=int, default=1000, help="the length of the server's soak")
    parser.addoption("--random-schemas", type=int, default=200, help="random requests for each syntax of tool calls")
    templates = ROOT.parent / "shared" / "templates"
    parser.addoption("--templates", type=Path, default=templates, help="a folder of published chat templates")
    parser.addoption("--require-gpu", action="store_true", help="fail the tests that need a GPU where there is none")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := why_there_is_no_gpu()):
        (pytest.fail if item.config.getoption("require_gpu") else pytest.skip)(obstacle)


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


@functools.cache
def why_there_is_no_gpu():
    result = run_lockstep("info", TINY_MODELS / "llama", "--device", "cuda", check=False)
    return result.stderr.strip() if "cannot use CUDA" in result.stderr else None


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The flags for each fast back end."""
    return ["--device", request.param, "--threads", "1"]


def why_the_hub_is_out_of_reach():
    """Judged without the program under test. Any answer, even a refusal, shows that there is a network."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        return "HF_HUB_OFFLINE is set"
    try:
        urllib.request.urlopen(os.environ.get("HF_ENDPOINT") or "https://huggingface.co", timeout=30).close()
    except urllib.error.HTTPError:
        return None
    except OSError as error:
        return str(error)
    return None


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small real chat model, downloaded once into the standard cache."""
    obstacle = why_the_hub_is_out_of_reach()
    if obstacle:
        from huggingface_hub import try_to_load_from_cache

        if not isinstance(try_to_load_from_cache(REAL_MODEL.removeprefix("hf:"), "model.safetensors"), str):
            pytest.skip(f"the real model is not cached, and there is no network: {obstacle}")
    environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if obstacle else {})
    return Path(run_lockstep("pull", REAL_MODEL, timeout=1800, env=environment).stdout.strip())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub that holds a tiny model, and an empty cache."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with MockHub({path.name: path.read_bytes() for path in (TINY_MODELS / "qwen3").iterdir()}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        hub.cache = tmp_path / "hub"
        yield hub
