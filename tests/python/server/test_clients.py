"""Whole requests as coding agents and benchmarks send them, with what each relies on in the answer."""

import pytest

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, parse_events, user
from .replies import Reply, read_reply, tool, xml_call

TEXT = {"type": "string"}
SCRIPT = "Look first.\n</think>\n\nReading.\n\n" + xml_call("read", path="a.c")
CACHED = {"cache_control": {"type": "ephemeral"}}


def text_parts(text, kind="text", **extras):
    return [{"type": kind, "text": text, **extras}]


def assert_follows_the_script(path, events):
    reply = read_reply(path, events)
    assert (reply.reasoning, reply.content, reply.ending) == ("Look first.", "Reading.", "tool_calls")
    assert reply.parsed_calls() == [("read", {"path": "a.c"})]


def test_opencode_and_cline(templated):
    body = {
        "model": "any",
        "messages": [{"role": "system", "content": text_parts("You write code.")}, user(text_parts("Fix a.c"))],
        "max_completion_tokens": 32_000,
        "temperature": 0.6,
        "top_p": 0.95,
        "top_k": 20,
        "min_p": 0,
        "frequency_penalty": 0,
        "presence_penalty": 1.5,
        "stop": [],
        "user": "someone",
        "tools": [tool(CHAT, "read", path=TEXT)],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning_effort": "high",
        "verbosity": "low",
        "chat_template_kwargs": {"enable_thinking": True},
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    chunks = templated.say(CHAT, SCRIPT, **body)
    assert_follows_the_script(CHAT, chunks)
    assert chunks[-1]["usage"]["completion_tokens"] > 40


def test_codex_over_two_turns(templated):
    body = {
        "model": "gpt-any-codex",
        "instructions": "You write code. " * 50,
        "input": [
            {"type": "message", "role": "developer", "content": text_parts("No network.", "input_text")},
            {"type": "message", **user(text_parts("Fix a.c", "input_text"))},
        ],
        "tools": [{**tool(RESPONSES, "read", path=TEXT), "strict": False}, {"type": "web_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "conversation-1",
        "text": {"verbosity": "low"},
        "stream": True,
    }
    events = templated.say(RESPONSES, SCRIPT, **body)
    needed = {"created", "output_item.added", "output_text.delta", "output_item.done", "completed"}
    assert needed <= {event["type"].removeprefix("response.") for event in events}
    assert_follows_the_script(RESPONSES, templated.say(RESPONSES, SCRIPT, **{**body, "stream": False}))

    first = events[-1]["response"]
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "int x;"}
    body["input"] += [*first["output"], result]
    usage = templated.say(RESPONSES, "</think>Done.", **body)[-1]["response"]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 64


def codex_tools(*tools, space="functions", description=""):
    namespace = {"type": "namespace", "name": space, "description": description, "tools": list(tools)}
    return {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [namespace]}


def test_codex_sends_its_tools_as_items(templated):
    first = [codex_tools(tool(RESPONSES, "read", path=TEXT), description="Mind the locks."), user("Fix a.c")]
    body = {"input": first, "reasoning": {"effort": "low", "context": "all_turns"}, "client_metadata": {"a": "b"}}
    declared = {**body, "input": "Fix a.c", "tools": first[0]["tools"]}
    answer = templated.say(RESPONSES, SCRIPT, **body)
    assert_follows_the_script(RESPONSES, answer)
    assert answer["output"][-1]["namespace"] == "functions"
    assert templated.prompt(RESPONSES, **body) == templated.prompt(RESPONSES, **declared)
    assert "Mind the locks." in templated.prompt(RESPONSES, **body)

    later = [*first, codex_tools(tool(RESPONSES, "read", newer=TEXT), tool(RESPONSES, "list")), user("Go on")]
    prompt = templated.prompt(RESPONSES, input=later, tool_choice={"type": "function", "name": "list"})
    assert (prompt.count('"name": "read"'), prompt.count('"name": "list"'), "newer" in prompt) == (1, 1, True)


def test_codex_searches_for_tools(server):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": TEXT}}}]
    events = server.say(RESPONSES, xml_call("tool_search", query="mail"), tools=tools, stream=True)
    [call] = events[-1]["response"]["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "mail"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [tool(RESPONSES, "send", to=TEXT)]}
    body = {"tools": tools, "input": [user("Write to Ann"), call, found]}
    assert "<function=tool_search>\n<parameter=query>\nmail" in server.prompt(RESPONSES, **body)
    assert '"name": "send"' in server.prompt(RESPONSES, **body)


def test_codex_hands_a_task_to_another_agent(server):
    content = [*text_parts("Payload:\n", "input_text"), {"type": "encrypted_content", "encrypted_content": "Say hi"}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/kid", "content": content}
    assert server.prompt(RESPONSES, input=[item]) == server.prompt(RESPONSES, input="Payload:\nSay hi")


def test_claude_code_over_two_turns(templated):
    headers = {"x-api-key": "any", "anthropic-version": "2023-06-01", "anthropic-beta": "interleaved-thinking"}
    body = {
        "model": "claude-any",
        "system": text_parts("x-anthropic-billing-header: cch=1;") + text_parts("You write code. " * 50, **CACHED),
        "messages": [user(text_parts("Fix a.c", **CACHED))],
        "tools": [{**tool(MESSAGES, "read", path=TEXT), **CACHED}, {"type": "web_search_1", "name": "web_search"}],
        "max_tokens": 32_000,
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }

    def ask(script, **fields):
        return templated.post(MESSAGES + "?beta=true", {**body, **fields, "seed": templated.script(script)}, headers)

    assert_follows_the_script(MESSAGES, parse_events(ask(SCRIPT, stream=True).text))
    first = ask(SCRIPT).json()
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": "int x;", **CACHED}
    body["messages"] += [{"role": "assistant", "content": first["content"]}, user([result])]
    second = ask("</think>Done.").json()
    assert read_reply(MESSAGES, second) == Reply("Done.")
    assert second["usage"]["input_tokens"] < 250 < 800 < second["usage"]["cache_read_input_tokens"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": 9, "repetition_penalty": 1.0, "logprobs": None}),
        (CHAT, {"messages": [user(text_parts("Hi"))], "max_completion_tokens": 9}),
    ],
)
def test_vllm_bench_serve(server, path, fields):
    body = {**fields, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    response = server.post(path, {**body, "seed": server.script("abc")}, {"x-request-id": "bench-0"})
    first, *_, last = parse_events(response.text)
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    [choice] = first["choices"]
    assert (choice["text"] if path == COMPLETIONS else choice["delta"]["reasoning_content"]) == "a"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 9)
