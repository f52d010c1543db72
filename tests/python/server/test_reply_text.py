"""What a reply's text shows of control tokens and of the stop that ended it."""

import pytest

from .harness import CHAT, COMPLETIONS
from .replies import ROUTES, read_reply, tool, xml_call

SHOW = {"skip_special_tokens": False}
INCLUDE = {"include_stop_str_in_output": True}


def reply(server, path, script, **fields):
    """The same whether it is streamed or not."""
    script = script if path == COMPLETIONS else "</think>" + script
    whole, streamed = (read_reply(path, server.say(path, script, **fields, stream=stream)) for stream in (False, True))
    assert whole == streamed
    return whole


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "ab, c"),
        (SHOW, "a<|im_start|>b, c"),
        (INCLUDE, "ab, c"),
        ({**SHOW, **INCLUDE}, "a<|im_start|>b, c<|im_end|>"),
        ({"stop": "b,"}, "a"),
        ({"stop": "b,", **INCLUDE}, "ab,"),
        ({"stop": "b,", "no_stop_trim": True}, "ab,"),
        ({"stop": "start|", **SHOW}, "a<|im_"),
        ({"stop": "<|im_start|>", **INCLUDE}, "a<|im_start|>"),
        ({"stop": "c!", **INCLUDE}, "ab, c"),
    ],
    ids=str,
)
def test_the_text_shows_control_tokens_and_the_stop_on_request(server, path, fields, text):
    assert reply(server, path, "a<|im_start|>b, c", **fields).content == text


def test_a_stop_token_is_included_but_a_length_limit_adds_nothing(server):
    [comma] = server.ask("/tokenize", {"prompt": ","})["tokens"]
    assert reply(server, COMPLETIONS, "a, b", stop_token_ids=[comma]).content == "a"
    assert reply(server, COMPLETIONS, "a, b", stop_token_ids=[comma], **INCLUDE).content == "a,"
    assert reply(server, COMPLETIONS, "a, b", max_tokens=2, **INCLUDE, **SHOW).content == "a,"


def test_the_stop_breaks_neither_a_constraint_nor_a_call(server):
    held = reply(server, COMPLETIONS, "yes", structured_outputs={"choice": ["yes"]}, stop="?", **INCLUDE, **SHOW)
    assert held.content == "yes<|im_end|>"
    tools = [tool(CHAT, "f", x={"type": "string"})]
    called = reply(server, CHAT, xml_call("f", x="a<|im_start|>b"), tools=tools, **SHOW)
    assert called.parsed_calls() == [("f", {"x": "ab"})]


def test_offsets_count_the_control_tokens_that_are_shown(server):
    choice = server.say(COMPLETIONS, "a<|im_start|>b", logprobs=0, **SHOW)["choices"][0]
    assert choice["logprobs"]["text_offset"][:3] == [0, 1, choice["text"].index("b")]
