"""A field that OpenAI, Anthropic, vLLM, SGLang or llama.cpp define is obeyed, harmless, or refused by name."""

import re

import pytest
from anthropic.types.beta import message_create_params
from conftest import ROOT
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from .harness import CHAT, COMPLETIONS, MESSAGES, REAL_TEMPLATES, RESPONSES, question, user
from .replies import CHAT_ROUTES, ROUTES, call_and_result, history, read_reply, tool

COUNT_TOKENS = MESSAGES + "/count_tokens"
LENGTH_NAMES = ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"]

# A value that asks for the feature, and one that turns it off.
REFUSED_EVERYWHERE = {
    "adaptive_target": (0.5, -1.0),
    "compaction": ({"type": "summarize"}, None),
    "custom_logit_processor": ("x", ""),
    "ebnf": ('root ::= "a"', ""),
    "guided_json": ({}, None),
    "input_ids": ([1], []),
    "json_schema": ({}, None),
    "logprob_token_ids": ([1], []),
    "lora": ([{"id": 0, "scale": 0.5}], [{"id": 0, "scale": 0.0}]),
    "lora_path": ("adapter", None),
    "min_keep": (3, 0),
    "moderation": ({"model": "any"}, None),
    "n_indent": (4, 0),
    "n_probs": (3, 0),
    "post_sampling_probs": (True, False),
    "prompt_cache_options": ({"prewarm": True}, {"prewarm": False, "ttl": "30m"}),
    "reasoning": ({"mode": "pro"}, {"mode": "standard"}),
    "regex": ("[0-9]+", ""),
    "repetition_detection": ({"max_pattern_size": 4}, {}),
    "return_hidden_states": (True, False),
    "return_routed_experts": (True, False),
    "samplers": (["temperature", "top_k"], []),
    "session_params": ({"id": "s"}, {}),
    "stop_regex": ("a+", []),
    "structural_tag": ("{}", ""),
    "t_max_predict_ms": (100, -1),
    "thread": ({"type": "create"}, None),
    "top_n_sigma": (1.5, -1),
    "typical_p": (0.9, 1.0),
    "vllm_xargs": ({"a": 1}, {}),
    "watermark": ({"key": 1}, {"enabled": False}),
    "web_search_options": ({}, None),
}


def fields(path, **extras):
    """A request with no limit of its own on the reply's length, and no word on thinking."""
    return {**question(path), "max_tokens": None, "thinking": None, **extras}


def said(server, path, script, **extras):
    return read_reply(path, server.say(path, script, **fields(path, **extras)))


@pytest.mark.parametrize("path", ROUTES)
def test_a_feature_that_is_lacking_is_refused_unless_it_is_off(server, path):
    for name, (on, _) in REFUSED_EVERYWHERE.items():
        assert server.post(path, fields(path, **{name: on})).error(400)["message"].startswith(name)
    assert said(server, path, "Hi", **{name: off for name, (_, off) in REFUSED_EVERYWHERE.items()}).ending == "stop"


