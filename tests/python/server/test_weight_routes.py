"""New weights, pauses and sleep over HTTP."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import TINY_MODELS
from model_files import update_json
from trained import train

from .harness import COMPLETIONS, MESSAGES, RESPONSES, user, wait_until

CONTEXT = 1 << 17
PROMPT = list(range(5, 85))
ENDLESS = {"max_tokens": -1, "ignore_eos": True, "seed": 3}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two versions of a model whose replies can go on for minutes, and a third outside the weights folder."""
    root = tmp_path_factory.mktemp("run") / "weights"
    for step, folder in enumerate([root / "v1", root / "v2", root.with_name("weights-outside")], 1):
        update_json(train("qwen3", folder, step) / "config.json", {"max_position_embeddings": CONTEXT})
    return root


@pytest.fixture(scope="module")
def running(start_lockstep, root):
    flags = ["--context", CONTEXT, "--max-sequences", 2, "--step-rows", 16, "--queue-limit", 8]
    with start_lockstep(root / "v1", "--weights-folder", root, *flags) as server:
        yield server


@pytest.fixture
def served(running):
    running.ask("/wake_up", {})
    running.ask("/pause", {})
    update(running, "v1", "first")
    running.ask("/resume", {})
    return running


@pytest.fixture
def pool(served):
    with ThreadPoolExecutor() as threads:
        yield threads
        served.ask("/pause", {})  # so that a failed test leaves no endless reply


def update(server, folder, version=None):
    return server.ask("/update_weights", {"weight_dir": str(folder), "weight_version": version})


