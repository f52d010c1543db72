"""Whatever spells an option's name again agrees with its table, and the table is right about what changes a bit."""

import dataclasses
import inspect
import json
import re
import subprocess
import typing

import pytest
from conftest import PROGRAM, ROOT, TINY_MODELS, run_lockstep
from lockstep import LLM, SamplingParams
from lockstep.llm import VLLM_NAMES
from model_files import copy_folder, update_json

MODEL = TINY_MODELS / "qwen3.5"
PYTHON_NAMES = {ours: theirs for theirs, ours in VLLM_NAMES.items()}
USUAL = {"device": "cpu", "threads": 1, "context": 256}
# For each row of the tables, a value other than the usual one.
CHANGES = {
    "device": "reference",
    "threads": 2,
    "instruction_set": "portable",
    "context": 128,
    "max_sequences": 3,
    "kv_cache_bits": 8,
    "activation_bits": 8,
    "memory_limit": 200_000_000,
    "pinned_limit": 1,
    "pipeline_parallel_size": 3,
    "twin_format": "q8_0",
    "twin_layers": 1,
    "speculation": "off",
    "draft_length": 2,
    "step_rows": 16,
    "host_cache": 0,
    "cache_folder": "cache",
    "cache_folder_limit": 1_000_000,
    "prefix_cache": False,
    "graphs": False,
    "chat_template": "{{ messages[0].content }}",
    "enable_lora": True,
    "max_loras": 2,
    "max_lora_rank": 8,
    "images": False,
    "mmproj": str(ROOT / "tests/fixtures/vision/mmproj-qwen3-vl.gguf"),
    "max_image_tokens": 9,
    "logprobs_mode": "processed_logprobs",
    "return_sampling_mask": True,
    "enable_return_routed_experts": True,
}
# `run` has nowhere to show what these return.
SERVING_ONLY = ("return_sampling_mask", "enable_return_routed_experts")
IMAGE_OPTIONS = ("images", "mmproj", "max_image_tokens")
SAMPLING_CHANGES = {
    "temperature": 0.25,
    "top_k": 2,
    "top_p": 0.125,
    "min_p": 0.875,
    "repetition_penalty": 0.125,
    "frequency_penalty": -20,
    "presence_penalty": -20,
}


@pytest.fixture(scope="module")
def tables():
    return json.loads(subprocess.check_output([PROGRAM.with_name("option_tables")]))


def test_every_row_has_a_value_to_try(tables):
    assert (set(CHANGES), set(SAMPLING_CHANGES)) == (set(tables["loading"]), set(tables["sampling"]))


def test_the_cpp_header_has_no_option_that_the_table_lacks(tables):
    body = (ROOT / "include/lockstep/llm.h").read_text().split("LlmOptions {\n")[1].split("\n};")[0]
    assert set(re.findall(r"^  \S+ (\w+)(?: = .*?)?;", body, re.MULTILINE)) == set(tables["loading"])


def test_python_has_the_tables_names_choices_and_defaults(tables):
    parameters = {VLLM_NAMES.get(name, name): one for name, one in inspect.signature(LLM).parameters.items()}
    assert set(parameters) == {"model", "quiet", "seed", "vllm_arguments", *tables["loading"]}
    for name, row in tables["loading"].items():
        default, annotation = parameters[name].default, parameters[name].annotation
        assert default is None or default == row["default"], name
        kinds = (annotation, *typing.get_args(annotation))
        choices = next((typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is typing.Literal), ())
        assert [str(choice) for choice in choices] == row["choices"], name
        assert row["flag_default"] in ("", str(row["default"])), name
    defaults = dataclasses.asdict(SamplingParams())
    assert [name for name in tables["sampling"] if defaults.get(name, "absent") is not None] == []


def test_the_manual_lists_every_option_under_all_its_names(tables):
    manual = (ROOT / "docs/reference/libraries.md").read_text()
    rows = [
        f"| `{PYTHON_NAMES.get(name, name)}` | `{name}` | `{row['flag']}` |" for name, row in tables["loading"].items()
    ]
    assert [entry for entry in [*rows, *(f"`{name}`" for name in tables["sampling"])] if entry not in manual] == []


def library_outcome(model, options):
    with LLM(model, quiet=True, **{PYTHON_NAMES.get(name, name): value for name, value in options.items()}) as llm:
        params = SamplingParams(max_tokens=8, seed=1, temperature=0.9, ignore_eos=True)
        reply = llm.chat([{"role": "user", "content": "Why is the sky blue?"}], params)[0].outputs[0]
        return llm.fingerprint, reply.token_logprobs


