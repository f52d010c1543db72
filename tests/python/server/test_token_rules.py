"""min_tokens, allowed_token_ids and bad_words, and the rest of /inference/v1/generate, on a scripted model."""

import pytest

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, question
from .replies import reply_to

GENERATE = "/inference/v1/generate"


def complete(server, script, **body):
    usual = {"max_tokens": 12, "temperature": 0, "return_token_ids": True}
    return server.say(COMPLETIONS, script, **{**usual, **body})["choices"][0]


def generate(server, script, body=None, **params):
    params = {"seed": server.script(script), **params}
    return server.ask(GENERATE, {"token_ids": [1, 2], "sampling_params": params, **(body or {})})


def ids(server, text):
    return server.tokenizer.encode(text).ids


@pytest.mark.parametrize("name", ["min_tokens", "min_new_tokens"])
def test_the_end_of_turn_is_banned_for_just_min_tokens(server, name):
    assert len(complete(server, "ab")["token_ids"]) == len(complete(server, "ab", **{name: 2})["token_ids"]) == 3
    choice = complete(server, "ab", **{name: 7})
    assert (choice["token_ids"][:2], len(choice["token_ids"]), choice["finish_reason"]) == (
        ids(server, "ab"),
        8,
        "stop",
    )


def test_stop_strings_wait_for_min_tokens(server):
    texts = [complete(server, "a--b--c", stop="--", min_tokens=least)["text"] for least in (2, 3, 5, 6)]
    assert texts == ["a", "a--b", "a--b", "a--b--c"]


def test_a_complete_constraint_ends_a_reply_before_min_tokens(server):
    choice = complete(server, "no", structured_outputs={"choice": ["no"]}, min_tokens=9)
    assert (choice["text"], choice["finish_reason"]) == ("no", "stop")


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_only_allowed_tokens_are_drawn(server, path):
    reply = reply_to(server, path, "axbxc", allowed_token_ids=ids(server, "abc"), max_tokens=5, temperature=0)
    text = reply.reasoning + reply.content
    assert (text[::2], set(text), reply.ending) == ("abc", set("abc"), "length")


def test_allowed_tokens_and_a_constraint_both_hold(server):
    rules = {"structured_outputs": {"regex": "[a-c]{8}"}, "allowed_token_ids": ids(server, "bcd<|im_end|>")}
    text = complete(server, "adadadad", **rules)["text"]
    assert (len(text), set(text) - set("bc")) == (8, set())
    body = {**question(COMPLETIONS), **rules, "allowed_token_ids": ids(server, "d")}
    assert "no token of allowed_token_ids" in server.post(COMPLETIONS, body).error(400)["message"]


def test_bad_words_are_never_completed_within_the_reply(server):
    text = complete(server, "a cat, x cab", bad_words=[" cat", "x"], logit_bias={ids(server, "x")[0]: 1000})["text"]
    assert (text[:4], text[-3:], "cat" in text, "x" in text) == ("a ca", "cab", False, False)
    assert complete(server, "t", prompt="ca", bad_words=["cat"])["text"] == "t"


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"min_tokens": -1}, "min_tokens"),
        ({"allowed_token_ids": [99999]}, "allowed_token_ids must hold token ids"),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "min_tokens cannot be met"),
        ({"allowed_token_ids": [ord("a") - ord("!")], "bad_words": ["a"]}, "only tokens that bad_words bans"),
        ({"bad_words": [""]}, "from 1 to 256 bytes"),
        ({"bad_words": [1]}, "list of strings"),
        ({"bad_words": ["a"] * 1025}, "over 1024 words"),
        ({"logprobs": 129}, "logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs cannot be streamed"),
        ({"prompt_logprobs": 128, "prompt": "x" * 9000, "n": 4}, "too long to echo"),
    ],
)
def test_a_bad_rule_is_refused_by_name(server, extras, message):
    assert message in server.post(COMPLETIONS, {**question(COMPLETIONS), **extras}).error(400)["message"]


def test_the_token_route_has_no_limit_of_16_and_says_why_a_reply_stopped(server):
    answer = generate(server, "x" * 30, {"request_id": "mine", "features": None, "return_token_ids": True}, n=2)
    assert (answer["request_id"], answer["output_mode"], answer["prompt_token_ids"]) == ("mine", "tokens", [1, 2])
    for choice in answer["choices"]:
        assert choice["token_ids"] == ids(server, "x" * 30 + "<|im_end|>")
        assert (choice["finish_reason"], choice["stop_reason"], choice["logprobs"]) == ("stop", None, None)
    comma = ids(server, ",")
    assert generate(server, "a,b", stop_token_ids=comma)["choices"][0]["stop_reason"] == comma[0]
    choice = generate(server, "a,b", {"output_mode": "text"}, stop=[","], logprobs=0)["choices"][0]
    assert (choice["text"], choice["stop_reason"], choice["token_ids"]) == ("a", ",", ids(server, "a,"))
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["a", ","]


@pytest.mark.parametrize(
    ("extras", "named"),
    [
        ({"token_ids": None}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids"),
        ({"sampling_params": None}, "sampling_params"),
        ({"sampling_params": {"mirostat": 1}}, "sampling_params.mirostat"),
        ({"sampling_params": {"logprobs": 129}}, "sampling_params.logprobs"),
        ({"temperature": 0}, "temperature"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"output_mode": "derender"}, "output_mode"),
    ],
)
def test_the_token_route_refuses_what_it_cannot_do(server, extras, named):
    body = {"token_ids": [1], "sampling_params": {}, **extras}
    assert server.post(GENERATE, body).error(400)["message"].startswith(named + " ")
