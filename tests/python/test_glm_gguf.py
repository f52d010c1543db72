"""GLM as GGUF. tests/fixtures/glm5-gguf.json outlines the file that llama.cpp's converter makes of the tiny model."""

import json

import gguf
import numpy as np
import pytest
from conftest import ROOT, error_message, run_lockstep
from model_files import FIXTURES, rewrite_gguf

THEIRS = json.loads((ROOT / "tests/fixtures/glm5-gguf.json").read_text())
# Beyond the indexer's 32 tokens.
IDS = ",".join(str(index * 37 % 300) for index in range(70))


def logprobs(model, device=("--device", "reference")):
    result = run_lockstep("score", model, "--ids", IDS, *device, "--json")
    return json.loads(result.stdout)["logprobs"][1:]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    path = tmp_path_factory.mktemp("glm") / "m.gguf"
    run_lockstep("quantize", FIXTURES / "glm5", "--format", "f32", "-o", path)
    return path


def with_their_keys(ours, path, architecture="glm5-next", **changes):
    own = [key for key in gguf.GGUFReader(ours).fields if key.startswith("glm5-next.")]
    keys = {f"{architecture}.{key}": value for key, value in (THEIRS["keys"] | changes).items()}
    return rewrite_gguf(ours, path, architecture, changed=keys, without=own)


def test_our_tensors_are_llama_cpps(ours):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(ours).tensors}
    assert tensors.keys() == THEIRS["tensors"].keys()
    for name, (shape, checksum) in THEIRS["tensors"].items():
        assert np.squeeze(tensors[name]).shape == tuple(size for size in shape if size != 1), name
        assert tensors[name].ravel() @ np.cos(np.arange(tensors[name].size)) == pytest.approx(checksum, abs=1e-4), name


@pytest.mark.parametrize("architecture", ["glm5-next", "glm5next"])
def test_llama_cpps_keys_give_the_folders_model(ours, tmp_path, architecture):
    file = with_their_keys(ours, tmp_path / "m.gguf", architecture)
    assert logprobs(file) == logprobs(ours)
    np.testing.assert_allclose(logprobs(file), logprobs(FIXTURES / "glm5"), atol=1e-4)
    assert json.loads(run_lockstep("info", file, "--json").stdout)["draft_head"]


def test_the_fast_back_ends_read_it_as_they_do_the_folder(ours, tmp_path, device):
    file = with_their_keys(ours, tmp_path / "m.gguf")
    errors = np.abs(np.subtract(logprobs(file, device), logprobs(FIXTURES / "glm5", device)))
    # The median, since a router's tie that falls the other way moves a position far more than rounding does.
    assert np.median(errors) < 0.05


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"swiglu_clamp_shexp": [1.5, 2.0, 1.5]}, "the same for all MLPs"),
        ({"attention.indexer.types": [True, False]}, "share another's indexer"),
        ({"attention.indexer.kpool_select_tail": False}, "unfinished pool"),
        ({"hyper_connection.count": 2}, "2 residual streams"),
    ],
)
def test_a_key_that_cannot_be_obeyed_is_named(ours, tmp_path, changes, cause):
    assert cause in error_message("info", with_their_keys(ours, tmp_path / "m.gguf", **changes))
