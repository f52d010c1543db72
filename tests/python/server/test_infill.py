import pytest

from .harness import COMPLETIONS, question

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (QWEN, "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]):[PREFIX]def f("),
    ],
)
def test_the_models_own_markers_frame_the_gap(start_scripted, controls, expected):
    with start_scripted(controls=controls) as server:
        assert server.prompt(COMPLETIONS, prompt="def f(", suffix="):") == expected
        reply = server.say(COMPLETIONS, f"a, b{controls[-1]}the next file", prompt="def f(", suffix="):")
        assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("a, b", "stop")
        quoting = server.say(COMPLETIONS, "", prompt=controls[0], suffix="x", return_token_ids=True)
        assert quoting["choices"][0]["prompt_token_ids"].count(server.tokenizer.token_to_id(controls[0])) == 1
        for body, cause in [({"echo": True}, "echo"), ({"prompt": [1, 2]}, "token ids")]:
            assert cause in server.post(COMPLETIONS, {"prompt": "a", "suffix": "b", **body}).error(400)["message"]


def test_a_model_without_markers_refuses_a_suffix(server):
    error = server.post(COMPLETIONS, {**question(COMPLETIONS), "suffix": "):"}).error(400)
    assert error["param"] == "suffix" and "fill-in-the-middle" in error["message"]
