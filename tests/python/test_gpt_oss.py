"""The settings of gpt-oss that its files may spell in several ways, or that GGUF cannot hold."""

import json

import numpy as np
import pytest
from conftest import error_message, run_lockstep
from model_files import FIXTURES, copy_folder, rewrite_gguf

TRUNCATE = "gpt-oss.rope.scaling.yarn_truncate"
YARN = json.loads((FIXTURES / "gpt-oss/config.json").read_text())["rope_scaling"]


def logprobs(model):
    ids = ",".join(str(7 * index % 250) for index in range(60))
    result = run_lockstep("score", model, "--ids", ids, "--device", "reference", "--json")
    return np.array(json.loads(result.stdout)["logprobs"][1:])


def distance(first, second):
    return max(abs(logprobs(first) - logprobs(second)))


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-bf16"])
def test_a_conversion_keeps_the_experts_and_yarns_ends(tmp_path, name, truncate):
    folder = copy_folder(name, tmp_path, rope_scaling=YARN | {"truncate": truncate})
    run_lockstep("quantize", folder, "--format", "f32", "-o", tmp_path / "m.gguf")
    assert distance(tmp_path / "m.gguf", folder) < 1e-4
    assert (distance(folder, FIXTURES / name) > 1e-2) == truncate


def test_a_gguf_file_older_than_the_key_does_not_truncate(tmp_path):
    assert (
        distance(rewrite_gguf("gpt-oss.gguf", tmp_path / "old.gguf", without=[TRUNCATE]), FIXTURES / "gpt-oss") < 1e-4
    )
    assert (
        distance(rewrite_gguf("gpt-oss.gguf", tmp_path / "new.gguf", changed={TRUNCATE: True}), FIXTURES / "gpt-oss")
        > 1e-2
    )


@pytest.mark.parametrize("settings", [{"swiglu_limit": 5.0}, {"layer_types": ["full_attention", "sliding_attention"]}])
def test_a_setting_that_gguf_lacks_is_obeyed_and_stops_a_conversion(tmp_path, settings):
    folder = copy_folder("gpt-oss", tmp_path, **settings)
    assert distance(folder, FIXTURES / "gpt-oss") > 1e-2
    assert next(iter(settings)) in error_message("quantize", folder, "--format", "q8_0", "-o", tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"rope_scaling": None}, "rope_parameters"),
        ({"head_dim": None}, "head_dim"),
    ],
)
def test_what_would_run_as_another_model_is_refused(tmp_path, settings, cause):
    assert cause in error_message("info", copy_folder("gpt-oss", tmp_path, **settings))
