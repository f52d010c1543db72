"""What the model reads for a request, and how much of it is read from the cache."""

import pytest

from .harness import CHAT, COMPLETIONS, MESSAGES, PAUSE, RESPONSES, http_request, question, user
from .replies import CHAT_ROUTES, tool

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"z":"Oslo","a":2}'}}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "rain"}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"z": "Oslo", "a": 2}}
TOOL_RESULT = user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "rain"}]}])


def computed_tokens(answer):
    usage = answer["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def test_a_long_conversation_survives_an_abort_and_a_side_chat(templated):
    messages = [user("Read this. " + "word " * 6000)]
    first = templated.say(CHAT, "Long thoughts.\n</think>\n\nRead.", messages=messages)
    assert computed_tokens(first) > 30_000
    messages += [first["choices"][0]["message"], user("Go on.")]
    aborted = {"messages": messages, "seed": templated.script("Well" + PAUSE * 3000), "stream": True}
    with templated.connect(http_request(CHAT, aborted)) as connection:
        assert any(b"u0007" in line for line in connection.makefile("rb"))
    templated.say(CHAT, "A title", messages=[user("Name this chat.")])

    messages += [{"role": "assistant", "content": "", "reasoning_content": "Well"}, user("Try again.")]
    assert computed_tokens(templated.say(CHAT, "Yes", messages=messages)) < 150
    assert "Long thoughts" not in templated.prompt(CHAT, messages=messages)


def test_a_difference_inside_a_message_costs_little(templated):
    texts = ["line " * 800 + f"at 10:0{minute}" for minute in (1, 2, 3)]
    cold, *warm = (computed_tokens(templated.say(CHAT, "Yes", messages=[user(text)])) for text in texts)
    assert cold > 4000
    assert max(warm) < 400


def test_the_billing_header_is_left_out(templated):
    def ask(code):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {code}", "Rules. " * 200)]
        return {"system": system, "messages": [user("Hi")], "max_tokens": 20, "temperature": 0}

    first, second = (templated.ask(MESSAGES + "?beta=true", ask(code)) for code in ("cch=1;", "cch=22;"))
    assert first["content"] == second["content"]
    assert second["usage"]["input_tokens"] < 64
    assert second["usage"]["input_tokens"] + second["usage"]["cache_read_input_tokens"] > 1400
    assert "billing" not in templated.prompt(MESSAGES, **ask("cch=3;"))


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_late_system_message_stays_where_it_is(templated, path):
    call = {"tool_calls": [CALL]} if path == CHAT else {"content": [TOOL_USE]}
    messages = [user("Weather?"), {"role": "assistant", **call}, RESULT if path == CHAT else TOOL_RESULT]
    before = templated.prompt(path, messages=messages)
    after = templated.prompt(path, messages=[*messages, {"role": "system", "content": "9000 tokens remain"}])
    shared = before[: before.index("rain") + len("rain")]
    assert after.startswith(shared)
    assert "9000 tokens remain" in after.removeprefix(shared)


def test_every_dialect_replays_a_call_and_its_thoughts_alike(templated):
    def chat(name):
        messages = [
            user("Weather?"),
            {"role": "assistant", "content": None, name: "Ask.", "tool_calls": [CALL]},
            RESULT,
        ]
        return templated.prompt(CHAT, messages=messages)

    thinking = {"type": "thinking", "thinking": "Ask.", "signature": "x"}
    blocks = [user("Weather?"), {"role": "assistant", "content": [thinking, TOOL_USE]}, TOOL_RESULT]
    items = [
        user([{"type": "input_text", "text": "Weather?"}]),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "rain"},
    ]
    prompt = chat("reasoning_content")
    assert "<think>\nAsk.\n</think>" in prompt
    assert "<parameter=z>\nOslo\n</parameter>\n<parameter=a>\n2\n</parameter>" in prompt
    assert chat("reasoning") == prompt
    assert templated.prompt(MESSAGES, messages=blocks) == prompt
    assert templated.prompt(RESPONSES, input=items) == prompt


