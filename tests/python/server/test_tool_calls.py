import json

import pytest

from .harness import CHAT, MESSAGES, PAUSE, REAL_TEMPLATES, RESPONSES, http_request, question, user
from .replies import CHAT_ROUTES, Reply, length_limit, read_reply, reply_to, tool, xml_call

TEXT = {"type": "string"}
DONE_THINKING = "Hm.\n</think>\n\n"
each_route = pytest.mark.parametrize("path", CHAT_ROUTES)


@each_route
def test_a_call_may_end_the_reasoning(templated, path):
    script = "Need the file.\n" + xml_call("read", path="a.c")
    reply = reply_to(templated, path, script, tools=[tool(path, "read", path=TEXT)])
    assert (reply.reasoning, reply.content, reply.ending) == ("Need the file.", "", "tool_calls")
    assert reply.parsed_calls() == [("read", {"path": "a.c"})]


@each_route
def test_reasoning_may_talk_about_calls(templated, path):
    thought = "A call opens with <tool_call> and <function=...>."
    reply = reply_to(templated, path, thought + "\n</think>\n\nDone.", tools=[tool(path, "read", path=TEXT)])
    assert reply == Reply("Done.", thought)


@each_route
@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        (["string", "null"], "null", None),
        ("string", "null", "null"),
        ("string", "42", "42"),
        ("integer", "42", 42),
        ("boolean", "True", True),
        ("boolean", "true", True),
        ("array", '[1, "a"]', [1, "a"]),
        ("string", "    x = 1 \n", "    x = 1 \n"),
        ("string", '\n"\\щ🦊', '\n"\\щ🦊'),
    ],
)
def test_the_schema_types_an_argument_and_only_framing_newlines_go(server, path, kind, written, value):
    reply = reply_to(server, path, DONE_THINKING + xml_call("f", x=written), tools=[tool(path, "f", x={"type": kind})])
    [(_, arguments)] = reply.parsed_calls()
    assert (arguments["x"], type(arguments["x"])) == (value, type(value))


@each_route
def test_text_and_two_calls_in_one_turn(templated, path):
    script = DONE_THINKING + "Both.\n\n" + xml_call("read", path="a") + "\n" + xml_call("list")
    reply = reply_to(templated, path, script, tools=[tool(path, "read", path=TEXT), tool(path, "list")])
    assert (reply.content, reply.parsed_calls()) == ("Both.", [("read", {"path": "a"}), ("list", {})])


def test_streamed_calls_have_an_index_always_and_their_identity_first(server):
    script = DONE_THINKING + xml_call("read", path="a") + "\n" + xml_call("read", path="b")
    chunks = server.say(CHAT, script, tools=[tool(CHAT, "read", path=TEXT)], stream=True)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    first, second = ([delta for delta in deltas if delta["index"] == index] for index in (0, 1))
    assert deltas == first + second
    assert first[0]["id"] != second[0]["id"]
    for opening, *rest in (first, second):
        assert (opening["type"], opening["function"]["name"]) == ("function", "read")
        assert rest
        assert all(delta.keys() == {"index", "function"} and "name" not in delta["function"] for delta in rest)


@each_route
def test_a_long_argument_streams_while_it_is_written(server, path):
    text = "int x;\n" * 3000 + "HALFWAY." + PAUSE * 3000
    seed = server.script(DONE_THINKING + xml_call("write", text=text))
    body = {**question(path), "tools": [tool(path, "write", text=TEXT)], "seed": seed, "stream": True}
    with server.connect(http_request(path, body)) as connection:
        # The model needs 30 s for the pauses, so it is still inside the argument when the first of them arrives.
        assert any(b"u0007" in line for line in connection.makefile("rb"))
        assert server.metrics()["running_sequences"] == 1
    server.wait_until_idle()


@pytest.mark.parametrize(("path", "sign"), [(CHAT, ": keep-alive\n\n"), (MESSAGES, "event: ping\n")])
def test_silence_is_filled_with_keep_alives(start_scripted, path, sign):
    with start_scripted(keep_alive_ms=30) as server:
        text = server.post(path, {**question(path, PAUSE * 40), "seed": server.script("x"), "stream": True}).text
    assert text.startswith(sign)
    assert text.count(sign) >= 2


