"""The promise, over HTTP, on a tiny hybrid on the CPU and on the first layers of a real one on the GPU."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from conftest import ROOT

from .harness import CHAT, COMPLETIONS, first_events, http_request, question

PROMPT = random.Random(0).choices(range(256), k=150) * 2


def request(prompt=PROMPT, **fields):
    settings = {"max_tokens": 256, "temperature": 0, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}
    return {"prompt": prompt, **settings, **fields}


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def start_tiny(start_tiny, start_lockstep, device):
    if "cpu" in device:
        return start_tiny
    # A GPU would finish a tiny model's replies before they could overlap.
    twin = [ROOT / "bench" / "configs" / "Qwen3.5-9B.json", "--format", "nvfp4", "--layers", 12, "--context", 4096]
    return lambda *flags: start_lockstep(*twin, "--memory-limit", "16GB", "--host-cache", 0, *flags, device="cuda")


@pytest.fixture(scope="module")
def tiny(start_tiny):
    with start_tiny("--max-sequences", 256) as running:
        yield running


@pytest.fixture(scope="module")
def alone(start_tiny):
    with start_tiny("--speculation", "off", "--no-prefix-cache") as server:
        choices = server.ask(COMPLETIONS, request())["choices"]
        control = server.ask(COMPLETIONS, request([PROMPT[0] ^ 1, *PROMPT[1:]]))["choices"]
    assert choices[0]["logprobs"]["token_logprobs"] != control[0]["logprobs"]["token_logprobs"]
    return choices


def test_among_others_that_arrive_at_different_times(tiny, alone):
    def ask(index):
        time.sleep(index * 0.002)
        body = request(cache_salt="crowd") if index == 8 else request([index] * (1 + 13 * index), max_tokens=20 * index)
        return tiny.ask(COMPLETIONS, body)

    before = tiny.metrics()
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24)))[8]["choices"] == alone
    tokens, steps = (tiny.metrics()[name] - before[name] for name in ("generated_tokens_total", "steps_total"))
    assert tokens > 4 * steps


def test_cold_cached_and_half_cached(tiny, alone):
    cold, warm = (tiny.ask(COMPLETIONS, request(cache_salt="whole")) for _ in range(2))
    tiny.ask(COMPLETIONS, request(PROMPT[:150], max_tokens=1, cache_salt="half"))
    half = tiny.ask(COMPLETIONS, request(cache_salt="half"))
    assert cached_tokens(cold) == 0 < cached_tokens(half) <= 150 < cached_tokens(warm)
    assert cold["choices"] == warm["choices"] == half["choices"] == alone


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_at_every_draft_length(start_tiny, alone, length):
    with start_tiny("--draft-length", length) as server:
        assert server.ask(COMPLETIONS, request())["choices"] == alone
        assert server.metrics()["draft_tokens_total"] > 0


def test_a_schema_gives_the_same_bits_under_speculation(start_tiny):
    items = {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 12, "maxItems": 12}
    schema = {"type": "json_schema", "json_schema": {"schema": items}}
    body = {**question(CHAT), "response_format": schema, "logprobs": True, "seed": 1, "max_tokens": 400}
    with start_tiny("--speculation", "off") as plain, start_tiny("--speculation", "ngram", "--draft-length", 3) as fast:
        [choice] = plain.ask(CHAT, body)["choices"]
        assert choice["finish_reason"] == "stop"
        assert fast.ask(CHAT, body)["choices"] == [choice]
        assert fast.metrics()["accepted_draft_tokens_total"] > 0


def test_scoring_the_sampled_ids_gives_their_logprobs_back(tiny):
    body = {**question(CHAT), "max_tokens": 100, "seed": 7, "logprobs": True, "return_token_ids": True}
    answer = tiny.ask(CHAT, {**body, "ignore_eos": True})
    [choice] = answer["choices"]
    ids, logprobs = choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert len(ids) == len(logprobs) == 100
    assert tiny.ask("/tokenize", {"prompt": choice["message"]["content"]})["tokens"] != ids
    scored = tiny.ask(COMPLETIONS, {"prompt": answer["prompt_token_ids"] + ids, "echo": True, "logprobs": 1})
    assert scored["choices"][0]["logprobs"]["token_logprobs"][len(answer["prompt_token_ids"]) :][:100] == logprobs


def test_256_streams_are_held_at_once(tiny):
    def ids(chunks):
        return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

    def body(index, tokens):
        return request([index], max_tokens=tokens, temperature=1, seed=index, stream=True)

    with ExitStack() as stack:
        held = [stack.enter_context(tiny.connect(http_request(COMPLETIONS, body(i, 4000)))) for i in range(256)]
        tiny.wait_for(running_sequences=256)
        starts = [first_events(connection, 8) for connection in held]
        assert tiny.metrics()["running_sequences"] == 256
    tiny.wait_until_idle()
    for index, start in enumerate(starts):
        assert ids(start) == ids(tiny.ask(COMPLETIONS, body(index, len(ids(start)))))