@pytest.mark.parametrize(
    ("path", "extras", "named"),
    [
        (COMPLETIONS, {"tools": [tool(CHAT, "f")]}, "tools"),
        (COMPLETIONS, {"top_logprobs": 2}, "top_logprobs"),
        (COMPLETIONS, {"thinking_token_budget": 0}, "thinking_token_budget"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"include_reasoning": False}, "include_reasoning"),
        (CHAT, {"reasoning_format": "none"}, "reasoning_format"),
        (CHAT, {"truncation": "auto"}, "truncation"),
        (CHAT, {"messages": [{**user("Hi"), "audio": {"id": "a"}}]}, "messages[0].audio"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"input": [{"type": "configuration_update", "tools": {"replace": []}}]}, "input[0].tools"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits[0].type",
        ),
        (COUNT_TOKENS, {"thread": {"type": "create"}}, "thread"),
        ("/tokenize", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"prompt": "Hi"}, "prompt"),
        ("/tokenize", {"messages": None, "prompt": "Hi", "with_pieces": True}, "with_pieces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_this_route_lacks_is_refused(server, path, extras, named):
    assert server.post(path, {**question(path), **extras}).error(400)["message"].startswith(named + " ")


@pytest.mark.parametrize(
    "params",
    [
        completion_create_params.CompletionCreateParamsBase,
        chat_create_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
        message_create_params.MessageCreateParamsBase,
    ],
    ids=ROUTES[-1:] + ROUTES[:-1],
)
def test_every_field_of_the_sdks_is_in_the_manual(params):
    """A newer SDK fails here until someone has decided what its new fields do."""
    named = set(re.findall(r"`([a-z_]+)", (ROOT / "docs/reference/api.md").read_text()))
    headers = {"betas", "user_profile_id", "workspace_id"}
    assert params.__annotations__.keys() - headers - named == set()


@pytest.mark.parametrize("path", ROUTES)
def test_the_length_limit_has_five_names(server, path):
    for name in LENGTH_NAMES:
        reply = said(server, path, "abcdef", **{name: 2})
        assert (reply.reasoning + reply.content, reply.ending) == ("ab", "length")
    assert said(server, path, "abcdef", max_tokens=2, max_new_tokens=2.0, n_predict=-1).ending == "length"
    assert said(server, path, "x" * 40, n_predict=-1).ending == "stop"


@pytest.mark.parametrize(
    "pair",
    [
        {"max_tokens": 1, "max_completion_tokens": 2},
        {"seed": 1, "sampling_seed": 2},
        {"n": 1, "n_cmpl": 2},
        {"repetition_penalty": 1.1, "repeat_penalty": 1.2},
        {"thinking_token_budget": 1, "reasoning_budget_tokens": 2},
        {"thinking": {"type": "enabled"}, "reasoning": {"enabled": False}},
        {"reasoning_effort": "low", "reasoning": {"effort": "high"}},
    ],
    ids=lambda pair: next(iter(pair)),
)
def test_two_names_of_one_setting_must_agree(server, pair):
    message = server.post(CHAT, fields(CHAT, **pair)).error(400)["message"]
    assert all(name in message for name in pair)


@pytest.mark.parametrize("path", ROUTES)
def test_seeds_and_stop_strings_under_their_other_names(server, path):
    assert server.ask(path, fields(path, max_tokens=1, sampling_seed=77))["seed"] == 77
    for name in ("stop", "stop_sequences"):
        assert said(server, path, "ab.cd", reasoning_effort="none", **{name: ["."]}).content == "ab"


def test_a_penalty_window_of_none_or_all(server):
    def text(**extras):
        return read_reply(COMPLETIONS, server.ask(COMPLETIONS, fields(COMPLETIONS, max_tokens=200, seed=1, **extras)))

    assert text() == text(repeat_last_n=64) == text(presence_penalty=2, repeat_last_n=0)
    assert text() != text(presence_penalty=2) == text(presence_penalty=2, repeat_last_n=-1)


def test_tokens_are_named_by_their_ids_on_request(server):
    asked = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    [choice] = server.say(COMPLETIONS, "9 9", prompt="12", echo=True, logprobs=2, **asked)["choices"]
    labels = [f"token_id:{token}" for token in choice["prompt_token_ids"] + choice["token_ids"]]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("129 9", labels)
    assert all(key.startswith("token_id:") for top in choice["logprobs"]["top_logprobs"][1:] for key in top)

    [choice] = server.say(CHAT, "9", top_logprobs=1, **asked)["choices"]
    first = choice["logprobs"]["content"][0]
    assert first["token"] == first["top_logprobs"][0]["token"] == f"token_id:{choice['token_ids'][0]}"
    assert first["bytes"] == [ord("9")]


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [c["usage"]["completion_tokens"] for c in server.say(CHAT, "abc", stream=True, stream_options=options)]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (1, 4)


def test_an_extra_key_keeps_caches_apart(server):
    answers = [server.say(COMPLETIONS, "", prompt="classified " * 50, extra_key=key) for key in "aba"]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for answer in answers] == [False, False, True]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_thinking_is_switched_and_limited_under_any_name(server, path):
    for off in ({"thinking": {"type": "disabled"}}, {"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}):
        assert server.prompt(path, **fields(path, **off)).endswith("</think>\n\n")
    assert server.prompt(path, thinking={"type": "enabled"}, reasoning={"enabled": True}).endswith("<think>\n")
    after_result = history(path, user("Look"), *call_and_result(path, "rain"))
    assert server.prompt(path, thinking={"type": "between_tools"}).endswith("</think>\n\n")
    assert server.prompt(path, thinking={"type": "between_tools"}, **after_result).endswith("<think>\n")
    for name in ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"):
        assert said(server, path, "abcdef", reasoning_effort="low", **{name: 3}).reasoning == "abc"
        assert said(server, path, "abcdef", reasoning_effort="low", **{name: -1}).reasoning == "abcdef"


def test_a_model_that_does_not_think_by_default_does_when_asked(start_scripted):
    with start_scripted(REAL_TEMPLATES / "Qwen3.5-2B-nothink.jinja") as server:
        assert server.prompt(CHAT).endswith("</think>\n\n")
        assert server.prompt(MESSAGES).endswith("<think>\n")


def test_a_later_message_may_change_the_effort_or_the_format(server):
    note = {"role": "system", "output_config": {"effort": "low"}}
    assert "Effort: low" in server.prompt(MESSAGES, messages=[user("Hi"), note], output_config={"effort": "max"})
    text = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "text": text}
    assert "Effort: low" in server.prompt(RESPONSES, input=[user("Hi"), update], reasoning={"effort": "max"})
    assert said(server, RESPONSES, "</think>Hi", input=[user("Hi"), update]).content.strip() == "7"


def test_what_a_tool_says_of_itself_reaches_the_model(server):
    assert "Oslo" in server.prompt(MESSAGES, tools=[{**tool(MESSAGES, "f"), "input_examples": [{"city": "Oslo"}]}])
    assert "degrees" in server.prompt(
        RESPONSES, tools=[{**tool(RESPONSES, "f"), "output_schema": {"title": "degrees"}}]
    )
    messages = [{"role": "developer", "content": "", "tools": [tool(CHAT, "f")]}, user("Hello")]
    assert server.prompt(CHAT, messages=messages) == server.prompt(CHAT, tools=[tool(CHAT, "f")])


def test_the_tokenizer_routes_obey_their_switches(server):
    text = "a<|im_end|>"
    tokens = server.ask("/tokenize", {"content": text})["tokens"]
    assert len(tokens) == 2
    assert server.ask("/tokenize", {"prompt": text, "parse_special": False})["count"] == len(text)
    assert server.ask("/detokenize", {"tokens": tokens})["prompt"] == text
    assert server.ask("/detokenize", {"tokens": tokens, "skip_special_tokens": True})["prompt"] == "a"
