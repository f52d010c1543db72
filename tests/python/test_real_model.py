import json
import math
import subprocess
import sys

import pytest
from conftest import PROGRAM, ROOT, run_lockstep

EXPECTED = json.loads((ROOT / "tests/fixtures/real_model.json").read_text())


def score(model, text, *flags):
    return json.loads(run_lockstep("score", model, "--file", "-", "--json", *flags, input=text).stdout)


def test_ids_logprobs_and_perplexity_are_those_of_transformers(real_model):
    result = score(real_model, EXPECTED["text"], "--device", "cpu")
    expected = EXPECTED["logprobs"]
    assert result["ids"] == EXPECTED["ids"]
    assert result["logprobs"][1:] == pytest.approx(expected, abs=0.02)
    assert result["perplexity"] == pytest.approx(math.exp(-sum(expected) / len(expected)), rel=1e-3)


def test_the_reference_back_end_matches_transformers_more_closely(real_model):
    ids = ",".join(map(str, EXPECTED["ids"][:12]))
    result = json.loads(run_lockstep("score", real_model, "--ids", ids, "--device", "reference", "--json").stdout)
    assert result["logprobs"][1:] == pytest.approx(EXPECTED["logprobs"][:11], abs=2e-4)


def test_resident_memory_is_little_more_than_the_file(real_model):
    """A short reply leaves the cache nearly untouched, so it gets no allowance."""
    command = [PROGRAM, "run", real_model, "Name three rivers.", "-n", "16", "--device", "cpu"]
    # A child's peak starts from its parent's, so the parent must be smaller than pytest.
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command])) * 1024
    assert 1 < peak / (real_model / "model.safetensors").stat().st_size < 1.3
