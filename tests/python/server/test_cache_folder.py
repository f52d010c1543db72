"""Prefixes that outlive the server. Whatever happens to the folder, the logprobs are those of a cold start."""

import random
import resource
import signal
import stat
import subprocess
import tarfile
import threading
from contextlib import suppress

import pytest
from conftest import PROGRAM, ROOT, TINY_MODELS, error_message

from .harness import COMPLETIONS, wait_until

HYBRID, DENSE, WINDOWED = (TINY_MODELS / name for name in ("qwen3.5-trained", "qwen3", "gemma4-moe"))
SIZES = ["--context", 1024, "--max-sequences", 4, "--host-cache", 0]


def ids(count, seed=0):
    return random.Random(seed).choices(range(5, 200), k=count)


def complete(server, prompt, headers=None, **fields):
    """The tokens that were cached, and the reply."""
    body = {"prompt": prompt, "max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    answer = server.ask(COMPLETIONS, {**body, **fields}, headers)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]


def entries(folder):
    return sorted(folder.glob("lockstep-prefixes/*"))


@pytest.fixture
def serve(start_lockstep, tmp_path):
    def start(model, *flags, device="cpu"):
        return start_lockstep(model, *SIZES, "--cache-folder", tmp_path, *flags, device=device)

    return start


@pytest.fixture(scope="module")
def cold(start_lockstep):
    def reply(model, prompt, device="cpu", **fields):
        with start_lockstep(model, *SIZES, "--no-prefix-cache", device=device) as server:
            return complete(server, prompt, **fields)[1]

    return reply


@pytest.mark.parametrize("model", [HYBRID, DENSE, WINDOWED, TINY_MODELS / "glm5"], ids=lambda model: model.name)
def test_the_next_turn_after_a_restart_is_cached_and_has_the_same_bits(serve, cold, tmp_path, model, device):
    device = device[1]
    with serve(model, device=device) as server:
        _, choices = complete(server, ids(700))
    turns = [ids(700) + choices[0]["token_ids"] + ids(30, 1), ids(696) + ids(40, 2)]
    for prompt, least in zip(turns, (705, 640), strict=True):
        with serve(model, device=device) as server:
            cached, choices = complete(server, prompt, n=2)
            assert least <= cached == server.metrics()["disk_cache_tokens_total"]
        assert choices == cold(model, prompt, device, n=2)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in entries(tmp_path)}
    assert (modes, stat.S_IMODE(entries(tmp_path)[0].parent.stat().st_mode)) == ({0o600}, 0o700)


def test_entries_belong_to_one_key_salt_and_fingerprint(serve):
    alice, bob = ({"x-api-key": key} for key in ("alice", "bob"))
    with serve(DENSE, "--api-key", "alice", "--api-key", "bob") as server:
        complete(server, ids(400), alice)
    with serve(DENSE, "--api-key", "bob", "--api-key", "alice") as server:
        asked = [(bob, {}), (alice, {"cache_salt": "other"}), (alice, {})]
        assert [complete(server, ids(400), key, **fields)[0] for key, fields in asked] == [0, 0, 384]
    with serve(DENSE, "--api-key", "alice", "--kv-cache", 8) as server:
        assert complete(server, ids(400), alice)[0] == 0


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip_a_bit,
    "cut": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "gone": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("model", [HYBRID, DENSE], ids=lambda model: model.name)
def test_a_damaged_entry_is_computed_again(serve, cold, tmp_path, model):
    expected = cold(model, ids(600))
    with serve(model) as server:
        complete(server, ids(600))
    for name, damage in DAMAGE.items():
        # The first pages have the highest ranks.
        pages = sorted(
            (path for path in entries(tmp_path) if "-" not in path.name), key=lambda p: -p.stat().st_mtime_ns
        )
        with serve(model) as server:
            damage(pages[5], pages[6])
            assert complete(server, ids(600)) == (320 if model == DENSE else 0, expected), name
    with serve(model) as server:
        cached, choices = complete(server, ids(600))
        assert cached >= 576 and choices == expected


def test_a_kill_during_writing_loses_only_time(serve, cold, tmp_path):
    prompts = [ids(900, seed) for seed in range(12)]
    body = {"prompt": prompts, "max_tokens": 1}

    def flood(server):
        with suppress(OSError):
            server.post(COMPLETIONS, body)

    for written in (3, 40, 80):
        with serve(HYBRID) as server:
            threading.Thread(target=flood, args=(server,)).start()
            wait_until(lambda count=written: len(entries(tmp_path)) >= count, pause=0)
            server.kill()
    (tmp_path / "lockstep-prefixes" / "partial").write_bytes(b"LSPC")
    with serve(HYBRID) as server:
        assert not (tmp_path / "lockstep-prefixes" / "partial").exists()
        assert complete(server, prompts)[1] == cold(HYBRID, prompts)
        assert server.metrics()["disk_cache_tokens_total"] > 0 and "dropping" not in server.log()


def test_a_disk_that_takes_nothing_fails_no_request(tmp_path):
    def allow_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = [PROGRAM, "run", DENSE, "--device", "cpu", "--ids", ",".join(map(str, ids(400))), "-n", "2"]
    command += ["--cache-folder", tmp_path]
    result = subprocess.run(command, capture_output=True, preexec_fn=allow_small_files, check=True)
    assert result.stderr.count(b"will not be kept on disk") == 1 and entries(tmp_path) == []


def test_the_limit_keeps_the_starts_of_recent_prompts(serve, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with serve(DENSE) as server:
        complete(server, ids(330, 1))
    page = max(-(-path.stat().st_size // 4096) * 4096 for path in entries(tmp_path))
    limit = ["--cache-folder-limit", 8 * page]
    with serve(DENSE, *limit) as server:
        complete(server, ids(900, 2))
    assert len(entries(tmp_path)) == 8 and (tmp_path / "notes.txt").exists()
    with serve(DENSE, *limit) as server:
        assert complete(server, ids(900, 2))[0] == 8 * 64
    with serve(DENSE, "--cache-folder-limit", 5 * page) as server:
        assert complete(server, ids(900, 2))[0] == 5 * 64


def test_a_folder_that_cannot_serve_is_refused(serve, tmp_path):
    run = ["run", DENSE, "--ids", "1,2", "-n", 1, "--cache-folder"]
    with serve(DENSE):
        assert "in use by another Lockstep" in error_message(*run, tmp_path)
    (tmp_path / "file").touch()
    assert "cannot make the cache folder" in error_message(*run, tmp_path / "file")
    assert "prefix cache" in error_message(*run, tmp_path, "--no-prefix-cache", exit_code=2)


def test_a_folder_of_format_1_still_serves(serve, cold, tmp_path):
    """Other logprobs mean that Cache::layout() has to change. tools/fixtures/make-cache-folder writes the sample."""
    with tarfile.open(ROOT / "tests" / "fixtures" / "cache-folder-1.tar.xz") as sample:
        (tmp_path / "lockstep-prefixes").mkdir()
        for entry in sample:
            (tmp_path / "lockstep-prefixes" / entry.name).write_bytes(sample.extractfile(entry).read())
    prompt = list(range(5, 205)) * 2
    with serve(HYBRID, "--speculation", "off") as server:
        cached, choices = complete(server, prompt)
    assert cached >= 256 and choices == cold(HYBRID, prompt)
