"""The example that trains all weights in one process."""

import json
import shutil
import subprocess
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[2] / "build/bin/lockstep"
MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_reward_rises_and_the_last_update_equals_a_fresh_load(run_example, tmp_path):
    printed = run_example("pytorch/train.py", "--device", "cpu", "--save", tmp_path)
    steps = [json.loads(line) for line in printed.splitlines()]
    assert max(step["reward"] for step in steps[-3:]) > steps[0]["reward"] + 0.1
    assert len({step["fingerprint"] for step in steps}) == len(steps)
    # transformers would save another tokenizer than it read, and so another fingerprint.
    original = Path(subprocess.check_output([PROGRAM, "pull", MODEL], text=True).strip())
    for name in ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]:
        if (original / name).exists():
            shutil.copy(original / name, tmp_path)
    info = subprocess.check_output([PROGRAM, "info", tmp_path, "--device", "cpu", "--json"])
    assert json.loads(info)["fingerprint"] == steps[-1]["fingerprint"]
