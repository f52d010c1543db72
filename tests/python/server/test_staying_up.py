"""A lost device, logits that are not numbers, floods of connections, and memory in proportion to a request."""

import json
import resource
import subprocess
from contextlib import ExitStack

import pytest

from .harness import COMPLETIONS, PAUSE, Response, http_request, parse_events, question, write_tokenizer
from .replies import ROUTES, read_reply

# The scripted model never recovers from the first, and the logits that follow the second are not numbers.
LOSS = "\x18"
NAN = "\x1a"


def slow_request(server, **fields):
    return http_request(COMPLETIONS, {**question(COMPLETIONS), "seed": server.script(PAUSE * 30_000), **fields})


def probes(server):
    return [server.get(path).status for path in ("/health", "/ready")]


@pytest.mark.parametrize("path", ROUTES)
def test_logits_that_are_not_numbers_fail_their_request(server, path):
    response = server.post(path, {**question(path), "seed": server.script("ab" + NAN + "cd")})
    assert "are not numbers" in response.error(500)["message"]
    assert probes(server) == [200, 200]


def test_a_score_that_is_not_a_number_is_an_error_that_gives_its_position(server):
    body = {"prompt": "abc" + NAN + "def", "echo": True, "logprobs": 1, "max_tokens": 0}
    assert "position 4 " in server.post(COMPLETIONS, body).error(500)["message"]


def test_a_stop_string_ends_a_reply_before_logits_that_are_not_numbers(server):
    # The prompt lets drafts carry the stop string and the error in one step.
    text = "abcdefgh" * 6 + "!" + NAN
    for stream in (False, True):
        answer = server.say(COMPLETIONS, text, prompt=text + "x", stop=["!"], stream=stream)
        assert read_reply(COMPLETIONS, answer).content == "abcdefgh" * 6


def test_a_lost_device_ends_every_request_and_fails_both_probes(start_scripted):
    with start_scripted(sequences=2) as server, ExitStack() as stack:
        stream = stack.enter_context(server.connect(slow_request(server, stream=True)))
        server.wait_for(running_sequences=1)
        assert "device failed" in server.post(COMPLETIONS, question(COMPLETIONS, LOSS)).error(500)["message"]
        assert "device failed" in parse_events(Response.read(stream).text)[-1]["error"]["message"]
        assert probes(server) == [503, 503]
        assert server.metrics()["ready"] == 0
        assert "the device is lost" in server.post(COMPLETIONS, question(COMPLETIONS)).error(503)["message"]


def test_a_server_whose_device_is_lost_exits_by_itself(start_scripted):
    with start_scripted(as_serve=True) as server, server.connect():
        server.exit_code = 1
        server.post(COMPLETIONS, {"prompt": [LOSS, *"abc"], "n": 32}).error(500)
        assert server.process.wait(60) == 1
        assert "the device is lost: the scripted device failed" in server.log().splitlines()[-1]


def test_a_batch_stops_at_a_lost_device_and_keeps_what_it_has(pytestconfig, tmp_path):
    write_tokenizer(tmp_path)
    lines = [{"prompt": LOSS if index == 20 else "a", "max_tokens": 2} for index in range(1000)]
    (tmp_path / "input.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    settings = {"template": "{{ messages[0].content }}", "sequences": 1, "batch": str(tmp_path / "input.jsonl")}
    (tmp_path / "server.json").write_text(json.dumps(settings))
    command = [pytestconfig.getoption("server_bin") / "scripted_server", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "the device is lost" in result.stderr.splitlines()[-1]
    errors = [json.loads(line)["error"] for line in (tmp_path / "output.jsonl").read_text().splitlines()]
    assert errors[:20] == [None] * 20
    assert 20 < len(errors) < 24


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 8192:
        pytest.skip("this process may not open 8,192 files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /health HTTP/1.1\r\nHo", http_request("/tokenize", {"prompt": "a"})[:-1]],
    ids=["idle", "slow-head", "slow-body"],
)
@pytest.mark.parametrize(("descriptors", "connections"), [(8192, 4096), (8192, 6000), (64, 300)])
def test_probes_answer_behind_silent_connections(start_scripted, many_descriptors, sent, descriptors, connections):
    with start_scripted() as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (descriptors, descriptors))
        with ExitStack() as stack:
            for _ in range(connections):
                stack.enter_context(server.connect(sent))
            assert probes(server) == [200, 200]


def test_probes_answer_when_replies_would_take_every_descriptor(start_scripted):
    with start_scripted(sequences=1) as server, ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        request = slow_request(server)
        for _ in range(100):
            stack.enter_context(server.connect(request))
        assert probes(server) == [200, 200]
        assert "connections are in use" in server.post(COMPLETIONS, question(COMPLETIONS)).error(429)["message"]


@pytest.mark.resources
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [f"{index:02}" * 15_000 for index in range(16)], "n": 128, "max_tokens": 1},
        {"prompt": "ab" * 19_000, "n": 128, "max_tokens": 20, "ignore_eos": True},
    ],
    ids=["waiting", "drafting"],
)
def test_the_choices_of_long_prompts_take_memory_in_proportion(start_scripted, body):
    with start_scripted(sequences=128) as server:
        before = server.memory_kib("VmHWM")
        server.ask(COMPLETIONS, body)
        assert server.memory_kib("VmHWM") - before < 64 * 1024
