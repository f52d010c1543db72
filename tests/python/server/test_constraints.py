"""Response formats, structured_outputs and strict tools, as each API's clients see them."""

import json
import re
import time
from contextlib import ExitStack

import pytest

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, http_request, parse_events, question, user, wait_until
from .replies import CHAT_ROUTES, ROUTES, Reply, length_limit, read_reply, reply_to, tool, xml_call

THOUGHT = "Hm.\n</think>\n\n"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
DAYS = {"type": "integer", "minimum": 1, "maximum": 7}


def answer_to(server, path, text, constraint, **body):
    script = text if path == COMPLETIONS else THOUGHT + text
    return reply_to(server, path, script, structured_outputs=constraint, **body)


def strict(path, definition):
    (definition["function"] if path == CHAT else definition)["strict"] = True
    return definition


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("constraint", "text", "allowed"),
    [
        ({"json": COUNT}, '{"n": 7}', r'\{\s*"[^:]+:\s*-?[\d.eE+]+\s*\}'),
        ({"json": json.dumps({"enum": [True, [None]]}), "regex": None}, "[null]", r"true|\[\s*null\s*\]"),
        ({"regex": r"\n[a-c]{2} ", "disable_any_whitespace": False}, "\nab ", r"\n[a-c]{2} "),
        ({"choice": ["yes", "</think> <tool_call>"]}, "</think> <tool_call>", "yes|</think> <tool_call>"),
        ({"grammar": 'root ::= "(" digit ")"\ndigit ::= [0-9]'}, "(4)", r"\(\d\)"),
    ],
)
def test_structured_outputs_pass_what_fits_and_nothing_else(server, path, constraint, text, allowed):
    reply = answer_to(server, path, text, constraint)
    assert (reply.content, reply.ending) == (text, "stop")
    script = "" if path == COMPLETIONS else THOUGHT
    forced = read_reply(path, server.say(path, script + "No.", structured_outputs=constraint))
    assert re.fullmatch(allowed, forced.content) and forced.ending == "stop"


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"json": COUNT, "whitespace_pattern": " ?"}, "structured_outputs.whitespace_pattern is not supported"),
        ({"json": COUNT, "disable_any_whitespace": True}, "structured_outputs.disable_any_whitespace"),
        ({"structural_tag": "{}"}, "structured_outputs.structural_tag"),
        ({"regexp": "a"}, "structured_outputs.regexp"),
        ({"regex": "a", "json_object": True}, "only one"),
        ({"choice": []}, "at least one"),
        ({"choice": ["a", 1]}, "structured_outputs.choice[1]"),
        ({"json": "{"}, "structured_outputs.json: invalid JSON"),
        ({"regex": "a" * 300_000}, "the limit"),
        ({"regex": "(a"}, "the regular expression"),
        ({"grammar": "root ::= missing"}, "missing"),
        ("a+", "structured_outputs must be an object"),
    ],
)
def test_a_constraint_that_cannot_be_honoured_is_named(server, constraint, named):
    assert named in server.post(CHAT, {**question(CHAT), "structured_outputs": constraint}).error(400)["message"]


OPEN = {"type": "object", "properties": {"n": {"type": "null"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("path", "fields", "is_closed"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": OPEN}}}, False),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": OPEN, "strict": True}}}, True),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": OPEN, "strict": True}}}, True),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": OPEN}}}, True),
        (MESSAGES, {"structured_outputs": {"json": OPEN}}, False),
        (CHAT, {"structured_outputs": {"json": OPEN, "disable_additional_properties": True}}, True),
    ],
)
def test_a_strict_format_has_only_the_properties_that_it_lists(server, path, fields, is_closed):
    reply = read_reply(path, server.say(path, THOUGHT + '{"n": null, "m": 1}', **fields))
    assert list(json.loads(reply.content)) == (["n"] if is_closed else ["n", "m"])


