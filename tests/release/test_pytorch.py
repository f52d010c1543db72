"""The example that trains all weights in one process."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_reward_rises_and_the_last_update_equals_a_fresh_load(run_example, tmp_path):
    printed = run_example("pytorch/train.py", "--device", "cpu", "--save", tmp_path)
    steps = [json.loads(line) for line in printed.splitlines()]
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.1
    assert len({step["fingerprint"] for step in steps}) == len(steps)
    info = subprocess.check_output([ROOT / "build/bin/lockstep", "info", tmp_path, "--device", "cpu", "--json"])
    assert json.loads(info)["fingerprint"] == steps[-1]["fingerprint"]
