"""`list`, `rm`, and addresses on the hub as names of models."""

import json

import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from huggingface_hub import scan_cache_dir

GGUF = (TINY_MODELS / "qwen3.gguf").read_bytes()


def listed():
    return {model["model"]: model for model in json.loads(run_lockstep("list", "--json").stdout)}


def test_an_empty_cache_lists_nothing(hub):
    assert listed() == {} and "no models" in run_lockstep("list").stderr


def test_a_model_is_listed_until_it_is_removed(hub):
    run_lockstep("pull", "owner/model")
    other = hub.cache / "datasets--owner--model"
    other.mkdir()
    model = listed()["owner/model"]
    assert model["weights"] == ["safetensors"] and 0 <= model["bytes"] - sum(map(len, hub.files.values())) < 10_000
    assert run_lockstep("list").stdout.split()[::3] == ["owner/model", "safetensors"]
    assert "did you mean owner/model" in error_message("rm", "owner/modle").replace("'", "")
    for name in ("owner/model:", "owner/..", "owner", "../hub"):
        error_message("rm", name, exit_code=2)
    assert "no GGUF" in error_message("rm", "owner/model:Q8_0")
    assert listed()["owner/model"] == model
    run_lockstep("rm", "owner/model")
    assert listed() == {} and other.exists()


def test_one_quant_or_revision_can_go_alone(hub):
    hub.files = {"m-Q8_0.gguf": GGUF, "m-F16.gguf": GGUF, "m-Q4_0.gguf": GGUF + bytes(32)}
    old = hub.commit
    for quant in ("Q8_0", "F16", "Q4_0"):
        run_lockstep("pull", f"owner/model:{quant}")
    before = listed()["owner/model"]["bytes"]
    run_lockstep("rm", "owner/model:q4_0")
    run_lockstep("rm", "owner/model:F16")
    assert listed()["owner/model"]["weights"] == ["Q8_0"]
    assert before - listed()["owner/model"]["bytes"] == len(GGUF) + 32

    hub.files["README.md"] = b"new"
    run_lockstep("pull", "owner/model:Q8_0")
    run_lockstep("rm", f"owner/model@{old}")
    (repository,) = scan_cache_dir(hub.cache).repos
    assert [revision.commit_hash for revision in repository.revisions] == [hub.commit]
    hub.requests.clear()
    run_lockstep("tokenize", "owner/model:Q8_0", "a")
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("https://huggingface.co/owner/model", "m-Q8_0.gguf"),
        ("huggingface.co/owner/model/", "m-Q8_0.gguf"),
        ("hf.co/owner/model:F16", "big/my m-F16.gguf"),
        ("https://huggingface.co/owner/model/tree/main?library=gguf", "m-Q8_0.gguf"),
        ("https://huggingface.co/owner/model/resolve/main/big/my%20m-F16.gguf?download=true", "big/my m-F16.gguf"),
        ("https://www.huggingface.co/owner/model/blob/main/README.md#usage", "m-Q8_0.gguf"),
    ],
)
def test_an_address_names_a_model(hub, address, file):
    hub.files = {"m-Q8_0.gguf": GGUF, "big/my m-F16.gguf": GGUF + bytes(32)}
    run_lockstep("tokenize", address, "a")
    assert set(hub.downloads()) == {file}


@pytest.mark.parametrize("path", ["owner", "datasets/owner/model", "owner/model/tree/main/awq", "owner/model/tree/.."])
def test_other_addresses_are_refused(hub, path):
    error_message("pull", f"https://huggingface.co/{path}", exit_code=2)
    assert hub.requests == []
