"""Reads a reply of any API, streamed or whole, into one shape, and checks the order of its events on the way."""

import json
from dataclasses import dataclass, field

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user

CHAT_ROUTES = [CHAT, RESPONSES, MESSAGES]
ROUTES = [*CHAT_ROUTES, COMPLETIONS]
ENDINGS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments as text]
    ending: str = "stop"

    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def tool(path, name, /, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    if path == MESSAGES:
        return {"name": name, "input_schema": schema}
    function = {"name": name, "parameters": schema}
    return {"type": "function", **({"function": function} if path == CHAT else function)}


def xml_call(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def history(path, *messages):
    return {"input" if path == RESPONSES else "messages": list(messages)}


def call_and_result(path, content, **flags):
    function = {"name": "look", "arguments": "{}"}
    if path == RESPONSES:
        result = {"type": "function_call_output", "call_id": "c", "output": content}
        return {"type": "function_call", "call_id": "c", **function}, result
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
        return call, {"role": "tool", "tool_call_id": "c", "content": content}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    return call, user([{"type": "tool_result", "tool_use_id": "c", "content": content, **flags}])


def length_limit(path, tokens):
    return {"max_output_tokens" if path == RESPONSES else "max_tokens": tokens}


def read_choices(chunks):
    reply = Reply(ending=None)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        assert reply.ending is None
        message = choice.get("delta", choice.get("message", {"content": choice.get("text")}))
        reply.content += message.get("content") or ""
        reply.reasoning += message.get("reasoning_content", "")
        for call in message.get("tool_calls", []):
            if "id" in call:
                reply.calls.append([call["function"]["name"], ""])
            reply.calls[call.get("index", -1)][1] += call["function"]["arguments"]
        reply.ending = choice["finish_reason"]
    return reply


def join_message(events):
    events = [event for event in events if event["type"] != "ping"]
    assert [event["type"] for event in events[:1] + events[-2:]] == ["message_start", "message_delta", "message_stop"]
    blocks, is_open = [], False
    for event in events[1:-2]:
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        if "content_block" in event:
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        for key in event.get("delta", {}).keys() - {"type"}:
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    assert not is_open
    return {"content": blocks, **events[-2]["delta"]}


def read_message(message):
    reply = Reply(ending=ENDINGS[message["stop_reason"]])
    for block in message["content"]:
        reply.content += block.get("text", "")
        reply.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            reply.calls.append([block["name"], block.get("partial_json", json.dumps(block["input"]))])
    return reply


def item_text(item):
    return "".join(part["text"] for part in item["content"]) if "content" in item else item["arguments"]


def join_response(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{final['status']}"
    for index, item in enumerate(final["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[-1]["type"]) == ("response.output_item.added", "response.output_item.done")
        assert own[-1]["item"] == item
        assert {event["item_id"] for event in own[1:-1]} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == item_text(item)
        if "content" in item:
            # OpenAI's SDKs add each delta to a part that must have been announced.
            assert (own[1]["type"], own[-2]["type"]) == ("response.content_part.added", "response.content_part.done")
            assert [own[1]["part"], own[-2]["part"]] == [{**item["content"][0], "text": ""}, *item["content"]]
    return final


def read_response(response):
    def texts(kind):
        return "".join(item_text(item) for item in response["output"] if item["type"] == kind)

    calls = [[item["name"], item["arguments"]] for item in response["output"] if item["type"] == "function_call"]
    ending = "length" if response["status"] == "incomplete" else "tool_calls" if calls else "stop"
    return Reply(texts("message"), texts("reasoning"), calls, ending)


def read_reply(path, answer):
    streamed = isinstance(answer, list)
    if path == MESSAGES:
        return read_message(join_message(answer) if streamed else answer)
    if path == RESPONSES:
        return read_response(join_response(answer) if streamed else answer)
    return read_choices(answer if streamed else [answer])


def reply_to(server, path, script, **body):
    """What a client gets when the model says `script`. Streaming must make no difference."""
    whole, streamed = (read_reply(path, server.say(path, script, stream=stream, **body)) for stream in (False, True))
    assert (whole.content, whole.reasoning, whole.ending) == (streamed.content, streamed.reasoning, streamed.ending)
    if path != MESSAGES:
        assert whole.calls == streamed.calls
    elif whole.ending != "length":
        assert whole.parsed_calls() == streamed.parsed_calls()
    return streamed