@each_route
def test_running_out_of_tokens_inside_a_call_is_no_call(templated, path):
    script = DONE_THINKING + xml_call("read", path="abc")
    limit = length_limit(path, templated.ask("/tokenize", {"prompt": script[: script.index("bc")]})["count"])
    reply = reply_to(templated, path, script, tools=[tool(path, "read", path=TEXT)], **limit)
    assert reply.ending == "length"
    assert reply.calls[0][1].replace(" ", "") == '{"path":"a'


def test_a_broken_call_in_the_history_is_served(templated):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path":"a'}}
    result = {"role": "tool", "tool_call_id": "c", "content": "cut off"}
    prompt = templated.prompt(CHAT, messages=[user("Go"), {"role": "assistant", "tool_calls": [call]}, result])
    assert "<function=read>" in prompt
    assert "cut off" in prompt


def test_namespaces_are_opened_and_hosted_tools_skipped(templated):
    tools = [
        {"type": "namespace", "name": "db", "tools": [tool(RESPONSES, "query", sql=TEXT)]},
        {"type": "namespace", "name": "web", "tools": [tool(RESPONSES, "query", words=TEXT)]},
        {"type": "web_search"},
    ]
    prompt = templated.prompt(RESPONSES, tools=tools)
    assert '"name": "query"' in prompt
    assert "web_search" not in prompt
    assert "skipping a hosted tool of type web_search" in templated.log()

    script = xml_call("query", sql="1") + "\n" + xml_call("web__query", words="2")
    calls = templated.say(RESPONSES, script, tools=tools)["output"]
    assert [(call["namespace"], call["name"]) for call in calls] == [("db", "query"), ("web", "query")]
    assert "<function=web__query>" in templated.prompt(RESPONSES, tools=tools, input=[user("Go"), *calls])


def test_a_custom_tool_gets_its_input_as_plain_text(server):
    patch = '*** Begin Patch\n+"a"\n*** End Patch'
    tools = [{"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: x"}}]
    events = server.say(RESPONSES, xml_call("apply_patch", input=patch), tools=tools, stream=True)
    [call] = events[-1]["response"]["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "apply_patch", patch)
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "applied"}
    prompt = server.prompt(RESPONSES, tools=tools, input=[user("Go"), call, output])
    assert all(text in prompt for text in (patch, "applied", "start: x"))


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        (CHAT, "required"),
        (CHAT, {"type": "function", "function": {"name": "pick"}}),
        (RESPONSES, "required"),
        (RESPONSES, {"type": "function", "name": "pick"}),
        (MESSAGES, {"type": "any"}),
        (MESSAGES, {"type": "tool", "name": "pick"}),
    ],
)
def test_a_required_call_is_made_though_the_model_would_rather_talk(server, path, choice):
    tools = [tool(path, "pick", side={"enum": ["left", "right"]})]
    if "pick" in json.dumps(choice):
        tools.insert(0, tool(path, "other"))
    answer = server.say(path, DONE_THINKING + "No call today.", tools=tools, tool_choice=choice)
    reply = read_reply(path, answer)
    assert (reply.reasoning, reply.content, reply.ending) == ("Hm.", "", "tool_calls")
    for name, arguments in reply.parsed_calls():
        assert (name, arguments) in [("pick", {"side": "left"}), ("pick", {"side": "right"})]


def test_parallel_calls_can_be_turned_off(server):
    script = DONE_THINKING + xml_call("read", path="a") + "\n" + xml_call("read", path="b")
    reply = reply_to(server, CHAT, script, tools=[tool(CHAT, "read", path=TEXT)], parallel_tool_calls=False)
    assert reply.parsed_calls() == [("read", {"path": "a"})]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "absent"}}])
def test_a_call_that_cannot_be_made_is_refused(server, choice):
    assert server.post(CHAT, {**question(CHAT), "tool_choice": choice}).error(400)["param"] == "tool_choice"


@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("Qwen3", '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'),
        ("Qwen-Qwen2.5-7B-Instruct", '<tool_call>\n{"name": "read", "arguments": {"path": "a",}}'),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "read", "parameters": {"path": "a"}}'),
    ],
    ids=["qwen3", "qwen2.5 with slips", "llama"],
)
def test_the_calls_of_the_other_families(start_scripted, template, script):
    with start_scripted(REAL_TEMPLATES / f"{template}.jinja") as server:
        for path in CHAT_ROUTES:
            reply = reply_to(server, path, script, tools=[tool(path, "read", path=TEXT)])
            assert (reply.content, reply.ending, reply.parsed_calls()) == ("", "tool_calls", [("read", {"path": "a"})])