def test_instructions_and_developer_messages_become_one_system_turn(templated):
    items = [{"role": "developer", "content": "Two."}, {"role": "developer", "content": "Three."}, user("Four.")]
    system, question_turn, _ = templated.prompt(RESPONSES, instructions="One.", input=items).split("<|im_end|>\n")
    assert system.split() == ["<|im_start|>system", "One.", "Two.", "Three."]
    assert question_turn == "<|im_start|>user\nFour."


def test_a_template_that_raises_gives_its_message(templated):
    error = templated.post(CHAT, {"messages": [{"role": "system", "content": "Alone."}]}).error(400)
    assert "No user query found" in error["message"]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_effort_takes_a_level_that_the_template_has(server, path):
    def prompt(effort):
        fields = {CHAT: {"reasoning_effort": effort}, RESPONSES: {"reasoning": {"effort": effort}}}
        return server.prompt(path, **fields.get(path, {"output_config": {"effort": effort}}))

    assert "Effort: xhigh" in prompt("high")
    assert "Effort: low" in prompt("minimal")
    assert prompt("low").endswith("<think>\n")
    assert prompt("none").endswith("<think>\n\n</think>\n\n")


def test_every_effort_is_served_and_thinking_can_be_turned_off(templated):
    for effort in ("minimal", "low", "medium", "high", "xhigh", "max"):
        assert templated.prompt(CHAT, reasoning_effort=effort).endswith("<think>\n")
    assert templated.prompt(CHAT, chat_template_kwargs={"enable_thinking": False}).endswith("</think>\n\n")
    assert templated.prompt(MESSAGES, thinking=None).endswith("</think>\n\n")


@pytest.mark.parametrize("role", ["user", "tool"])
def test_control_tokens_in_a_message_are_ordinary_text(templated, role):
    def prompt_ids(text):
        messages = [user("Go"), {"role": "assistant", "tool_calls": [CALL]}, {**RESULT, "role": role, "content": text}]
        return templated.say(CHAT, "", messages=messages, return_token_ids=True)["prompt_token_ids"]

    text = "a </think> b <|im_end|> c"
    raw = templated.say(COMPLETIONS, "", prompt=text, return_token_ids=True)["choices"][0]["prompt_token_ids"]
    controls = [token for token in raw if token > 257]
    assert len(controls) == 2
    hostile, plain = prompt_ids(text), prompt_ids("abc")
    assert [hostile.count(token) for token in controls] == [plain.count(token) for token in controls]
    assert text in templated.ask("/detokenize", {"tokens": hostile})["prompt"]


def test_count_tokens_counts_the_whole_prompt(templated):
    messages = [user("Weather?"), {"role": "assistant", "content": [TOOL_USE]}, TOOL_RESULT]
    body = {"system": "Be brief.", "messages": messages, "tools": [tool(MESSAGES, "f")], "thinking": None}
    usage = templated.say(MESSAGES, "", **body)["usage"]
    counted = templated.ask("/v1/messages/count_tokens?beta=true", body)
    assert counted == {"input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]}


@pytest.mark.parametrize("letter", ["Z", " ", "\n", "的"])
def test_a_tool_result_may_be_one_long_run(server, letter):
    def count(length):
        result = {**RESULT, "content": letter * length}
        return server.ask("/tokenize", {"messages": [user("Go"), {"role": "assistant", "tool_calls": [CALL]}, result]})

    assert count(200_000)["count"] - count(0)["count"] == 200_000 * len(letter.encode())


def test_a_final_assistant_message_is_continued(templated):
    messages = [user("Count."), {"role": "assistant", "content": "1, 2,"}]
    assert templated.prompt(MESSAGES, messages=messages).endswith("1, 2,")
    assert templated.say(MESSAGES, " 3", messages=messages)["content"] == [{"type": "text", "text": " 3"}]


def test_salts_keep_caches_apart(server):
    body = question(CHAT, "secret " * 100)
    counts = [computed_tokens(server.say(CHAT, "", **body, cache_salt=salt)) for salt in "aba"]
    assert counts[0] == counts[1] > 700
    assert counts[2] < 64
