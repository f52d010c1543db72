"""Each family's own template, from the reply that its models write to the next prompt."""

import pytest

from .harness import CHAT, REAL_TEMPLATES, user
from .replies import CHAT_ROUTES, reply_to, tool

ARGUMENTS = {"path": "a.c", "lines": 2}
# The template, how a thought is written, and how the call is.
FAMILIES = {
    "qwen3.8": (
        "Qwen3.8.jinja",
        "Hm.\n</think>\n\n",
        "<tool_call>\n<function=read>\n<parameter=path>\na.c\n</parameter>\n"
        "<parameter=lines>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": (
        "GLM-5.2.jinja",
        "Hm.</think>",
        "<tool_call>read<arg_key>path</arg_key><arg_value>a.c</arg_value>"
        "<arg_key>lines</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    "kimi": (
        "Kimi-K2-Instruct.jinja",
        "",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>"
        '{"path": "a.c", "lines": 2}<|tool_call_end|><|tool_calls_section_end|>',
    ),
    "gemma": (
        "google-gemma-4-31B-it.jinja",
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:read{lines:2,path:<|"|>a.c<|"|>}<tool_call|>',
    ),
    "gemma-e2b": (
        "gemma-4-E2B.jinja",
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:read{lines:2,path:<|"|>a.c<|"|>}<tool_call|>',
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, start_scripted):
    template, thought, call = FAMILIES[request.param]
    with start_scripted(template=REAL_TEMPLATES / template) as server:
        yield server, thought, call


def settings(path):
    read = tool(path, "read", path={"type": "string"}, lines={"type": "integer"})
    return {"tools": [read], "chat_template_kwargs": {"enable_thinking": True}}


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_reasoning_text_and_a_call_are_told_apart(family, path):
    server, thought, call = family
    reply = reply_to(server, path, thought + "Looking." + call, **settings(path))
    assert (reply.reasoning, reply.content, reply.ending) == ("Hm." if thought else "", "Looking.", "tool_calls")
    assert reply.parsed_calls() == [("read", ARGUMENTS)]


def test_a_reply_goes_back_into_the_prompt_as_it_was_written(family):
    server, thought, call = family
    message = server.say(CHAT, thought + call, **settings(CHAT))["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "int x;"}
    prompt = server.prompt(CHAT, messages=[user("Go"), message, result], **settings(CHAT))
    assert thought + call in prompt
    assert "int x;" in prompt.partition(call)[2]


def test_gemma_3_gets_tools_although_its_template_has_none_and_wants_roles_to_alternate(start_scripted):
    call = '<tool_call>\n{"name": "read", "arguments": {"path": "a.c", "lines": 2}}\n</tool_call>'
    with start_scripted(template=REAL_TEMPLATES / "gemma-3.jinja") as server:
        for path in CHAT_ROUTES:
            assert reply_to(server, path, "Looking." + call, **settings(path)).parsed_calls() == [("read", ARGUMENTS)]
        message = server.say(CHAT, call + call, **settings(CHAT))["choices"][0]["message"]
        results = [{"role": "tool", "tool_call_id": one["id"], "content": "int x;"} for one in message["tool_calls"]]
        history = [{"role": "system", "content": "Be brief."}, user("Go"), message, *results, user("And?")]
        turns = server.prompt(CHAT, messages=history, **settings(CHAT)).split("<start_of_turn>")[1:]
    assert [turn.partition("\n")[0] for turn in turns] == ["user", "model", "user", "model"]
    assert "Be brief." in turns[0] and turns[1].count(call) == 2
    assert turns[2].count("int x;") == 2 and "And?" in turns[2]