def scores(server, tokens):
    reply = server.ask(COMPLETIONS, {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
    return reply["system_fingerprint"], reply["choices"][0]["logprobs"]["token_logprobs"]


def let_it_write(server):
    before = server.metrics()["generated_tokens_total"]
    wait_until(lambda: server.metrics()["generated_tokens_total"] > before + 3)


def test_an_update_serves_what_a_new_server_would(served, start_lockstep, root):
    before = scores(served, PROMPT)
    answer = update(served, root / "v2", 7)
    with start_lockstep(root / "v2", "--context", 256) as fresh:
        assert scores(served, PROMPT) == scores(fresh, PROMPT) != before
        assert answer["system_fingerprint"] == fresh.get("/v1/models").json()["data"][0]["system_fingerprint"]
    assert served.get("/weight_info").json() == answer and answer["weight_version"] == "7"
    assert served.ask("/update_weight_version", {"new_version": "x"}) == answer | {"weight_version": "x"}


def test_each_span_of_a_reply_has_the_logprobs_of_the_weights_that_wrote_it(served, pool):
    reply = pool.submit(served.ask, COMPLETIONS, {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True, **ENDLESS})
    let_it_write(served)
    served.ask("/pause?mode=keep&clear_cache=false", {})
    assert served.get("/is_paused").json() == {"is_paused": True}
    update(served, "v2", "second")
    served.ask("/resume", {})
    let_it_write(served)
    served.ask("/pause", {})
    [choice] = reply.result()["choices"]
    first, second = choice["weight_versions"]
    assert choice["finish_reason"] == "abort" and reply.result()["system_fingerprint"] == second["system_fingerprint"]
    assert (first["version"], second["version"]) == ("first", "second")
    assert 0 == first["start"] < first["end"] == second["start"] < second["end"] == len(choice["token_ids"])

    served.ask("/resume", {})
    for folder, span in [("v1", first), ("v2", second)]:
        update(served, folder)
        fingerprint, scored = scores(served, PROMPT + choice["token_ids"])
        tokens = slice(span["start"], span["end"])
        assert fingerprint == span["system_fingerprint"]
        assert scored[len(PROMPT) :][tokens] == choice["logprobs"]["token_logprobs"][tokens]


def test_one_version_scores_a_whole_prompt(served, pool):
    tokens = PROMPT * 50
    before = served.metrics()["steps_total"]
    reply = pool.submit(scores, served, tokens)
    wait_until(lambda: served.metrics()["steps_total"] > before + 1)
    newer = update(served, "v2")["system_fingerprint"]
    update(served, "v2" if reply.result()[0] == newer else "v1")
    assert reply.result() == scores(served, tokens)


def test_kept_requests_queue_and_a_pause_can_wait_for_them(served, pool):
    served.ask("/pause", {"mode": "keep"})
    reply = pool.submit(served.ask, COMPLETIONS, {"prompt": PROMPT, "max_tokens": 50, "ignore_eos": True})
    served.wait_for(waiting_requests=1)
    served.ask("/pause?mode=wait", {})
    assert reply.result()["usage"]["completion_tokens"] == 50
    assert "paused" in served.post(COMPLETIONS, {"prompt": PROMPT}).error(503)["message"]
    assert served.get("/health").status == 200


def test_an_abort_ends_every_prompt_of_a_list_and_the_replies_of_every_api(served, pool):
    chat = pool.submit(served.ask, MESSAGES, {"messages": [user("Hi")], **ENDLESS})
    response = pool.submit(served.ask, RESPONSES, {"input": "Hi", **ENDLESS})
    served.wait_for(running_sequences=2)
    listed = pool.submit(served.ask, COMPLETIONS, {"prompt": [PROMPT] * 20, **ENDLESS})
    served.wait_for(waiting_requests=6)
    served.ask("/pause?mode=abort", {})
    assert [choice["finish_reason"] for choice in listed.result()["choices"]] == ["abort"] * 20
    assert chat.result()["stop_reason"] == "pause_turn"
    assert response.result()["incomplete_details"] == {"reason": "abort"}


def test_sleep_and_wake(served):
    before = scores(served, PROMPT)
    served.ask("/sleep?level=2", {})
    assert served.ask("/wake_up?tags=weights", {}) == {"status": "sleeping"}
    assert served.get("/is_sleeping").json() == {"is_sleeping": True}
    assert "asleep" in served.post(COMPLETIONS, {"prompt": PROMPT}).error(503)["message"]
    assert served.ask("/wake_up?tags=kv_cache&tags=weights", {}) == {"status": "awake"}
    assert "need an update" in served.post(COMPLETIONS, {"prompt": PROMPT}).error(503)["message"]
    update(served, "v1")
    assert scores(served, PROMPT) == before
    for path in ["/sleep?level=3", "/sleep?level=x", "/pause?mode=stop", "/pause?clear_cache=2", "/wake_up?tags=all"]:
        assert "must be" in served.post(path, None).error(400)["message"]


def test_a_server_that_stops_finishes_what_a_pause_has_kept(start_lockstep, tmp_path):
    with ThreadPoolExecutor() as threads, start_lockstep(TINY_MODELS / "qwen3", "--weights-folder", tmp_path) as server:
        server.ask("/pause?mode=keep", {})
        reply = threads.submit(server.ask, COMPLETIONS, {"prompt": PROMPT, "max_tokens": 2, "ignore_eos": True})
        server.wait_for(waiting_requests=1)
    assert reply.result()["choices"][0]["finish_reason"] == "length"


def test_nothing_outside_the_folder_is_read_and_a_refusal_changes_nothing(served, root):
    outside = root.with_name("weights-outside")

    def copy(name):
        folder = shutil.copytree(root / "v2", root / name)
        (folder / "model.safetensors").unlink()
        return folder

    def index(folder, shard):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))

    (root / "link").symlink_to(outside)
    (copy("linked-file") / "model.safetensors").symlink_to(outside / "model.safetensors")
    (copy("linked-subfolder") / "shards").symlink_to(outside)
    index(root / "linked-subfolder", "shards/model.safetensors")
    index(copy("index"), "../../weights-outside/model.safetensors")
    os.mkfifo(copy("pipe") / "model.safetensors")
    (copy("cut") / "model.safetensors").write_bytes((root / "v2/model.safetensors").read_bytes()[:-2])
    before = scores(served, PROMPT)
    for name, message in [
        *((name, "no folder") for name in [str(outside), "../weights-outside", "link", "absent", "", "v2\0"]),
        ("linked-file", "is a link"),
        ("linked-subfolder", "is a link"),
        ("index", "outside its folder"),
        ("pipe", "neither a file nor a folder"),
        ("cut", "truncated"),
    ]:
        assert message in served.post("/update_weights", {"weight_dir": name}).error(400)["message"], name
    assert "weight_dir" in served.post("/update_weights", None).error(400)["message"]
    assert "NCCL" in served.post("/update_weights", {"update_info": {}}).error(400)["message"]
    assert scores(served, PROMPT) == before

    (root / "latest").symlink_to("v2")
    assert update(served, "absent/../latest") == update(served, "v2")
