"""Keys, origins, probes, metrics, logs, the queue, cancelling and draining."""

import pytest

from .harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PAUSE,
    Response,
    http_request,
    parse_events,
    question,
    wait_until,
)
from .replies import ROUTES, read_reply

ALICE = {"Authorization": "Bearer alice-key"}
BOB = {"x-api-key": "bob-key"}


def slow_request(server, path=COMPLETIONS, pauses=3000, **fields):
    return http_request(path, {**question(path), "seed": server.script(PAUSE * pauses), **fields})


@pytest.fixture(scope="module")
def keyed(start_scripted):
    with start_scripted(keys="# team\nalice-key\n\nbob-key\ncarol-key 2  # a trial\n") as running:
        yield running


@pytest.mark.parametrize("key", [None, "", "alice", "alice-keyalice-key", "ALICE-KEY"])
def test_a_wrong_key_is_refused_everywhere_but_on_probes_and_the_page(keyed, key):
    headers = {} if key is None else {"Authorization": f"Bearer {key}", "x-api-key": key}
    assert keyed.post(CHAT, question(CHAT), headers).error(401)["code"] == "invalid_api_key"
    assert keyed.post(MESSAGES, question(MESSAGES), headers).error(401)["type"] == "authentication_error"
    assert [keyed.get(path, headers).status for path in ("/v1/models", "/metrics")] == [401, 401]
    assert [keyed.get(path, headers).status for path in ("/health", "/ready", "/")] == [200, 200, 200]


def test_each_key_has_its_own_cache(keyed):
    def cached(headers, **fields):
        answer = keyed.ask(COMPLETIONS, {"prompt": "secret " * 100, "max_tokens": 1, **fields}, headers)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(ALICE), cached(BOB, cache_salt="0:"), cached(BOB)] == [0, 0, 0]
    assert cached(ALICE) > 600


def test_a_rate_limit_counts_per_key(keyed):
    body = {"prompt": "a", "max_tokens": 1}
    *served, refused = (keyed.post(COMPLETIONS, body, {"x-api-key": "carol-key"}) for _ in range(3))
    assert [response.status for response in served] == [200, 200]
    assert refused.error(429)["code"] == "rate_limit_exceeded"
    assert 20 <= int(refused.headers["Retry-After"]) <= 30
    assert keyed.post(COMPLETIONS, body, BOB).status == 200


def test_other_web_origins_are_refused(server):
    def status(origin, host):
        response = server.post("/tokenize", {"prompt": "a"}, {"Origin": origin, "Host": host})
        assert "Access-Control-Allow-Origin" not in response.headers
        return response.status

    assert status("http://localhost:8000", "localhost:8000") == 200
    assert status("https://site.example", "localhost:8000") == 403
    assert status("http://localhost:3000", "localhost:8000") == 403
    assert status("null", "localhost:8000") == 403
    assert status("http://rebound.example:8000", "rebound.example:8000") == 403


@pytest.mark.parametrize(
    "host", ["rebound.example", "localhost.example:8000", "127.0.0.1.example", "example:localhost"]
)
def test_without_keys_a_foreign_host_is_refused_on_every_route(server, host):
    for path in ("/", "/health", "/metrics", "/v1/models", "/tokenizer_info"):
        assert "--allow-host" in server.get(path, {"Host": host}).error(403)["message"]
    server.post("/tokenize", {"prompt": "a"}, {"Host": host}).error(403)
    server.request("OPTIONS", CHAT, None, {"Host": host}).error(403)


def test_local_hosts_are_served_and_so_is_any_host_with_a_key(server, keyed):
    for host in (
        "LOCALHOST",
        "localhost.:80",
        "a.localhost:1",
        "10.0.0.7:80",
        "[::1]",
        "[::1]:80",
        "host.docker.internal",
    ):
        assert server.get("/v1/models", {"Host": host}).status == 200, host
    with server.connect(b"GET /ready HTTP/1.0\r\n\r\n") as health_check:
        assert Response.read(health_check).status == 200
    assert keyed.get("/v1/models", {"Host": "llm.example", **BOB}).status == 200


def test_a_listed_origin_may_call(start_scripted):
    with start_scripted(origins=["https://App.example/"], keys="alice-key") as server:
        origin = {"Origin": "https://app.example"}
        preflight = server.request("OPTIONS", CHAT, None, {**origin, "Access-Control-Request-Headers": "authorization"})
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
        stream = server.post(COMPLETIONS, {"prompt": "a", "stream": True}, {**origin, **ALICE})
        assert stream.headers["Access-Control-Allow-Origin"] == "https://app.example"
        assert server.get("/v1/models", {"Origin": "https://other.example", **ALICE}).status == 403


