"""Transfers and the cache. Which files a model needs is the subject of test_hub_models.py."""

import os
import random
import socket
import subprocess
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
from conftest import PROGRAM, TINY_MODELS, error_message, run_lockstep, why_the_hub_is_out_of_reach
from mock_hub import REPOSITORY, MockHub, checksum

MODEL = f"hf:{REPOSITORY}"
WEIGHTS = random.Random(1).randbytes(1_000_000)
TEXTS = {name: (TINY_MODELS / "qwen3" / name).read_bytes() for name in ("config.json", "tokenizer.json")}
FOLDER = {**TEXTS, "model.safetensors": WEIGHTS}
RANGE = 4 << 20
LARGE = random.Random(2).randbytes(4 * RANGE - 5)


def offer(hub, weights):
    hub.files = {**TEXTS, "model.safetensors": weights}
    hub.blob = hub.cache / "models--owner--model" / "blobs" / checksum(".safetensors", weights)


@pytest.fixture
def hub(hub):
    offer(hub, WEIGHTS)
    return hub


def pull(model=MODEL):
    return Path(run_lockstep("pull", model).stdout.strip())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start_and_stall_at_40_percent(hub):
    hub.stall_at = len(hub.files["model.safetensors"]) * 2 // 5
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


def test_a_killed_download_resumes_at_its_byte(hub):
    kill_at_40_percent(hub)
    assert contents(pull()) == FOLDER
    assert ranges(hub) == ["bytes=400000-"]
    assert hub.downloads() == ["model.safetensors"]


def test_a_download_starts_afresh_if_the_server_ignores_the_range(hub):
    kill_at_40_percent(hub)
    hub.honours_range = False
    assert contents(pull()) == FOLDER
    assert ranges(hub) == ["bytes=400000-"]


def test_a_download_starts_afresh_if_the_file_has_changed(hub):
    kill_at_40_percent(hub)
    hub.files["model.safetensors"] = WEIGHTS[::-1]
    assert contents(pull()) == hub.files
    assert ranges(hub) == [None]


def test_a_download_starts_afresh_if_the_kept_bytes_are_damaged(hub):
    kill_at_40_percent(hub)
    hub.blob.with_suffix(".incomplete").write_bytes(bytes(400_000))
    assert contents(pull()) == FOLDER
    assert ranges(hub) == ["bytes=400000-", None]


def test_a_wrong_checksum_never_gets_the_final_name(hub):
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


def test_a_large_file_comes_as_bounded_ranges_at_once(hub):
    offer(hub, LARGE)
    hub.max_answer = RANGE
    hub.gathering = threading.Barrier(4, timeout=60)
    assert contents(pull()) == hub.files
    assert (len(ranges(hub)), hub.served) == (4, len(LARGE))


def test_more_ranges_than_connections_are_written_in_order(hub):
    offer(hub, LARGE + LARGE[1:] + LARGE[2:RANGE])
    assert contents(pull()) == hub.files


def test_a_large_file_resumes_at_its_first_missing_byte(hub):
    offer(hub, LARGE)
    hub.max_answer = RANGE
    kill_at_40_percent(hub)
    hub.served = 0
    assert contents(pull()) == hub.files
    assert hub.served == len(LARGE) - len(LARGE) * 2 // 5


@pytest.mark.parametrize(("switch", "value"), [("drop_after", 1_500_000), ("honours_range", False)])
def test_a_large_file_survives_a_poor_server(hub, switch, value):
    offer(hub, LARGE)
    kill_at_40_percent(hub)
    setattr(hub, switch, value)
    assert contents(pull()) == hub.files


def test_a_large_file_is_checked_too(hub):
    offer(hub, LARGE)
    hub.corrupts = True
    assert "does not match its checksum" in error_message("pull", MODEL)
    assert not list(hub.blob.parent.glob(hub.blob.name + "*"))


def test_a_range_that_is_refused_stops_the_others(hub):
    offer(hub, LARGE)
    hub.failures = [(".safetensors", 429, {"Retry-After": 3000}), (".safetensors", 403, {})]
    assert "status 403" in error_message("pull", MODEL, timeout=60)
    assert contents(pull()) == hub.files


