import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def run_example():
    """Runs a script of examples/ where PyTorch and TRL are installed, and returns what it prints."""
    kept = ["HOME", "LD_LIBRARY_PATH", "OMP_NUM_THREADS", "PATH", "XDG_CACHE_HOME"]
    kept += ["HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_DISABLE_XET", "HF_HUB_OFFLINE"]
    kept += ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "http_proxy", "https_proxy", "no_proxy"]
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"PYTHONPATH": str(ROOT / "build/python"), "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

    def run(script, *arguments):
        command = [ROOT / ".venv-trainers/bin/python", ROOT / "examples" / script, *arguments]
        return subprocess.check_output(list(map(str, command)), encoding="utf-8", env=environment)

    return run