def command_line_fingerprint(model, options, tables, folder):
    flags = []
    for name, value in options.items():
        if name == "chat_template":
            (folder / "chat.jinja").write_text(value)
            value = folder / "chat.jinja"
        flags += [tables["loading"][name]["flag"]] + ([] if isinstance(value, bool) else [value])
    return json.loads(run_lockstep("run", model, "--ids", 5, "-n", 1, "--json", *flags).stdout)["fingerprint"]


def assert_effect(model, usual, name, changes_bits, tables, folder):
    changed = {**usual, name: CHANGES[name]}
    (old_fingerprint, old_reply), (fingerprint, reply) = library_outcome(model, usual), library_outcome(model, changed)
    assert (fingerprint != old_fingerprint, reply != old_reply) == (changes_bits, changes_bits)
    assert name in SERVING_ONLY or command_line_fingerprint(model, changed, tables, folder) == fingerprint


@pytest.mark.parametrize("name", [name for name in CHANGES if name not in ("activation_bits", *IMAGE_OPTIONS)])
def test_an_option_changes_the_fingerprint_and_the_reply_only_if_the_table_says_so(tables, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, usual = MODEL, USUAL
    if name == "enable_return_routed_experts":
        model = TINY_MODELS / "qwen3.5-moe"
    if name.startswith("twin_"):
        model = TINY_MODELS / "qwen3" / "config.json"
        usual = {**USUAL, "twin_format": "bf16", "chat_template": CHANGES["chat_template"]}
    assert_effect(model, usual, name, tables["loading"][name]["changes_bits"], tables, tmp_path)


@pytest.mark.parametrize("name", IMAGE_OPTIONS)
def test_an_image_option_changes_the_fingerprint_but_no_reply_to_text(tables, name, tmp_path):
    model, changed = ROOT / "tests/fixtures/vision/qwen3-vl", {**USUAL, name: CHANGES[name]}
    (old_fingerprint, old_reply), (fingerprint, reply) = library_outcome(model, USUAL), library_outcome(model, changed)
    assert (fingerprint != old_fingerprint, reply) == (True, old_reply)
    assert command_line_fingerprint(model, changed, tables, tmp_path) == fingerprint


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["activation_bits", "instruction_set", "graphs", "host_cache", "step_rows"])
def test_the_table_is_right_about_a_gpu_too(tables, name, tmp_path):
    usual = {**USUAL, "device": "cuda", "memory_limit": 2**31, "activation_bits": 16}
    changes_bits = tables["loading"][name]["changes_bits"]
    assert_effect(TINY_MODELS / "fp8-blocks", usual, name, changes_bits, tables, tmp_path)


@pytest.mark.gpu
def test_the_table_knows_what_the_instruction_set_does_to_quantized_activations(tables):
    usual = {**USUAL, "device": "cuda", "memory_limit": 2**31, "activation_bits": 8}
    best, _ = library_outcome(TINY_MODELS / "fp8-blocks", usual)
    portable, _ = library_outcome(TINY_MODELS / "fp8-blocks", {**usual, "instruction_set": "portable"})
    # They differ on a card with wgmma, whose FP8 sums round differently from those of mma.sync.
    assert best == portable or tables["loading"]["instruction_set"]["changes_quantized_bits"]


@pytest.mark.parametrize(("name", "value"), SAMPLING_CHANGES.items())
def test_a_sampling_option_means_the_same_as_a_flag_a_parameter_and_a_published_default(name, value, tmp_path):
    def run(model, *flags):
        fixed = ["--ids", "5,6,7", "-n", 16, "--seed", 1, "--ignore-eos", "--json", "--device", "cpu", "--threads", 1]
        return json.loads(run_lockstep("run", model, *fixed, *flags).stdout)["ids"]

    expected = run(MODEL, "--" + name.replace("_", "-"), value)
    assert expected != run(MODEL)
    with LLM(MODEL, device="cpu", threads=1, quiet=True) as llm:
        params = SamplingParams(max_tokens=16, seed=1, ignore_eos=True, **{name: value})
        assert llm.generate([5, 6, 7], params)[0].outputs[0].token_ids == expected
    folder = copy_folder(MODEL.name, tmp_path)
    update_json(folder / "generation_config.json", {name: value})
    assert run(folder) == expected
    assert json.loads(run_lockstep("info", folder, "--json", "--device", "cpu").stdout)["generation"][name] == value
