"""Whatever a random model writes under a random schema is valid, and the same streamed or whole, drafted or not."""

import json
import random
from collections import Counter

import pytest

from .harness import CHAT, parse_events, spell, user
from .random_schemas import faults, random_schema
from .replies import read_reply

# A template is taken to have the call syntax whose sign it holds.
SIGNS = {
    "json": "<tool_call>",
    "xml": "<parameter=",
    "llama": '"parameters": dictionary',
    "glm": "<arg_key>",
    "kimi": "<|tool_call_argument_begin|>",
    "gemma": "<|tool_call>",
}
TEMPLATE = """SIGN{{ tools | tojson }}
{%- for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}
{{- '<think>' if enable_thinking else '<think></think>' }}"""
# What the model is made to say before chance takes over, for a call that nothing forces.
OPENINGS = {
    "json": "So.\n<tool_call>",
    "xml": "So.\n<tool_call>",
    "llama": '{"name": "first"',
    "glm": "So.\n<tool_call>",
    "kimi": "So.\n<|tool_calls_section_begin|>",
    "gemma": "So.\n<|tool_call>",
}
CONTROLS = ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_end|>"]
CONTROLS += ["<|tool_call_argument_begin|>", "<|tool_call>", "<tool_call|>", '<|"|>']
# Tokens that close something are favoured, so that most replies end.
CLOSERS = {'"': 4, "}": 3, "]": 3, ",": 3, '",': 2, '"}': 2, "\n</parameter>\n": 4, "</function>": 2, "</arg_value>": 4}
CLOSERS |= {">\n": 3, "</arg_key>": 4, '<|"|>': 4, ":": 2, "</tool_call>": 1.5, "<|im_end|>": 5, "</think>": 3}
PIECES = ['{"', '": ', "\n\n", "\\n", "\\u00", "true", "null", "None", "12", "0.", "e-", "é", "🦊", "```", "}\n", "[{"]
PIECES += ["<parameter=", "</parameter>", "<function=", "<arg_key>", "<arg_value>", *CLOSERS]
MODES = ["answer", "answer or call", "required", "named", "strict"]


def request_for(mode, family, chance):
    """The body, the answer's schema and each tool's."""
    answer = random_schema(chance, False) if mode.startswith("answer") else None
    tools = {} if mode == "answer" else {name: random_schema(chance, True) for name in ("first", "second")}
    messages = [user("Go")]
    body = {"messages": messages, "max_tokens": 300, "seed": chance.randrange(10**6), "temperature": 1}
    body |= {
        "chat_template_kwargs": {"enable_thinking": chance.random() < 0.3},
        "stop": chance.choice([None, ",", "}"]),
    }
    if answer is not None:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": answer, "strict": chance.random() < 0.3},
        }
    if tools:
        functions = [
            {"name": name, "parameters": schema, "strict": chance.random() < 0.5} for name, schema in tools.items()
        ]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    if mode == "strict":
        for function in functions:
            function["strict"] = True
        messages.append({"role": "assistant", "content": OPENINGS[family]})
        body |= {"continue_final_message": True, "stop": None}
    elif mode in ("required", "named"):
        body["tool_choice"] = "required" if mode == "required" else {"type": "function", "function": {"name": "first"}}
    return body, answer, tools


def bits(chunks):
    entries = (entry for chunk in chunks for choice in chunk["choices"] for entry in choice["logprobs"]["content"])
    return [(entry["token"], entry["logprob"]) for entry in entries]


def is_impossible(server, schema):
    """Such a tool takes any arguments, unless it is strict."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    return "meets it" in server.post(CHAT, {"messages": [user("Go")], "tools": tools, "max_tokens": 1}).text


def check_reply(server, reply, mode, answer, tools):
    found = []
    for name, arguments in reply.calls:
        if (broken := faults(tools[name], arguments)) and not is_impossible(server, tools[name]):
            found += broken
    if answer is not None and not reply.calls:
        found += faults(answer, reply.content)
    elif mode != "strict" and (reply.content or not reply.calls):
        found.append("the reply is not calls alone")
    return found


@pytest.mark.parametrize("family", SIGNS)
def test_a_reply_that_ends_is_valid(start_scripted, pytestconfig, tmp_path, family):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE.replace("SIGN", SIGNS[family]))
    vocabulary = {"pieces": PIECES, "controls": CONTROLS}
    count = pytestconfig.getoption("random_schemas")
    outcomes, failures = Counter(), []
    with (
        start_scripted(template, speculation=False, **vocabulary) as plain,
        start_scripted(template, draft_length=3, **vocabulary) as drafting,
    ):
        bias = {plain.tokenizer.token_to_id(spell(token)): weight for token, weight in CLOSERS.items()}
        for index in range(count):
            mode = MODES[index % len(MODES)]
            body, answer, tools = request_for(mode, family, random.Random(f"{family} {index}"))
            body |= {"logit_bias": bias, "logprobs": True}
            whole, streamed = plain.post(CHAT, body), drafting.post(CHAT, {**body, "stream": True})
            case = f"case {index} ({mode}): {json.dumps([answer, tools], ensure_ascii=False)}"
            if whole.status != 200:
                message = whole.error(400)["message"]
                assert json.dumps(message, ensure_ascii=False) in streamed.text, case
                # Chance makes schemas that no value fits. Any other error must be rare.
                outcomes["impossible" if "meets it" in message else "error"] += 1
                print(message, "in", case)
                continue
            reply, chunks = read_reply(CHAT, whole.json()), parse_events(streamed.text)
            assert (read_reply(CHAT, chunks), bits(chunks)) == (reply, bits([whole.json()])), case
            outcomes[reply.ending] += 1
            if reply.ending != "length" and (found := check_reply(plain, reply, mode, answer, tools)):
                written = "".join(token for token, _ in bits(chunks))
                failures.append(f"{case}\n  wrote {written!r}\n  read {reply}\n  {found[0]}")
        assert drafting.metrics()["accepted_draft_tokens_total"] > plain.metrics()["draft_tokens_total"] == 0
    print(outcomes)
    assert not failures, "\n".join(failures)
    assert outcomes["stop"] > 0.15 * count and outcomes["tool_calls"] > 0.35 * count, outcomes
    assert outcomes["error"] <= 0.005 * count and outcomes["impossible"] < 0.15 * count, outcomes