def test_structured_outputs_exclude_a_response_format(server):
    body = {**question(CHAT), "structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}
    assert "cannot be combined with response_format" in server.post(CHAT, body).error(400)["message"]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_beside_tools_an_answer_is_content_and_a_call_a_call(server, path):
    tools = [tool(path, "search")]
    text = json.dumps({"name": "search", "arguments": {}, "note": xml_call("search") + "</think>"})
    assert answer_to(server, path, text, {"json_object": True}, tools=tools) == Reply(text, "Hm.")
    for constraint in ({"json_object": True}, {"regex": ".*"}):
        assert answer_to(server, path, xml_call("search"), constraint, tools=tools).parsed_calls() == [("search", {})]


@pytest.mark.parametrize("path", ROUTES)
def test_a_stop_ends_a_constrained_reply_only_where_it_is_complete(server, path):
    comma = server.tokenizer.token_to_id(",")
    for stops in ({"stop": [",", "</think>"]}, {"stop_token_ids": [comma]}):
        assert answer_to(server, path, '{"a": 1, "b": 2}', {"json_object": True}, **stops).content == '{"a": 1, "b": 2}'
        reply = answer_to(server, path, "a,b,c,d", {"regex": "[a-z](,[a-z])+"}, **stops)
        assert (reply.content, reply.ending) == ("a,b", "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_stop_token_does_not_cut_a_strict_call(server, choice):
    tools = [strict(CHAT, tool(CHAT, "say", text={"type": "string"}, days=DAYS))]
    stops = [server.tokenizer.token_to_id(",")]
    script = THOUGHT + xml_call("say", text="a,b", days=2)
    reply = reply_to(server, CHAT, script, tools=tools, tool_choice=choice, stop_token_ids=stops)
    assert reply.parsed_calls() == [("say", {"text": "a,b", "days": 2})]


@pytest.mark.parametrize("budget", [0, 3])
def test_an_answer_follows_a_thinking_budget(server, budget):
    body = {"structured_outputs": {"choice": ["yes", "\nno"]}, "thinking_token_budget": budget}
    reply = read_reply(CHAT, server.say(CHAT, "Long thoughts", **body))
    assert (reply.reasoning, reply.ending) == ("Long"[:budget], "stop")
    assert reply.content in ("yes", "\nno")


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_strict_tool_is_enforced_once_its_call_opens(server, path):
    tools = [strict(path, tool(path, "forecast", days=DAYS)), tool(path, "loose", days=DAYS)]
    assert reply_to(server, path, THOUGHT + "No call.", tools=tools) == Reply("No call.", "Hm.")
    for name, days in (("loose", 99), ("forecast", 3)):
        reply = reply_to(server, path, THOUGHT + xml_call(name, days=days), tools=tools)
        assert reply.parsed_calls() == [(name, {"days": days})]
    reply = read_reply(path, server.say(path, THOUGHT + xml_call("forecast", days=99), tools=tools))
    assert reply.parsed_calls()[0][1]["days"] in range(1, 8)


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_reply_that_breaks_its_constraint_is_the_clients_error(server, path):
    tools = [strict(path, tool(path, "forecast", days=DAYS))]
    script = THOUGHT + '```json\n{"name": "forecast", "arguments": {"days": DAYS}}\n```'
    assert reply_to(server, path, script.replace("DAYS", "3"), tools=tools).parsed_calls() == [
        ("forecast", {"days": 3})
    ]
    body = {**question(path), "tools": tools, "seed": server.script(script.replace("DAYS", "99"))}
    error = server.post(path, body).error(400)
    assert error["type"] == "invalid_request_error" and 'strict tool "forecast"' in error["message"]
    last = parse_events(server.post(path, {**body, "stream": True}).text)[-1]
    if path == RESPONSES:
        assert last["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    else:
        assert last["error"] == error
    server.wait_until_idle()


def continuing(path, prefill):
    messages = [user("Go"), {"role": "assistant", "content": prefill}]
    return {"messages": messages} | ({"continue_final_message": True} if path == CHAT else {})


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    ("prefill", "rest", "expected"),
    [
        ('{"n": 1', "2}", Reply("2}")),
        ('<think>\nHm.\n</think>\n\n{"', 'n": 1}', Reply('n": 1}')),
        ("<think>\nFirst", ' I.\n</think>\n\n{"n": 1}', Reply('{"n": 1}', " I.")),
    ],
)
def test_a_schema_continues_from_a_prefill(templated, path, prefill, rest, expected):
    body = {"structured_outputs": {"json": COUNT}, **length_limit(path, 60)}
    assert reply_to(templated, path, rest, **body, **continuing(path, prefill)) == expected
    refused = templated.post(path, {**body, **continuing(path, "Sure")})
    assert "prefill" in refused.error(400)["message"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_prefill_may_begin_a_call(server, choice):
    call = xml_call("read", path="a.c")
    prefill, rest = call[: call.index(".c")], call[call.index(".c") :]
    body = {"tools": [tool(CHAT, "read", path={"type": "string"})], "tool_choice": choice, **continuing(CHAT, prefill)}
    assert reply_to(server, CHAT, rest, **body) == Reply(calls=[["read", '{"path":"a.c"}']], ending="tool_calls")
    assert server.tokenizer.token_to_id("<tool_call>") in server.ask("/tokenize", body)["tokens"][-60:]


def test_the_digits_of_an_argument_reach_anthropics_clients(server):
    seed = server.script(THOUGHT + xml_call("f", x="123456789012345678901234567890"))
    body = {**question(MESSAGES), "tools": [tool(MESSAGES, "f", x={"type": "integer"})], "seed": seed}
    assert server.ask(MESSAGES, body)["content"][-1]["input"] == {"x": 123456789012345678901234567890}


def slow_to_compile(index):
    body = {"prompt": "a", "structured_outputs": {"regex": f"[ab]*a[ab]{{40}}{index}"}}
    return http_request(COMPLETIONS, body)


def test_compiling_holds_up_no_other_request_and_stops_when_its_client_leaves(start_scripted):
    with start_scripted() as server:
        with ExitStack() as connections:
            for index in range(40):
                connections.enter_context(server.connect(slow_to_compile(index)))
            time.sleep(0.05)
            assert server.get("/v1/models").status == 200
            assert server.say(COMPLETIONS, "Hi")["choices"][0]["text"] == "Hi"
            assert server.log().count(" 400 ") < 20
        wait_until(lambda: len(re.findall(" (400|499) ", server.log())) == 40)
        assert server.log().count(" 499 ") > 20
