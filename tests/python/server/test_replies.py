"""Text, stop strings, schemas and logprobs, as each API words them."""

import json

import pytest

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, question
from .replies import CHAT_ROUTES, ROUTES, Reply, length_limit, read_reply, reply_to, tool, xml_call

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
FORMATS = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
QUIZ = "The Question: is easy\n</think>\n\n4\nQuestion: next"


@pytest.mark.parametrize(("path", "name"), [(CHAT, "stop"), (MESSAGES, "stop_sequences")])
def test_a_stop_string_spares_the_reasoning(templated, path, name):
    assert reply_to(templated, path, QUIZ, **{name: ["Question:"]}) == Reply("4\n", "The Question: is easy")


def test_a_stop_string_applies_to_all_of_a_completion(server):
    assert reply_to(server, COMPLETIONS, QUIZ, stop="Question:") == Reply("The ")
    assert server.say(COMPLETIONS, QUIZ, stop="Question:")["usage"]["completion_tokens"] == len("The Question:")


def test_the_start_of_a_stop_string_is_released_in_the_end(server):
    assert reply_to(server, COMPLETIONS, "a Quest", stop="Question:") == Reply("a Quest")
    assert reply_to(server, COMPLETIONS, "a Question:", stop="Question:", max_tokens=4) == Reply(
        "a Qu", ending="length"
    )


