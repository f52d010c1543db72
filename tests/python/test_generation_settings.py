"""The publisher's generation settings are obeyed by every front, or refused by name."""

import json
from itertools import pairwise

import gguf
import pytest
from conftest import error_message, run_lockstep
from lockstep import LLM, SamplingParams
from model_files import FIXTURES, IDS, copy_folder, rewrite_gguf, update_json

NAME = "qwen3.5-trained"
PROMPT = [5, 6, 7]
OPTIONS = ["--device", "cpu", "--threads", 1, "--context", 256]


def with_settings(tmp_path, **settings):
    folder = copy_folder(NAME, tmp_path)
    update_json(folder / "generation_config.json", settings)
    return folder


def reply(model, *flags):
    flags = ["--ids", ",".join(map(str, PROMPT)), "--temperature", 0, "--ignore-eos", "--json", *(flags or ["-n", 24])]
    return json.loads(run_lockstep("run", model, *OPTIONS, *flags).stdout)["ids"]


def complete(model, **fields):
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24, "return_token_ids": True, **fields}
    record = json.loads(run_lockstep("batch", model, *OPTIONS, "-", input=json.dumps(body)).stdout)
    return record["response"]["body"]["choices"][0]


def defaults(model):
    return json.loads(run_lockstep("info", model, "--device", "cpu", "--json").stdout)["generation"]


@pytest.fixture(scope="module")
def free():
    return reply(FIXTURES / NAME)


def test_suppressed_tokens_are_never_drawn_whatever_the_front_or_the_bias(tmp_path, free):
    model = with_settings(tmp_path, suppress_tokens=[free[0], 1 << 20])
    ids = reply(model)
    assert free[0] not in ids
    assert complete(model, logit_bias={str(free[0]): 100}, ignore_eos=True)["token_ids"] == ids
    with LLM(model, device="cpu", threads=1, max_model_len=256, quiet=True) as llm:
        settings = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
        assert llm.generate([PROMPT], settings)[0].outputs[0].token_ids == ids


def test_logprobs_stay_those_of_the_models_own_logits(tmp_path, free):
    models = [FIXTURES / NAME, with_settings(tmp_path, suppress_tokens=[free[0]])]
    plain, suppressed = (complete(model, logprobs=5, max_tokens=1)["logprobs"] for model in models)
    assert plain["top_logprobs"] == suppressed["top_logprobs"] and plain["tokens"] != suppressed["tokens"]


def test_a_bad_word_loses_only_its_last_token_and_may_start_in_the_prompt(tmp_path, free):
    model = with_settings(tmp_path / "reply", bad_words_ids=[free[3:5], [8, free[0]]])
    ids = reply(model)
    assert ids[:4] == free[:4] and tuple(free[3:5]) not in pairwise(ids)
    assert reply(model, "-n", 24, "--speculation", "mtp", "--draft-length", 4) == ids
    assert reply(with_settings(tmp_path / "prompt", bad_words_ids=[[*PROMPT, free[0]]]))[0] != free[0]


def test_a_bad_word_of_one_token_is_suppressed_unless_it_ends_the_reply(tmp_path):
    assert defaults(with_settings(tmp_path, bad_words_ids=[[9], [2]])) == {"stop_tokens": [2], "suppress_tokens": [9]}


def test_penalties_and_the_length_are_defaults_that_a_request_can_replace(tmp_path, free):
    model = with_settings(tmp_path, presence_penalty=50, max_new_tokens=20)
    ids = reply(model, "--seed", 1)
    assert len(set(free[:20])) < len(set(ids)) == len(ids) == 20
    assert complete(model, presence_penalty=0, ignore_eos=True)["token_ids"] == free


def test_generation_settings_in_the_config_yield_to_the_generation_config(tmp_path):
    folder = with_settings(tmp_path, temperature=0.5)
    update_json(folder / "config.json", {"temperature": 2, "suppress_tokens": [9], "top_k": 50, "do_sample": False})
    assert defaults(folder) == {"stop_tokens": [2], "temperature": 0.5, "suppress_tokens": [9]}


def test_quantize_carries_every_setting(tmp_path, free):
    settings = {"suppress_tokens": [free[1]], "bad_words_ids": [[7, free[0]]], "eos_token_id": [2, 3, 4, 8, 9]}
    folder = with_settings(tmp_path, **settings, max_new_tokens=30, frequency_penalty=0.1, top_k=7, do_sample=False)
    run_lockstep("quantize", folder, "--format", "f32", "-o", tmp_path / "once.gguf")
    run_lockstep("quantize", tmp_path / "once.gguf", "--format", "f32", "-o", tmp_path / "m.gguf")
    assert defaults(tmp_path / "m.gguf") == defaults(folder)
    assert len(defaults(folder)) == 7
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.suppress_tokens"].contents() == [free[1]]
    assert reply(tmp_path / "m.gguf") == reply(folder)


def test_a_gguf_files_suppressed_tokens_are_never_drawn(tmp_path):
    first = reply(FIXTURES / "qwen3.gguf")[0]
    model = rewrite_gguf("qwen3.gguf", tmp_path / "m.gguf", changed={"tokenizer.ggml.suppress_tokens": [first]})
    assert first not in reply(model)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("begin_suppress_tokens", [5]),
        ("min_new_tokens", 8),
        ("min_length", 8),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("num_beams", 4),
        ("sequence_bias", [[[5], 1.0]]),
        ("forced_eos_token_id", 2),
        ("stop_strings", ["END"]),
        ("watermarking_config", {"bias": 2.0}),
        ("bad_words_ids", [5]),
        ("bad_words_ids", [[5, 1 << 20]]),
        ("a_key_from_next_year", 1),
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_setting_that_is_not_obeyed_is_refused_by_name(tmp_path, file, key, value):
    folder = copy_folder(NAME, tmp_path)
    update_json(folder / file, {key: value})
    assert f'"{key}"' in error_message("score", folder, *IDS)


def test_settings_that_are_switched_off_or_change_no_token_are_accepted(tmp_path):
    settings = {
        "num_beams": 1,
        "typical_p": 1.0,
        "begin_suppress_tokens": [],
        "sequence_bias": None,
        "max_length": 4096,
    }
    folder = with_settings(tmp_path, **settings, length_penalty=2.0, cache_implementation="hybrid", bos_token_id=1)
    assert defaults(folder) == defaults(FIXTURES / NAME)


@pytest.mark.parametrize(
    ("key", "value"), [("mirostat", 2), ("xtc_probability", 0.5), ("penalty_last_n", 64), ("sequence", "top_k")]
)
def test_a_gguf_sampler_that_we_lack_is_refused_by_name_unless_it_is_off(tmp_path, key, value):
    off = {"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "penalty_last_n": -1, "penalty_repeat": 1.5}
    keys = {f"general.sampling.{name}": setting for name, setting in off.items()}
    assert defaults(rewrite_gguf("qwen3.gguf", tmp_path / "off.gguf", changed=keys))["repetition_penalty"] == 1.5
    model = rewrite_gguf("qwen3.gguf", tmp_path / "on.gguf", changed=keys | {f"general.sampling.{key}": value})
    assert f"general.sampling.{key}" in error_message("score", model, *IDS)
