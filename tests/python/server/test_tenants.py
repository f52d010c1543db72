"""No key can take the queue, the batch, the threads, the connections or the memory for bodies from another."""

from contextlib import ExitStack

import pytest

from .harness import CHAT, COMPLETIONS, PAUSE, Response, http_request, question, wait_until

KEYS = "alice\nbob\ntrial 10\n"
ALICE = {"x-api-key": "alice"}
BOB = {"x-api-key": "bob"}
SHORT = {"prompt": "a", "max_tokens": 2}


def as_alice(path, body):
    return http_request(path, body, "x-api-key: alice\r\n")


def endless(server, **fields):
    return as_alice(COMPLETIONS, {**question(COMPLETIONS), "seed": server.script(PAUSE * 30_000), **fields})


def wait_for(server, **values):
    wait_until(lambda: values.items() <= server.metrics(BOB).items())


@pytest.mark.parametrize("sequences", [1, 4])
@pytest.mark.parametrize("flood", ["prompts", "choices", "requests"])
def test_a_key_is_served_while_another_floods_the_server(start_scripted, flood, sequences):
    with start_scripted(keys=KEYS, sequences=sequences, queue=8) as server, ExitStack() as stack:
        alone = server.ask(COMPLETIONS, {**SHORT, "seed": 1}, BOB)["choices"]
        fields = {"prompts": {"prompt": ["Hello"] * 2048}, "choices": {"n": 128}, "requests": {}}[flood]
        for _ in range(30 if flood == "requests" else 1):
            stack.enter_context(server.connect(endless(server, **fields)))
        wait_for(server, running_sequences=sequences)
        for _ in range(3):
            assert server.ask(COMPLETIONS, {**SHORT, "seed": 1}, BOB)["choices"] == alone
        assert server.metrics(BOB)["generated_tokens_total"] < 30_000


def test_a_list_of_prompts_leaves_room_in_the_queue_and_is_not_refused_halfway(start_scripted):
    with start_scripted(keys=KEYS, sequences=1, queue=2) as server, ExitStack() as stack:
        slow = {"prompt": [PAUSE * 50] * 8, "max_tokens": 1, "echo": True, "logprobs": 0}
        listed = stack.enter_context(server.connect(as_alice(COMPLETIONS, slow)))
        wait_until(lambda: server.metrics(BOB)["waiting_requests"] > 0)
        others = [stack.enter_context(server.connect(as_alice(COMPLETIONS, SHORT))) for _ in range(40)]
        assert 200 in [Response.read(other).status for other in others]
        assert len(Response.read(listed).json()["choices"]) == 8


def test_a_rate_limit_counts_prompts_times_choices(start_scripted):
    with start_scripted(keys=KEYS) as server:

        def post(prompts, choices):
            return server.post(COMPLETIONS, {**SHORT, "prompt": ["a"] * prompts, "n": choices}, {"x-api-key": "trial"})

        never = post(4, 3)
        assert "12 sequences" in never.error(429)["message"]
        assert (never.headers["X-Should-Retry"], never.headers["Retry-After"]) == ("false", None)
        assert post(3, 3).status == 200
        later = post(2, 5)
        assert later.error(429)["code"] == "rate_limit_exceeded"
        assert 30 < int(later.headers["Retry-After"]) <= 54
        assert post(1, 1).status == 200


def test_slow_preparations_of_one_key_do_not_hold_up_another(start_scripted, tmp_path):
    template = tmp_path / "slow.jinja"
    template.write_text(
        "{% if messages[0].content == 'slow' %}{% for i in range(500) %}{% for j in range(1000) %}"
        "{% endfor %}{% endfor %}{% endif %}{{ messages[0].content }}"
    )
    with start_scripted(template, keys=KEYS, load_on_input=True) as server, ExitStack() as stack:
        slow = as_alice(CHAT, {**question(CHAT, "slow"), "max_tokens": 1})
        requests = [slow] * 48 + [http_request("/tokenize", {"prompt": "a"}, "x-api-key: bob\r\n")]
        connections = [stack.enter_context(server.connect(request)) for request in requests]
        wait_for(server, connections=50)
        server.nudge()
        assert {Response.read(connection).status for connection in connections} == {200}
        assert server.log().split("/tokenize")[0].count(CHAT) < 24


def test_a_key_gets_its_share_of_the_memory_for_bodies(start_scripted):
    with start_scripted(keys=KEYS, all_bodies_bytes=3000) as server:
        body = {"prompt": "x" * 1000}
        with server.connect(endless(server, prompt="x" * 2800)):
            wait_for(server, running_sequences=1)
            assert server.post("/tokenize", body, ALICE).status == 429
            assert server.post("/tokenize", body, BOB).status == 200
            assert server.post("/tokenize", {"prompt": "x" * 2000}, BOB).status == 429


@pytest.mark.parametrize("holder", ["alice", "nobody"])
def test_a_key_gets_its_share_of_the_connections(start_scripted, holder):
    with start_scripted(keys=KEYS, connections=8) as server, ExitStack() as stack:
        for _ in range(8):
            request = as_alice("/tokenize", {"prompt": "a"}) if holder == "alice" else b""
            connection = stack.enter_context(server.connect(request))
            assert not request or Response.read(connection).status == 200
        if holder == "alice":
            assert "8 connections" in server.post(COMPLETIONS, SHORT, ALICE).error(429)["message"]
        assert server.post(COMPLETIONS, SHORT, BOB).status == 200