def test_anthropic_names_the_stop_sequence(server):
    message = server.say(MESSAGES, QUIZ, stop_sequences=["never", "Question:"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "Question:")


@pytest.mark.parametrize("path", ROUTES)
def test_characters_split_over_tokens_arrive_whole(server, path):
    text = 'щ🦊 "\\\u2028\x01é'
    script = text if path == COMPLETIONS else f"{text}\n</think>\n\n{text}"
    assert reply_to(server, path, script) == Reply(text, "" if path == COMPLETIONS else text)


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_reply_cut_off_in_its_reasoning_has_empty_content(server, path):
    assert reply_to(server, path, "abcdef", **length_limit(path, 3)) == Reply("", "abc", ending="length")


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_schema_applies_after_the_reasoning(templated, path):
    thought = "Free text {, no JSON."
    willing = reply_to(templated, path, thought + '\n</think>\n\n{"n": 7}', **FORMATS[path])
    assert (willing.reasoning, json.loads(willing.content)) == (thought, {"n": 7})
    unwilling = read_reply(path, templated.say(path, thought + "\n</think>\n\nSeven.", **FORMATS[path]))
    assert unwilling.reasoning == thought
    assert {key: type(value) for key, value in json.loads(unwilling.content).items()} == {"n": int}


def test_a_schema_applies_to_a_raw_completion(server):
    assert json.loads(server.say(COMPLETIONS, "Seven.", **FORMATS[CHAT])["choices"][0]["text"]).keys() == {"n"}


def test_a_schema_with_tools_allows_a_call_or_the_answer(server):
    body = {"tools": [tool(CHAT, "count")], **FORMATS[CHAT]}
    assert reply_to(server, CHAT, "Hm.\n</think>\n\n" + xml_call("count"), **body).parsed_calls() == [("count", {})]
    assert json.loads(reply_to(server, CHAT, 'Hm.\n</think>\n\n{"n": 7}', **body).content) == {"n": 7}


def test_a_thinking_budget_closes_the_reasoning(server):
    reply = reply_to(server, MESSAGES, "abcdefgh", thinking={"type": "enabled", "budget_tokens": 5})
    assert reply == Reply("gh", "abcde")


def test_usage_counts_reasoning_and_comes_in_a_last_chunk(server):
    chunks = server.say(CHAT, "abc</think>de", stream=True, stream_options={"include_usage": True})
    assert [bool(chunk["choices"]) for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "reasoning_content": "a", "content": ""}
    usage = chunks[-1]["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (7, 4)
    assert usage["total_tokens"] == usage["prompt_tokens"] + 7


@pytest.mark.parametrize("path", ROUTES)
def test_the_reported_seed_repeats_a_reply(server, path):
    body = {**question(path), **length_limit(path, 30), "ignore_eos": True}
    first, other = server.ask(path, body), server.ask(path, body)
    assert first["system_fingerprint"] == "fp_scripted"
    assert read_reply(path, first) != read_reply(path, other)
    assert read_reply(path, server.ask(path, {**body, "seed": first["seed"]})) == read_reply(path, first)


def test_choices_are_ordered_by_prompt_and_do_not_depend_on_n(server):
    def texts(prompt, n):
        choices = server.ask(COMPLETIONS, {"prompt": prompt, "n": n, "seed": 1, "ignore_eos": True})["choices"]
        assert [choice["index"] for choice in choices] == list(range(len(choices)))
        return [choice["text"] for choice in choices]

    both = texts(["a", "b"], 3)
    assert len(set(both)) == 6
    assert both[:2] == texts("a", 2)
    assert both[3:] == texts("b", 3)


def test_echo_scores_every_token_of_every_prompt(server):
    body = {"prompt": [[11, 22, 33], [11, 22, 44]], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choices = server.ask(COMPLETIONS, body)["choices"]
    assert len(choices) == 2
    for scores in (choice["logprobs"] for choice in choices):
        assert {name: len(values) for name, values in scores.items()} == dict.fromkeys(
            ["tokens", "token_logprobs", "top_logprobs", "text_offset"], 4
        )
        assert scores["token_logprobs"][0] is None
        assert scores["text_offset"] == [0, 1, 2, 3]
        assert scores["top_logprobs"][3] == {scores["tokens"][3]: scores["token_logprobs"][3]}
        assert max(scores["top_logprobs"][2].values()) > scores["token_logprobs"][2]


def test_an_end_of_text_token_has_its_logprob_too(server):
    scores = server.say(COMPLETIONS, "", prompt="ab", echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
    assert scores["tokens"] == ["a", "b", "<|im_end|>"]


def test_a_prompt_can_be_scored_without_a_reply(server):
    [choice] = server.ask(COMPLETIONS, {"prompt": "aщ!", "echo": True, "logprobs": 0, "max_tokens": 0})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("aщ!", "length")
    assert choice["logprobs"]["tokens"] == ["a", "bytes:\\xd1", "bytes:\\x89", "!"]


def test_streamed_logprobs_join_to_the_whole(server):
    body = {**question(CHAT), "seed": 5, "max_tokens": 40, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    whole = server.ask(CHAT, body)["choices"][0]["logprobs"]["content"]
    chunks = server.ask(CHAT, {**body, "stream": True})
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == whole
    assert [len(entry["top_logprobs"]) for entry in whole] == [3] * 40


def test_sampling_settings_reach_the_sampler(server):
    def ids(**settings):
        body = {"prompt": "a", "max_tokens": 200, "seed": 1, "ignore_eos": True, "return_token_ids": True, **settings}
        return server.ask(COMPLETIONS, body)["choices"][0]["token_ids"]

    greedy = ids(temperature=0)
    assert ids() != greedy
    assert ids(top_k=1) == ids(top_p=1e-6) == ids(min_p=1) == greedy
    assert ids(logit_bias={"70": 100}) == [70] * 200
    assert len(set(greedy)) < 200
    for penalty in ({"presence_penalty": 50}, {"frequency_penalty": 50}, {"repetition_penalty": 1000}):
        assert len(set(ids(temperature=0, **penalty))) == 200
    assert ids(temperature=0, stop_token_ids=[greedy[0]]) == greedy[:1]


def test_the_tokenizer_routes(server):
    text = "the fox 🦊<|im_end|>"
    tokens = server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert len(tokens) == 11
    assert server.ask("/detokenize", {"tokens": tokens}) == {"prompt": text}
    info = server.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["pad_token"]) == ("<|im_end|>", None, None)
    assert "chat_template" in info
    rendered = server.say(CHAT, "", return_token_ids=True)["prompt_token_ids"]
    assert server.ask("/tokenize", question(CHAT))["tokens"] == rendered
