import json
import os
import random
import subprocess
import time
from pathlib import Path

import huggingface_hub
import pytest
from conftest import PROGRAM, error_message, run_lockstep
from mock_hub import REPOSITORY, MockHub, checksum

MODEL = f"hf:{REPOSITORY}"
WEIGHTS = random.Random(1).randbytes(1_000_000)
FOLDER = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": WEIGHTS}
QUANTS = [
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "m_q4_0-it.gguf",
    "imatrix.gguf",
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with MockHub(dict(FOLDER)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        hub.cache = tmp_path / "hub"
        hub.blob = hub.cache / "models--owner--model" / "blobs" / checksum(".safetensors", WEIGHTS)
        yield hub


def pull(model=MODEL):
    return Path(run_lockstep("pull", model).stdout.strip())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start_and_stall_at_40_percent(hub):
    hub.stall_at = 400_000
    process = subprocess.Popen([PROGRAM, "pull", MODEL], stdout=subprocess.DEVNULL)
    partial = hub.blob.with_suffix(".incomplete")
    deadline = time.monotonic() + 60
    while not partial.exists() or partial.stat().st_size < hub.stall_at:
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.01)
    return process


def kill_at_40_percent(hub):
    process = start_and_stall_at_40_percent(hub)
    process.kill()
    process.wait()
    assert not hub.blob.exists() and not list(hub.cache.rglob("model.safetensors"))
    hub.stall_at = None
    hub.requests.clear()


def ranges(hub):
    return [request.range for request in hub.requests if request.path.endswith(".safetensors")]


def test_m3_a_killed_download_resumes_at_its_byte(hub):
    kill_at_40_percent(hub)
    assert contents(pull()) == FOLDER
    assert ranges(hub) == ["bytes=400000-"]
    assert hub.downloads() == ["model.safetensors"]


def test_m3_starts_afresh_if_the_server_ignores_the_range(hub):
    kill_at_40_percent(hub)
    hub.honours_range = False
    assert contents(pull()) == FOLDER
    assert ranges(hub) == ["bytes=400000-"]


def test_m3_starts_afresh_if_the_file_has_changed(hub):
    kill_at_40_percent(hub)
    hub.files["model.safetensors"] = WEIGHTS[::-1]
    assert contents(pull()) == hub.files
    assert ranges(hub) == [None]


def test_m3_starts_afresh_if_the_kept_bytes_are_damaged(hub):
    kill_at_40_percent(hub)
    hub.blob.with_suffix(".incomplete").write_bytes(bytes(400_000))
    assert contents(pull()) == FOLDER
    assert ranges(hub) == ["bytes=400000-", None]


def test_m3_a_wrong_checksum_never_gets_the_final_name(hub):
    hub.corrupts = True
    assert "model.safetensors from owner/model does not match its checksum" in error_message("pull", MODEL)
    assert not list(hub.blob.parent.glob(hub.blob.name + "*")) and not list(hub.cache.rglob("model.safetensors"))


def test_broken_connections_are_resumed_while_they_make_progress(hub):
    hub.drop_after = 200_000
    assert contents(pull()) == FOLDER
    assert ranges(hub) == [None, *(f"bytes={fifth * 200_000}-" for fifth in range(1, 5))]


def test_a_second_process_waits_for_the_first(hub):
    first = start_and_stall_at_40_percent(hub)
    second = subprocess.Popen([PROGRAM, "pull", MODEL], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert any("Waiting for another process" in line for line in second.stderr)
    hub.proceed.set()
    assert (first.wait(), second.wait()) == (0, 0)
    assert ranges(hub) == [None]


def test_only_the_files_that_the_model_needs_are_fetched(hub):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}})
    needed = {"config.json": b"1", "tokenizer.json": b"2", "chat_template.jinja": b"3", "generation_config.json": b""}
    needed |= {"model.safetensors.index.json": index.encode(), "one.safetensors": b"4", "two.safetensors": b"5"}
    hub.files = {"README.md": b"6", "consolidated.safetensors": b"7", "onnx/model.onnx": b"8", **needed}
    assert contents(pull()) == needed


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":f16", ["m-F16.gguf"]),
        (":Q4_0", ["m_q4_0-it.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_quant_names_one_gguf_model_with_all_its_parts(hub, suffix, expected):
    hub.files = {name: name.encode() for name in QUANTS}
    assert pull(MODEL + suffix).read_text() == expected[0]
    assert hub.downloads() == expected


def test_a_mistyped_quant_gets_a_suggestion(hub):
    hub.files = {name: b"x" for name in QUANTS}
    message = error_message("pull", f"{MODEL}:Q4KM")
    assert "(did you mean Q4_K_M?); it has Q8_0, BF16, F16, Q4_K_M, UD-Q4_K_M, q4_0" in message


def test_wrong_names_are_explained(hub):
    assert "owner/other was not found" in error_message("pull", "hf:owner/other")
    assert "has no revision 'v2'" in error_message("pull", f"{MODEL}@v2")
    assert "holds no GGUF files" in error_message("pull", f"{MODEL}:Q8_0")
    for malformed in ["hf:model", "hf:../model", "hf:a/b/c", "hf:a/b@../../c", "hf:a/b?c"]:
        assert "is not of the form" in error_message("pull", malformed, exit_code=2)


def test_pull_updates_and_a_commit_can_be_pinned(hub, monkeypatch):
    first, first_commit = pull(), hub.commit
    hub.files["config.json"] = b'{"new": 1}'
    hub.requests.clear()
    assert contents(pull()) == hub.files
    assert hub.downloads() == ["config.json"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pull(f"{MODEL}@{first_commit}") == first and contents(first) == FOLDER


def test_offline_mode_makes_no_request(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    assert "HF_HUB_OFFLINE" in error_message("pull", MODEL)
    assert hub.requests == []


def test_huggingface_hub_reads_what_we_cached(hub):
    folder = pull()
    for name in FOLDER:
        found = huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=hub.cache, local_files_only=True)
        assert Path(found) == folder / name
    assert Path(huggingface_hub.snapshot_download(REPOSITORY, cache_dir=hub.cache, local_files_only=True)) == folder
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, FOLDER.values())))


