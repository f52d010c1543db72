"""Both forms of Mistral's [TOOL_CALLS], with the published templates and their control tokens."""

import re

import pytest
from conversations import EDIT, TOOLS, WEATHER, result, says
from transformers.utils.chat_template_utils import render_jinja_template

from .harness import CHAT, MESSAGES, REAL_TEMPLATES, user
from .replies import CHAT_ROUTES, call_and_result, history, length_limit, read_reply, reply_to, tool

CALLS = {
    "mistralai-Mistral-Nemo-Instruct-2407.jinja": '[TOOL_CALLS][{"name": "read", "arguments": {"path": "a.c"}}, '
    '{"name": "wipe", "arguments": {}, "id": "a1B2c3D4e"}]',
    "Mistral-Small-3.2-24B-Instruct-2506.jinja": '[TOOL_CALLS]read[ARGS]{"path": "a.c"}'
    "[TOOL_CALLS]wipe[CALL_ID]a1B2c3D4e[ARGS]{}",
}
PARSED = [("read", {"path": "a.c"}), ("wipe", {})]


@pytest.fixture(scope="module", params=CALLS, ids=["list", "named"])
def mistral(request, start_scripted):
    template = REAL_TEMPLATES / request.param
    with start_scripted(template=template, controls=["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]) as server:
        yield server, CALLS[request.param], template.read_text()


def tools(path):
    return [tool(path, "read", path={"type": "string"}), tool(path, "wipe")]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_calls_are_read_whether_free_or_required(mistral, path):
    server, calls, _ = mistral
    reply = reply_to(server, path, "See [1]." + calls, tools=tools(path))
    assert (reply.content, reply.parsed_calls(), reply.ending) == ("See [1].", PARSED, "tool_calls")
    required, none = ({"type": "any"}, {"type": "none"}) if path == MESSAGES else ("required", "none")
    assert reply_to(server, path, calls, tools=tools(path), tool_choice=required).parsed_calls() == PARSED
    fields = {"tools": tools(path), "tool_choice": none, **length_limit(path, 100)}
    assert read_reply(path, server.say(path, calls, **fields)).calls == []


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_any_id_becomes_nine_signs_and_a_user_may_follow_a_result(mistral, path):
    messages = [user("Go"), *call_and_result(path, "Clear."), user("Hurry")]
    prompt = mistral[0].prompt(path, **history(path, *messages), tools=tools(path))
    of_call, of_result = re.findall(r'(?:id": "|\[CALL_ID]|\[TOOL_RESULTS])(\w{9})\W', prompt)
    assert of_call == of_result
    assert "Clear.\n\nHurry" in prompt


def test_prompts_are_those_of_transformers(mistral):
    server, _, source = mistral
    results = [result(1, "weather", "clear"), result(2, "edit", "done")]
    messages = [says("system", "Be brief."), user("Go"), says("assistant", "", tool_calls=[WEATHER, EDIT]), *results]
    (theirs,), _ = render_jinja_template([messages], tools=TOOLS, chat_template=source, eos_token="<|im_end|>")
    assert server.prompt(CHAT, messages=messages, tools=TOOLS) == theirs
