"""What a client may ask the server to leave out of its history."""

import pytest

from .harness import MESSAGES, RESPONSES, user


@pytest.fixture(scope="module")
def small(start_scripted):
    with start_scripted(context=2048) as running:
        yield running


def assistant(content):
    return {"role": "assistant", "content": content}


def test_truncation_drops_the_oldest_turns_and_no_more(small):
    turns = [item for i in range(40) for item in (user(f"Question {i}. " + "x" * 100), assistant(f"Answer {i}."))]
    body = {"instructions": "Be brief.", "input": [*turns, user("Last")], "max_output_tokens": 200}
    assert small.post(RESPONSES, body).error(400)["code"] == "context_length_exceeded"
    prompt = small.prompt(RESPONSES, **body, truncation="auto")
    kept = 2 * prompt.count("Question") + 1
    assert prompt == small.prompt(RESPONSES, **{**body, "input": body["input"][-kept:]})
    assert 2048 - 400 < small.say(RESPONSES, "", **body, truncation="auto")["usage"]["input_tokens"] <= 2048 - 200
    short = {**body, "input": body["input"][-5:]}
    assert small.prompt(RESPONSES, **short, truncation="auto") == small.prompt(RESPONSES, **short)


def test_truncation_keeps_the_question_and_each_result_with_its_call(small):
    items = [user("The task.")]
    for i in range(40):
        items.append({"type": "function_call", "call_id": str(i), "name": f"step{i}", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": str(i), "output": "x" * 100})
    prompt = small.prompt(RESPONSES, input=items, truncation="auto")
    assert ("The task." in prompt, "step0" in prompt, "step39" in prompt) == (True, False, True)
    assert prompt.count("<function=") == prompt.count("<tool_response>")
    error = small.post(RESPONSES, {"input": "x" * 300_000, "truncation": "auto"}).error(400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "truncation")


def agent_turn(tools):
    messages = [user("Go")]
    for i, name in enumerate(tools):
        messages.append(assistant([{"type": "tool_use", "id": str(i), "name": name, "input": {"a": f"input{i}"}}]))
        messages.append(user([{"type": "tool_result", "tool_use_id": str(i), "content": f"result{i} " * 20}]))
    return messages


@pytest.mark.parametrize(
    ("edit", "results", "inputs"),
    [
        ({"trigger": None}, "01234", "01234"),
        ({}, "234", "01234"),
        ({"trigger": {"type": "tool_uses", "value": 5}}, "01234", "01234"),
        ({"trigger": {"type": "input_tokens", "value": 500}, "keep": {"type": "tool_uses", "value": 1}}, "4", "01234"),
        ({"exclude_tools": ["g"]}, "1234", "01234"),
        ({"clear_tool_inputs": True}, "234", "234"),
        ({"clear_tool_inputs": ["g"]}, "234", "0234"),
        ({"clear_at_least": {"type": "input_tokens", "value": 1000}}, "01234", "01234"),
    ],
)
def test_old_tool_results_are_cleared(server, edit, results, inputs):
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 4}, **edit}
    prompt = server.prompt(MESSAGES, messages=agent_turn("fgfff"), context_management={"edits": [edit]})
    assert ["".join(i for i in "01234" if word + i in prompt) for word in ("result", "input")] == [results, inputs]


def test_old_thoughts_are_cleared(start_scripted, tmp_path):
    template = tmp_path / "remembering.jinja"
    template.write_text("{% for m in messages %}{{ m.reasoning_content | default('') }}{{ m.content }}{% endfor %}")
    turns = [m for i in "123" for m in (user("q"), assistant([{"type": "thinking", "thinking": i}]))]
    items = [m for i in "123" for m in (user("q"), {"type": "reasoning", "summary": [{"text": i}]})]
    with start_scripted(template=template) as server:
        for keep, prompt in [("all", "q1q2q3q"), ({"type": "thinking_turns", "value": 2}, "qq2q3q"), (None, "qqq3q")]:
            edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
            assert server.prompt(MESSAGES, messages=[*turns, user("q")], context_management=edits) == prompt
        assert server.prompt(RESPONSES, input=items, reasoning={"context": "current_turn"}) == "qqq3"
        assert server.prompt(RESPONSES, input=[*items, user("q")], reasoning={"context": "current_turn"}) == "qqqq"


def test_a_note_may_expire_and_a_summary_replaces_what_it_covers(server):
    note = {"role": "system", "content": "Only now.", "clear_at": "next_user_message"}
    assert "Only now." in server.prompt(MESSAGES, messages=[user("One"), note])
    assert "Only now." not in server.prompt(MESSAGES, messages=[user("One"), note, assistant("Yes"), user("Two")])
    summary = assistant([{"type": "compaction", "content": "So far."}])
    prompt = server.prompt(MESSAGES, system="Rules.", messages=[user("Old"), summary, user("New")])
    assert prompt == server.prompt(MESSAGES, system="Rules.", messages=[user("So far."), user("New")])