def test_we_read_what_huggingface_hub_cached(hub, monkeypatch):
    for name in FOLDER:
        path = huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=hub.cache, endpoint=hub.url)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pull() == Path(path).parent
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert pull() == Path(path).parent and hub.downloads() == []


def test_the_token_comes_from_its_variable_or_its_file(hub, tmp_path, monkeypatch):
    hub.token = "hf_secret"
    assert "is gated" in error_message("pull", MODEL)
    (tmp_path / "token").write_bytes(b"hf_secret\r\n")
    assert contents(pull()) == FOLDER
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = error_message("pull", MODEL)
    assert "check that your token" in message and "hf_wrong" not in message


def test_the_token_does_not_follow_a_redirect_to_another_server(hub, monkeypatch):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with MockHub(hub.files) as hub.storage:
        assert contents(pull()) == FOLDER
        assert [request.authorization for request in hub.storage.requests] == [None] * len(FOLDER)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_a_proxy_carries_the_requests(hub, monkeypatch, variable):
    with MockHub(hub.files) as proxy:
        monkeypatch.setenv(variable, proxy.url)
        assert contents(pull()) == FOLDER and hub.requests == []
        proxy.requests.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        pull()
        assert proxy.requests == []


@pytest.mark.parametrize("path", ["../../../escaped.gguf", "{cache}/escaped.gguf", "a/../../escaped.gguf"])
def test_a_listing_cannot_name_a_path_outside_its_folder(hub, tmp_path, path):
    hub.files = {path.format(cache=hub.cache): b"x"}
    assert "a path outside its folder" in error_message("pull", MODEL)
    assert not list(tmp_path.rglob("escaped*"))


def test_nor_can_a_checksum_or_a_shard_index(hub):
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "../escaped.safetensors"}}'
    assert "has no file ../escaped.safetensors" in error_message("pull", MODEL)
    hub.edit_entry = lambda entry: entry | {"oid": "../" + "a" * 37}
    assert "no valid checksum" in error_message("pull", MODEL)


def test_a_model_too_large_for_the_disk_is_refused_before_it_is_fetched(hub):
    hub.edit_entry = lambda entry: entry | {"size": 1 << 60} if "lfs" in entry else entry
    assert "needs 1.00 EiB" in error_message("pull", MODEL)
    assert ranges(hub) == []


def test_libcurl_is_not_loaded_at_start():
    assert "libcurl" not in subprocess.check_output(["ldd", PROGRAM], text=True)
