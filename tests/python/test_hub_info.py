"""`info` judges a repository from its headers."""

import json

import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from mock_hub import REPOSITORY, is_large
from model_files import copy_folder, rewrite_gguf
from tensor_edits import read_tensors, write_tensors

MODEL = f"hf:{REPOSITORY}"
PLAN = ["--device", "cpu", "--context", 512, "--max-sequences", 2, "--memory-limit", "1G"]


def offer(hub, model):
    paths = model.iterdir() if model.is_dir() else [model]
    hub.files = {path.name: path.read_bytes() for path in paths}


def info(model):
    return json.loads(run_lockstep("info", model, *PLAN, "--json").stdout)


@pytest.mark.parametrize(
    "model", sorted(set(TINY_MODELS.iterdir()) - {TINY_MODELS / "expected"}), ids=lambda path: path.name
)
def test_it_says_what_it_would_after_the_download(hub, model):
    offer(hub, model)
    remote, local = info(MODEL), info(model)
    weights = [len(content) for name, content in hub.files.items() if is_large(name)]
    assert (remote.pop("fingerprint"), remote.pop("download_bytes")) == (None, sum(weights))
    assert local.pop("fingerprint") and local.pop("download_bytes") == 0
    for report in (remote, local):
        del report["name"], report["memory"]["free_bytes"]
    assert remote == local
    assert hub.served <= 2**17 * len(weights)


def test_it_leaves_no_weights_behind_and_the_model_still_downloads(hub, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    text = run_lockstep("info", MODEL).stdout
    assert "\nDownload " in text and "\nPlan " in text and "Fingerprint" not in text
    assert not list(hub.cache.rglob("*.safetensors")) and not list((tmp_path / "scratch").iterdir())
    run_lockstep("pull", MODEL)
    assert info(MODEL)["fingerprint"] == info(TINY_MODELS / "qwen3")["fingerprint"]


def test_a_model_that_does_not_fit_says_what_it_needs(hub):
    result = run_lockstep("info", MODEL, "--device", "cpu", "--memory-limit", "100K", "--json", check=False)
    assert result.returncode == 1
    assert json.loads(result.stdout)["memory"]["total_bytes"] > 100_000 and "needs" in result.stderr


def test_a_missing_tensor_is_named_with_the_repository(hub, tmp_path):
    folder = copy_folder("qwen3", tmp_path)
    tensors = read_tensors(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    write_tensors(folder / "model.safetensors", tensors)
    offer(hub, folder)
    assert f"{REPOSITORY}: the tensor model.norm.weight is missing" in error_message("info", MODEL)
    offer(hub, rewrite_gguf("qwen3.gguf", tmp_path / "m.gguf", without=["output_norm.weight"]))
    assert f"{REPOSITORY}/m.gguf: the tensor output_norm.weight is missing" in error_message("info", MODEL)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"model_type": "mamba"}', "mamba"),
        ("tokenizer.json", b'{"model": {"type": "WordPiece"}}', "WordPiece"),
        ("model.safetensors", b"\xff" * 8 + b"{}", "damaged"),
        ("model.safetensors", b"", "empty"),
    ],
)
def test_a_model_that_would_not_open_is_refused(hub, name, content, cause):
    hub.files[name] = content
    assert cause in error_message("info", MODEL)