@pytest.mark.parametrize(
    ("failure", "pause"),
    [
        (("/main", None, {}), 1),
        ((".safetensors", 503, {}), 1),
        (("config.json", 408, {}), 1),
        (("/main", 429, {"Retry-After": 1, "RateLimit": '"api";r=7;t=900'}), 2),
        ((".safetensors", 429, {"RateLimit": '"resolvers"; r=0; t=1'}), 2),
    ],
)
def test_a_passing_failure_is_retried_after_a_pause(hub, failure, pause):
    hub.failures = [failure]
    start = time.monotonic()
    result = run_lockstep("pull", MODEL)
    assert f"trying again in {pause} s" in result.stderr and time.monotonic() - start >= pause
    assert contents(Path(result.stdout.strip())) == FOLDER


def test_a_refused_connection_is_retried_with_growing_pauses(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
    with subprocess.Popen([PROGRAM, "pull", MODEL], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert all(f"again in {pause} s".encode() in process.stderr.readline() for pause in (1, 2))
        with MockHub(FOLDER, port):
            assert process.wait() == 0


def test_retries_end(hub):
    hub.failures = [("/main", 500, {"Retry-After": 0, "X-Error-Message": "Busy"})] * 7
    assert error_message("pull", MODEL).endswith("answered with status 500: Busy")
    assert len(hub.requests) == 6
    hub.failures = [("/main", 429, {"Retry-After": 86400})]
    assert "asks for a pause of 24 h" in error_message("pull", MODEL)


def test_an_expired_token_is_explained_in_the_hubs_words(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    for path in ("/main", ".safetensors"):
        hub.failures = [(path, 401, {"X-Error-Message": 'User Access Token "ci" is expired'})]
        message = error_message("pull", MODEL)
        assert 'User Access Token "ci" is expired' in message and "not found" not in message


def test_locks_are_open_to_the_group_whatever_the_umask(hub):
    run_lockstep("pull", MODEL, umask=0o077)
    assert [oct(os.stat(lock).st_mode & 0o777) for lock in hub.cache.rglob("*.lock")] == ["0o664"] * len(FOLDER)


def test_wrong_names_are_explained(hub):
    assert "owner/other was not found" in error_message("pull", "hf:owner/other")
    assert "has no revision 'v2'" in error_message("pull", f"{MODEL}@v2")
    assert "holds no GGUF files" in error_message("pull", f"{MODEL}:Q8_0")
    for malformed in ["hf:model", "hf:../model", "hf:a/b/c", "hf:a/b@../../c", "hf:a/b?c"]:
        assert "is not of the form" in error_message("pull", malformed, exit_code=2)


def test_pull_updates_and_a_commit_can_be_pinned(hub, monkeypatch):
    first, first_commit = pull(), hub.commit
    hub.files["config.json"] += b" "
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
    hub.files["README.md"] = b"We do not fetch this."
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
    del hub.files["model.safetensors"]
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "../escaped.safetensors"}}'
    assert "has no file ../escaped.safetensors" in error_message("pull", MODEL)
    hub.edit_entry = lambda entry: entry | {"oid": "../" + "a" * 37}
    assert "no valid checksum" in error_message("pull", MODEL)


def test_a_model_too_large_for_the_disk_is_refused_before_it_is_fetched(hub):
    hub.edit_entry = lambda entry: entry | {"size": 1 << 60} if "lfs" in entry else entry
    assert "needs 1.00 EiB" in error_message("pull", MODEL)
    assert ranges(hub) == []


def test_the_real_models_tests_skip_for_a_missing_network_but_not_for_a_refusal(hub):
    assert why_the_hub_is_out_of_reach() is None and len(hub.requests) == 1
    hub.failures = [("/", None, {})]
    assert "closed connection" in why_the_hub_is_out_of_reach()


def test_libcurl_is_not_loaded_at_start():
    assert "libcurl" not in subprocess.check_output(["ldd", PROGRAM], text=True)
