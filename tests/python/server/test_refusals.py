"""Requests that cannot be served, and the stated limits."""

import json
import socket
import time

import pytest

from .harness import (
    CHAT,
    COMPLETIONS,
    FAULT,
    MESSAGES,
    PAUSE,
    RESPONSES,
    Response,
    http_request,
    question,
    user,
    wait_until,
)
from .replies import ROUTES, length_limit, read_reply


@pytest.fixture(scope="module")
def small(start_scripted):
    with start_scripted(context=8192) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_long_prompt_is_refused_in_words_that_clients_know(small, path, stream):
    body = {**question(path, "x" * 9000), "stream": stream}
    error = small.post(path, body).error(400)
    count = 9000 if path == COMPLETIONS else small.ask("/tokenize", question(CHAT, "x" * 9000))["count"]
    assert error["type"] == "invalid_request_error"
    if path == MESSAGES:
        assert error["message"] == f"prompt is too long: {count} tokens > 8192 maximum"
    else:
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 8192 tokens" in error["message"]
        assert f"{count} tokens" in error["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_max_tokens_beyond_the_context_is_served_until_it_is_full(small, path):
    answer = small.say(path, "y" * 3000, **{**question(path, "x" * 6000), **length_limit(path, 32_000)})
    assert read_reply(path, answer).ending == "length"
    assert answer["usage"].get("total_tokens", 8192) == 8192


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": "hi"}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [user([{"type": "image_url"}])]}, "text only"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"n": 0}, "n must"),
        (CHAT, {"max_tokens": -5}, "max_tokens"),
        (CHAT, {"top_logprobs": 129}, "top_logprobs"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"stop": ["x"] * 65}, "the limit is 64"),
        (CHAT, {"min_tokens": 5, "max_tokens": 4}, "min_tokens must be between 0 and 4"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema is required"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {"type": "nonsense"}}}, "schema"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {"title": "x" * 300_000}}}, "262144"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 99999]}, "item 1"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt is empty"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"prompt": "x" * 9000, "n": 128, "echo": True, "logprobs": 20}, "too long to echo"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "send the whole input"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "not stored"),
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "messages[0].content[0].type"),
        (MESSAGES, {"thinking": {"type": "deep"}}, "thinking.type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, path, fields, named):
    response = server.post(path, {**question(path), **fields, "stream": True})
    assert named in response.error(400)["message"]
    assert response.json().get("type") == ("error" if path == MESSAGES else None)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "request body"),
        (b'{"prompt": ', "request body"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "request body"),
        (b'{"x":' + b"[" * 100_000, "128"),
    ],
    ids=["empty", "cut", "array", "binary", "deep"],
)
def test_a_body_that_is_no_json_object(server, body, named):
    assert named in server.post(COMPLETIONS, body).error(400)["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saves_it(server, encoding):
    text = json.dumps({"prompt": "é"}, ensure_ascii=False, indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    assert server.post("/tokenize", text.encode(encoding)).json() == server.ask("/tokenize", {"prompt": "é"})


def test_half_a_surrogate_pair_is_read_as_a_replacement_character(server):
    # JavaScript clients send these when they shorten a tool's output in the middle of an emoji.
    tokens = server.ask("/tokenize", {"prompt": "a\ud83e \udd8a\\ud83e🦊"})["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens})["prompt"] == "a\ufffd \ufffd\\ud83e🦊"


def test_unknown_fields_nulls_and_neutral_values_are_accepted(server):
    extras = {"model": "any", "user": "u", "verbosity": "low", "made_up": {"a": 1}, "min_tokens": 0, "typical_p": 1}
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "n", "logprobs", "response_format", "stream_options"])
    assert read_reply(CHAT, server.say(CHAT, "</think>Hi", **extras, **nulls, max_tokens=100.0)).content == "Hi"


def test_an_unstreamed_reply_may_not_hold_logprobs_without_end(server):
    body = {"prompt": "a", "max_tokens": 2000, "n": 128, "ignore_eos": True, "logprobs": 20}
    assert "more than 4194304" in server.post(COMPLETIONS, body).error(400)["message"]
    server.wait_until_idle()


def test_wrong_routes_and_methods(server):
    assert "must end in /v1" in server.post("/chat/completions", {}).error(404)["message"]
    assert server.post("/v1/messages/batches", {}).json()["type"] == "error"
    response = server.get(CHAT)
    assert (response.status, response.headers["Allow"]) == (405, "POST")


def test_a_template_that_runs_too_long_is_stopped(start_scripted, tmp_path):
    template = tmp_path / "slow.jinja"
    loops = "{% for a in range(spin | default(1)) %}" * 3 + "{% endfor %}" * 3
    template.write_text(loops + "{{ messages[0].content }}")
    with start_scripted(template=template) as server:
        error = server.post(CHAT, {**question(CHAT), "chat_template_kwargs": {"spin": 10_000}}).error(400)
        assert "template" in error["message"]
        assert server.prompt(CHAT) == "Hello"


@pytest.mark.parametrize("path", ROUTES)
def test_a_failed_step_is_an_error_in_the_stream_and_the_server_goes_on(server, path):
    assert "device failed" in server.post(path, question(path, FAULT)).error(500)["message"]
    last = server.say(path, "ab" + FAULT + "cd", stream=True)[-1]
    assert "device failed" in last.get("response", last)["error"]["message"]
    assert read_reply(path, server.say(path, "fine")).ending == "stop"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 40_000, 431),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: 33554433\r\n\r\n", 413),
    ],
    ids=["binary", "length", "chunk", "header", "body"],
)
def test_broken_http_is_refused_without_waiting_for_the_rest(server, data, status):
    with server.connect(data) as connection:
        assert Response.read(connection).error(status)["message"]
        assert connection.recv(1) == b""