def test_the_probes_of_clients(server):
    assert [server.request("HEAD", path).status for path in ("/", "/api/hello")] == [200, 200]
    [model] = server.get("/v1/models?limit=1000").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("scripted", 40_000)
    assert server.get("/v1/models/any/name").json() == model


def test_request_ids_reach_the_log_and_prompts_do_not(server):
    body = {**question(CHAT, "private question"), "seed": server.script("private answer")}
    assert server.post(CHAT, body, {"x-request-id": "mine-1"}).headers["x-request-id"] == "mine-1"
    replaced = server.post(CHAT, body, {"x-request-id": "two words"}).headers["x-request-id"]
    server.post(CHAT, {"messages": [{"role": "private role"}]}).error(400)
    server.get("/private").error(404)
    assert f"mine-1 {CHAT} 200" in server.log()
    assert replaced.startswith("req_")
    assert replaced in server.log()
    assert "private" not in server.log()


def test_metrics_count_what_happened(start_scripted):
    with start_scripted() as server:
        for _ in range(2):
            server.say(COMPLETIONS, "abcdefgh" * 10 + PAUSE * 5, prompt="abcdefgh" * 30)
        server.post(COMPLETIONS, {}).error(400)
        metrics = server.metrics()
    assert metrics[f'requests_total{{route="{COMPLETIONS}",status="200"}}'] == 2
    assert metrics[f'requests_total{{route="{COMPLETIONS}",status="400"}}'] == 1
    assert (metrics["prompt_tokens_total"], metrics["generated_tokens_total"]) == (480, 172)
    assert 0 < metrics["cached_prompt_tokens_total"] < 240
    assert 0 < metrics["accepted_draft_tokens_total"] <= metrics["draft_tokens_total"]
    assert metrics["time_to_first_token_seconds_count"] == 2
    assert metrics['time_per_token_seconds_bucket{le="+Inf"}'] == metrics["time_per_token_seconds_count"] == 170
    assert metrics["request_duration_seconds_sum"] > 0.1


def test_a_full_queue_says_when_to_retry(start_scripted):
    with start_scripted(sequences=1, queue=1) as server:
        with server.connect(slow_request(server)), server.connect(slow_request(server)):
            server.wait_for(running_sequences=1, waiting_requests=1)
            for path in ROUTES:
                response = server.post(path, {**question(path), "stream": True})
                assert (response.error(429)["type"], response.headers["Retry-After"]) == ("rate_limit_error", "1")
        server.wait_until_idle()
        assert len(server.ask(COMPLETIONS, {"prompt": list("abcdefgh")})["choices"]) == 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_client_that_leaves_stops_its_work_and_disturbs_nobody(server, phase, stream):
    bystander = {"prompt": "calm", "seed": 3, "max_tokens": 30, "ignore_eos": True, "logprobs": 1}
    alone = server.ask(COMPLETIONS, bystander)["choices"]
    # Sixty steps of 50 ms read this prompt.
    prompt = f"{stream}" + (PAUSE * 5 + "x" * 507) * 60 if phase == "prefill" else "short"
    with server.connect(slow_request(server, prompt=prompt, stream=stream)) as leaver:
        server.wait_for(running_sequences=1)
        with server.connect(http_request(COMPLETIONS, bystander)) as other:
            server.wait_for(running_sequences=2)
            leaver.close()
            assert Response.read(other).json()["choices"] == alone
    before = server.metrics()["steps_total"]
    server.wait_until_idle()
    assert server.metrics()["steps_total"] - before <= 2


def test_requests_wait_while_the_model_loads(start_scripted):
    with start_scripted(load_on_input=True) as server, server.connect(slow_request(server, pauses=1)) as early:
        assert (server.get("/health").status, server.get("/ready").status) == (200, 503)
        with server.connect(http_request("/tokenize", {"prompt": "left early"})):
            server.wait_for(connections=3)
        server.wait_for(connections=2)
        server.nudge()
        assert Response.read(early).status == 200
        server.wait_for(**{'requests_total{route="/tokenize",status="499"}': 1})
        assert server.get("/ready").status == 200


def test_draining_finishes_old_requests_and_refuses_new_ones(start_scripted):
    with start_scripted() as server, server.connect(slow_request(server, pauses=50, stream=True)) as old:
        server.wait_for(running_sequences=1)
        server.nudge()
        wait_until(lambda: server.get("/ready").status == 503)
        assert server.get("/health").status == 200
        assert server.post(MESSAGES, question(MESSAGES)).error(503)["type"] == "overloaded_error"
        assert read_reply(COMPLETIONS, parse_events(Response.read(old).text)).content == PAUSE * 50


def test_stopping_ends_streams_with_an_error(start_scripted):
    with start_scripted() as server, server.connect(slow_request(server, stream=True)) as stream:
        server.wait_for(running_sequences=1)
        server.ask_to_stop()
        assert "shutting down" in parse_events(Response.read(stream).text)[-1]["error"]["message"]
