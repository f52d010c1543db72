"""Constraints in run, batch and the Python package. tests/python/server has the server's."""

import json
import re

import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from lockstep import LLM, SamplingParams, StructuredOutputsParams

MODEL = TINY_MODELS / "qwen3.5-trained"
FLAGS = [MODEL, "--device", "cpu", "--threads", 1, "--context", 1024]
SCHEMA = {"enum": ["é", None]}
GRAMMAR = '# A pair.\nroot ::= "é(" item "," item ")"\nitem ::= [a-c]\n'
ONE_PROPERTY = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
CASES = [
    (
        {"json": ONE_PROPERTY, "disable_additional_properties": True},
        ["--strict", "--schema", json.dumps(ONE_PROPERTY)],
        r'\{\s*"a"\s*:\s*null\s*\}',
    ),
    ({"json": SCHEMA}, ["--schema", json.dumps(SCHEMA)], r'"(é|\\u00[eE]9)"|null'),
    ({"regex": r"\d{3} "}, ["--regex", r"\d{3} "], r"\d{3} "),
    ({"choice": ["yes", "no, never"]}, ["--choice", "yes", "--choice", "no, never"], "yes|no, never"),
    ({"grammar": GRAMMAR}, ["--grammar", GRAMMAR], r"é\([a-c],[a-c]\)"),
]


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, device="cpu", threads=1, max_model_len=1024, quiet=True) as loaded:
        yield loaded


def run(*flags):
    return json.loads(run_lockstep("run", *FLAGS, "--raw", "The otter", "--seed", 1, "--json", *flags).stdout)


@pytest.mark.parametrize(("constraint", "flags", "allowed"), CASES)
def test_every_front_gives_the_same_constrained_reply(llm, constraint, flags, allowed):
    reply = run(*flags)
    assert re.fullmatch(allowed, reply["text"]) and reply["finish_reason"] == "stop"
    for given in (constraint, StructuredOutputsParams(**constraint)):
        [result] = llm.generate("The otter", SamplingParams(seed=1, max_tokens=250, structured_outputs=given))
        assert result.outputs[0].token_ids == reply["ids"]
    line = json.dumps({"prompt": "The otter", "seed": 1, "max_tokens": 250, "structured_outputs": constraint})
    record = json.loads(run_lockstep("batch", *FLAGS, "-", input=line).stdout)
    assert record["response"]["body"]["choices"][0]["text"] == reply["text"]


def test_run_can_ask_for_any_object():
    assert run("--json-object", "-n", 1)["text"].startswith("{")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("flag", "text"), [("--schema", json.dumps(SCHEMA, indent=1, ensure_ascii=False)), ("--grammar", GRAMMAR)]
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, flag, text, encoding):
    (tmp_path / "saved").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert run(flag, tmp_path / "saved") == run(flag, text)


@pytest.mark.parametrize(
    ("flags", "named", "exit_code"),
    [
        (["--regex", "a", "--json-object"], "only one", 2),
        (["--regex", "(a"], "the regular expression", 2),
        (["--schema", "absent.json"], "absent.json", 1),
        (["--schema", '{"type": }'], "--schema: invalid JSON", 1),
        (["--choice", "a", "--ignore-eos"], "ignore_eos", 2),
    ],
)
def test_a_wrong_constraint_is_named(flags, named, exit_code):
    assert named in error_message("run", *FLAGS, "Hi", *flags, exit_code=exit_code)


def test_the_package_refuses_two_constraints(llm):
    for params in (
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="a", choice=["a"])),
        SamplingParams(json_schema={}, structured_outputs=StructuredOutputsParams(regex="a")),
    ):
        with pytest.raises(ValueError, match="only one|cannot be combined"):
            llm.generate("a", params)


def test_strict_reaches_the_grammar_from_the_package_and_from_batch(llm):
    schema = {
        "type": "object",
        "properties": {"day": {"enum": [3]}},
        "required": ["day"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    prefill = '<tool_call>\n{"name": "f", "arguments": {"day": 4'
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]
    body = {"messages": messages, "tools": tools, "continue_final_message": True}
    with pytest.raises(ValueError, match="prefill"):
        llm.chat(**body)
    result = run_lockstep("batch", *FLAGS, "-", input=json.dumps(body), check=False)
    assert "prefill" in json.loads(result.stdout)["error"]["message"]
