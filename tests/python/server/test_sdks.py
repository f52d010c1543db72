"""The official SDKs, which here also check every response against their own types."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from .harness import CHAT, MESSAGES, RESPONSES, user
from .replies import tool, xml_call

QUESTION = "What is the capital of France?"
CITY = {"enum": ["Oslo", "Paris"]}
TERSE = {"role": "system", "content": "Be brief."}


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]
    in_europe: bool


def openai_client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="any", max_retries=0, _strict_response_validation=True)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0, _strict_response_validation=True)


def test_openai_chat(real):
    client = openai_client(real)
    [model] = client.models.list()
    call = {"model": model.id, "messages": [TERSE, user(QUESTION)], "temperature": 0, "max_completion_tokens": 12}
    whole = client.chat.completions.create(**call, logprobs=True)
    assert "Paris" in whole.choices[0].message.content
    chunks = list(client.chat.completions.create(**call, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0
    [parsed] = client.chat.completions.parse(**{**call, "max_completion_tokens": 40}, response_format=Capital).choices
    assert isinstance(parsed.message.parsed, Capital)


def test_openai_chat_tools(real):
    client = openai_client(real)
    messages = [TERSE, user("What is the weather in Oslo?")]
    call = {"model": "any", "messages": messages, "tools": [tool(CHAT, "weather", city=CITY)], "temperature": 0}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
    [whole] = client.chat.completions.create(**call, **forced).choices
    with client.chat.completions.stream(**call, **forced) as stream:
        [streamed] = stream.get_final_completion().choices
    [made] = whole.message.tool_calls
    assert (whole.finish_reason, made.function.name) == ("tool_calls", "weather")
    assert json.loads(made.function.arguments)["city"] in CITY["enum"]
    assert streamed.message.tool_calls[0].function.arguments == made.function.arguments
    messages += [whole.message, {"role": "tool", "tool_call_id": made.id, "content": "It rains."}]
    assert client.chat.completions.create(**call, max_tokens=4).usage.completion_tokens > 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openai_completions(real):
    client = openai_client(real)
    call = {"model": "any", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    assert client.completions.create(**call, logprobs=1).choices[0].text == " 5, 6,"
    with openai.OpenAI(base_url=client.base_url, api_key="any") as lenient:  # Its type has no null finish_reason.
        assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(**call, stream=True)) == " 5, 6,"


def test_openai_responses(real):
    client = openai_client(real)
    call = {"model": "any", "instructions": "Be brief.", "input": QUESTION, "temperature": 0}
    whole = client.responses.create(**call, max_output_tokens=12)
    assert "Paris" in whole.output_text
    deltas = client.responses.create(**call, max_output_tokens=12, stream=True)
    assert "".join(event.delta for event in deltas if event.type.endswith("output_text.delta")) == whole.output_text
    assert isinstance(client.responses.parse(**call, text_format=Capital).output_parsed, Capital)
    tools = {"tools": [tool(RESPONSES, "weather", city=CITY)], "tool_choice": {"type": "function", "name": "weather"}}
    with client.responses.stream(**call, **tools, parallel_tool_calls=False) as stream:
        [made] = stream.get_final_response().output
    assert json.loads(made.arguments)["city"] in CITY["enum"]


def test_anthropic_messages(real):
    client = anthropic_client(real)
    prompt = {"model": "claude-any", "system": "Be brief.", "messages": [user(QUESTION)]}
    call = {**prompt, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**call, max_tokens=12)
    assert "Paris" in whole.content[0].text
    with client.messages.stream(**call, max_tokens=12) as stream:
        assert stream.get_final_text() == whole.content[0].text
    counted = client.messages.count_tokens(**prompt).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert isinstance(client.messages.parse(**call, max_tokens=40, output_format=Capital).parsed_output, Capital)
    assert [model.id for model in client.models.list()] == [whole.model]


def test_anthropic_tools(real):
    client = anthropic_client(real)
    messages = [user("What is the weather in Oslo?")]
    call = {"model": "any", "messages": messages, "tools": [tool(MESSAGES, "weather", city=CITY)]}
    forced = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**call, **forced, max_tokens=60)
    with client.messages.stream(**call, **forced, max_tokens=60) as stream:
        assert stream.get_final_message().content[0].input == whole.content[0].input
    assert (whole.stop_reason, whole.content[0].name) == ("tool_use", "weather")
    assert whole.content[0].input["city"] in CITY["enum"]
    result = {"type": "tool_result", "tool_use_id": whole.content[0].id, "content": "It rains."}
    messages += [{"role": "assistant", "content": whole.content}, user([result])]
    assert client.messages.create(**call, max_tokens=4).usage.output_tokens > 0


def test_errors_raise_the_sdks_own_exceptions(real):
    call = {"model": "any", "messages": [user("word " * 2000)], "max_tokens": 10, "stream": True}
    with pytest.raises(openai.BadRequestError) as refused:
        openai_client(real).chat.completions.create(**call)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic_client(real).messages.create(**call)


def test_the_sdks_assemble_reasoning_text_and_calls(server):
    """The real model does not reason, so the scripted one stands in."""
    script = "Hm.\n</think>\n\nLooking.\n\n" + xml_call("weather", city="Oslo")

    def call(path):
        return {
            "model": "any",
            "tools": [tool(path, "weather", city=CITY)],
            "extra_body": {"seed": server.script(script)},
        }

    client = openai_client(server)
    with client.responses.stream(**call(RESPONSES), input="Hi", reasoning={"summary": "auto"}) as stream:
        thought, text, made = stream.get_final_response().output
    assert (thought.summary[0].text, text.content[0].text, made.name) == ("Hm.", "Looking.", "weather")
    with client.chat.completions.stream(**call(CHAT), messages=[user("Hi")]) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("Hm.", "Looking.", 1)
    thinking = {"thinking": {"type": "adaptive"}, "max_tokens": 200, "messages": [user("Hi")]}
    with anthropic_client(server).messages.stream(**call(MESSAGES), **thinking) as stream:
        thought, text, made = stream.get_final_message().content
    assert (thought.thinking, text.text, made.input) == ("Hm.", "Looking.", {"city": "Oslo"})