def test_pipelined_chunked_and_expecting_requests(server):
    chunked = b'POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n{"pro\r\n9\r\nmpt":"a"}\r\n0\r\n\r\n'
    closing = http_request("/tokenize", {"prompt": "abc"}, "Connection: close\r\n")
    with server.connect(chunked + closing) as connection:
        both = connection.makefile("rb").read()
    assert 0 < both.index(b'"count":1') < both.index(b'"count":3')
    head, body = http_request("/tokenize", {"prompt": "ab"}, "Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with server.connect(head + b"\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert Response.read(connection).json()["count"] == 2


def test_slow_and_silent_clients_are_sent_away(start_scripted):
    with start_scripted(request_ms=100, idle_ms=300) as server, server.connect() as silent:
        with server.connect(http_request(CHAT, question(CHAT))[:-3]) as slow:
            assert "100 ms" in Response.read(slow).error(408)["message"]
        assert silent.recv(1) == b""


def test_a_reply_may_take_longer_than_any_timeout(start_scripted):
    with start_scripted(request_ms=200, idle_ms=200, stall_ms=200) as server:
        assert server.say(COMPLETIONS, PAUSE * 40)["choices"][0]["text"] == PAUSE * 40


@pytest.mark.parametrize("limit", [{"stall_ms": 100}, {"unsent_bytes": 100_000}], ids=["stalled", "behind"])
def test_a_client_that_stops_reading_is_dropped(start_scripted, limit):
    body = {"prompt": "a", "max_tokens": 30_000, "n": 4, "ignore_eos": True, "logprobs": 20, "stream": True}
    with start_scripted(**limit) as server, server.connect() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sendall(http_request(COMPLETIONS, body))
        server.wait_for(**{'requests_total{route="/v1/completions",status="499"}': 1})
        server.wait_until_idle()
        assert server.metrics()["generated_tokens_total"] < 120_000


def test_connections_and_held_bodies_are_bounded(start_scripted):
    with start_scripted(connections=2) as server, server.connect(), server.connect():
        assert "2 connections" in server.get("/v1/models").error(429)["message"]
    with start_scripted(all_bodies_bytes=1500) as server:
        body = {"prompt": "x" * 1000}
        with server.connect(http_request("/tokenize", body)[:-1]) as holder:
            time.sleep(0.1)
            assert "1500 bytes" in server.post("/tokenize", body).error(429)["message"]
            holder.sendall(b"}")
            assert Response.read(holder).status == 200
        wait_until(lambda: server.post("/tokenize", body).status == 200)
