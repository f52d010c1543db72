"""gpt-oss's channels on every chat route, with its published template and its control tokens."""

import json

import pytest
from conversations import TOOLS, WEATHER, says
from transformers.utils.chat_template_utils import render_jinja_template

from .harness import CHAT, MESSAGES, REAL_TEMPLATES, RESPONSES, user
from .replies import CHAT_ROUTES, Reply, call_and_result, history, length_limit, read_reply, reply_to, tool

TEMPLATE = REAL_TEMPLATES / "openai-gpt-oss-120b.jinja"
CONTROLS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


@pytest.fixture(scope="module")
def oss(start_scripted):
    with start_scripted(template=TEMPLATE, controls=CONTROLS) as server:
        yield server


def tools(path):
    return [tool(path, "read", path={"type": "string"}), tool(path, "wipe")]


def call(name, **arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"


def undated(prompt):
    before, _, after = prompt.partition("Current date: ")
    return before + after[len("2026-01-01") :]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_reasoning_an_answer_and_a_call_are_told_apart(oss, path):
    assert reply_to(oss, path, f"{THOUGHT}{FINAL}It is щ.<|return|>more") == Reply("It is щ.", "Hm.")
    remark = f"<|channel|>commentary<|message|>Looking.{NEXT}"
    reply = reply_to(oss, path, THOUGHT + remark + call("read", path="a.c"), tools=tools(path))
    assert (reply.reasoning, reply.content, reply.ending) == ("Hm.", "Looking.", "tool_calls")
    assert reply.parsed_calls() == [("read", {"path": "a.c"})]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_tool_choice_decides_the_recipient(oss, path):
    def attempt(script, choice):
        fields = {"tools": tools(path), "tool_choice": choice, **length_limit(path, 400)}
        return read_reply(path, oss.say(path, THOUGHT + script, **fields))

    named = {CHAT: {"type": "function", "function": {"name": "wipe"}}, RESPONSES: {"type": "function", "name": "wipe"}}
    wipe = named.get(path, {"type": "tool", "name": "wipe"})
    for script in (FINAL + "No.", call("read", path="a")):
        reply = attempt(script, wipe)
        assert (reply.reasoning, reply.content, reply.parsed_calls()) == ("Hm.", "", [("wipe", {})])
    assert attempt(call("wipe"), {"type": "none"} if path == MESSAGES else "none").calls == []


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_response_format_holds_the_final_channel(oss, path):
    schema = {"type": "json_schema", "name": "count", "schema": COUNT}
    fields = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": COUNT}}},
        RESPONSES: {"text": {"format": schema}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": COUNT}}},
    }[path]
    assert reply_to(oss, path, THOUGHT + FINAL + '{"n":7}', **fields) == Reply('{"n":7}', "Hm.")
    unruly = read_reply(path, oss.say(path, THOUGHT + FINAL + "Seven", **fields))
    assert json.loads(unruly.content).keys() == {"n"}


def test_a_thinking_budget_ends_the_analysis_for_good(oss):
    answer = oss.say(CHAT, f"{ANALYSIS}Long{NEXT}{ANALYSIS}again", thinking_token_budget=12, max_tokens=80)
    reply = read_reply(CHAT, answer)
    assert reply.reasoning == "Lo"
    assert reply.content


@pytest.mark.parametrize(("effort", "level"), [("none", "low"), ("minimal", "low"), ("high", "high"), ("max", "high")])
def test_an_effort_becomes_one_of_three(oss, effort, level):
    for path, fields in (CHAT, {"reasoning_effort": effort}), (RESPONSES, {"reasoning": {"effort": effort}}):
        assert f"Reasoning: {level}\n" in oss.prompt(path, **fields)


def test_prompts_are_those_of_transformers(oss):
    turn = [user("Hi"), says("assistant", "4", thinking="Add."), user("Weather?")]
    calling = [says("assistant", "", thinking="Ask.", tool_calls=[WEATHER]), says("tool", 'It is "clear"')]
    for messages in turn, [says("system", "Be brief."), *turn, *calling], [*turn, *calling, *turn[1:]]:
        (theirs,), _ = render_jinja_template(
            [messages], tools=TOOLS, chat_template=TEMPLATE.read_text(), add_generation_prompt=True
        )
        sent = json.loads(json.dumps(messages).replace('"thinking"', '"reasoning_content"'))
        assert undated(oss.prompt(CHAT, messages=sent, tools=TOOLS)) == undated(theirs)


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_every_route_replays_a_call_with_its_reasoning(oss, path):
    calling, result = call_and_result(path, "Clear.")
    before = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Ask."}]}] * (path == RESPONSES)
    if path == MESSAGES:
        calling["content"].insert(0, {"type": "thinking", "thinking": "Ask."})
    elif path == CHAT:
        calling["reasoning"] = "Ask."
    assert oss.prompt(path, **history(path, user("Go"), *before, calling, result)).endswith(
        f"Go{NEXT}{ANALYSIS}Ask.{NEXT} to=functions.look<|channel|>commentary json<|message|>{{}}<|call|>"
        f'<|start|>functions.look to=assistant<|channel|>commentary<|message|>"Clear."{NEXT}'
    )


def test_what_the_template_would_refuse_or_confuse_is_fitted_to_it(oss):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("read", "wipe")]
    results = [says("tool", f"from {name}", tool_call_id=name) for name in ("wipe", "read")]
    messages = [user("Go"), says("assistant", "Looking.", reasoning="Ask.", tool_calls=calls), *results]
    prompt = oss.prompt(CHAT, messages=messages, tools=[tool(CHAT, "read", depth={"enum": [1, 2], "default": 1})])
    assert "// default: 1" in prompt
    assert f"{ANALYSIS}Ask.\n\nLooking.<|end|>" in prompt
    for name in ("read", "wipe"):
        assert f'functions.{name} to=assistant<|channel|>commentary<|message|>"from {name}"' in prompt


@pytest.mark.parametrize(
    ("last", "ending", "script", "expected"),
    [
        ({"content": "It is"}, f"{FINAL}It is", " 4", Reply(" 4")),
        ({"content": "", "reasoning": "So"}, f"{ANALYSIS}So", f" 4.{NEXT}{FINAL}4", Reply("4", " 4.")),
        ({"content": ""}, "", f"{THOUGHT}{FINAL}4", Reply("4", "Hm.")),
    ],
)
def test_a_prefill_is_continued_in_its_channel(oss, last, ending, script, expected):
    fields = {"messages": [user("Go"), {"role": "assistant", **last}], "continue_final_message": True}
    fields["add_generation_prompt"] = False
    assert oss.prompt(CHAT, **fields).endswith(f"Go{NEXT}{ending}")
    assert reply_to(oss, CHAT, script, **fields) == expected
