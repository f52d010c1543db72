"""tool_choice changes what the model may write, and never what it reads."""

import pytest

from .harness import CHAT, MESSAGES, REAL_TEMPLATES, RESPONSES, question, user
from .replies import CHAT_ROUTES, length_limit, read_reply, tool, xml_call

TEXT = {"type": "string"}


def both_tools(path):
    return [tool(path, "read", path=TEXT), tool(path, "wipe", path=TEXT)]


def none(path):
    return {"type": "none"} if path == MESSAGES else "none"


def only(path, name, mode="auto"):
    if path == RESPONSES:
        return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name}]}
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def attempt(server, path, script, choice, **fields):
    fields = {"tools": both_tools(path), "tool_choice": choice, **length_limit(path, 200), **fields}
    return read_reply(path, server.say(path, script, **fields))


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_the_prompt_is_the_same_under_every_choice(templated, path):
    choices = [none(path)] + ([] if path == MESSAGES else [only(path, "read"), only(path, "read", "required")])
    fields = {"tools": both_tools(path), **length_limit(path, 1)}
    free = templated.prompt(path, **fields)
    assert "wipe" in free
    assert [templated.prompt(path, **fields, tool_choice=choice) for choice in choices] == [free] * len(choices)


@pytest.mark.parametrize("path", CHAT_ROUTES)
@pytest.mark.parametrize("thought", ["Hm.\n</think>\n\n", "Hm.\n"], ids=["after thinking", "while thinking"])
def test_under_none_no_call_begins(server, path, thought):
    reply = attempt(server, path, thought + xml_call("read", path="a"), none(path))
    assert reply.calls == []
    assert "<tool_call>" not in reply.reasoning + reply.content
    assert "<function=" not in reply.reasoning + reply.content


def test_under_none_other_text_is_free(server):
    text = 'a < b, <tool> <<functions {"name": "read"}'
    assert attempt(server, CHAT, "</think>" + text, "none").content == text
    answer = server.say(CHAT, "Hi", tools=both_tools(CHAT), tool_choice="none", ignore_eos=True, max_tokens=9)
    assert answer["usage"]["completion_tokens"] == 9


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_only_an_allowed_tool_is_called(server, path, mode):
    for wanted in ("read", "wipe"):
        reply = attempt(server, path, "</think>" + xml_call(wanted, path="a"), only(path, "read", mode))
        assert {name for name, _ in reply.calls} == {"read"}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools_leave_room_for_text_and_must_exist(server, path):
    assert attempt(server, path, "</think>No call.", only(path, "read")).content == "No call."
    body = {**question(path), "tools": both_tools(path), "tool_choice": only(path, "absent")}
    assert 'names "absent"' in server.post(path, body).error(400)["message"]


def test_a_thinking_budget_that_runs_out_inside_a_call_waits_for_the_tools_name(server):
    reply = attempt(server, CHAT, xml_call("read", path="a"), only(CHAT, "read"), thinking_token_budget=4)
    assert reply.reasoning == "<tool_call>\n<function=read>"


def test_a_removed_tool_stays_in_the_prompt_and_is_not_called(server):
    change = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "wipe"}}
    messages = [user("Hello"), {"role": "system", "content": [change]}]
    tools = both_tools(MESSAGES)
    assert server.prompt(MESSAGES, tools=tools, messages=messages) == server.prompt(MESSAGES, tools=tools)
    reply = attempt(server, MESSAGES, "</think>" + xml_call("wipe", path="a"), None, messages=messages)
    assert {name for name, _ in reply.calls} == {"read"}


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", '<tool_call>\n{"name": "NAME", "arguments": {"path": "a"}}\n</tool_call>'),
        ("meta-llama-Llama-3.1-8B-Instruct", ' {"name": "NAME", "parameters": {"path": "a"}}'),
        ("GLM-4.6", "<tool_call>NAME<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"),
        ("gemma-4-E2B", '<|tool_call>call:NAME{path:<|"|>a<|"|>}<tool_call|>'),
        (
            "Kimi-K2-Instruct",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0"
            '<|tool_call_argument_begin|>{"path": "a"}<|tool_call_end|><|tool_calls_section_end|>',
        ),
    ],
    ids=["qwen2.5", "llama", "glm", "gemma", "kimi"],
)
def test_the_other_families_are_held_to_the_choice(start_scripted, template, call):
    with start_scripted(REAL_TEMPLATES / f"{template}.jinja") as server:
        for wanted in ("read", "wipe"):
            reply = attempt(server, CHAT, call.replace("NAME", wanted), only(CHAT, "read"))
            assert reply.parsed_calls() == [("read", {"path": "a"})]
        reply = attempt(server, CHAT, call.replace("NAME", "read"), "none")
        assert reply.calls == []
        assert call.replace("NAME", "read").strip() not in reply.content
