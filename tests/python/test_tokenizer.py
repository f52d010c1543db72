"""`lockstep tokenize` against the tokenizers package."""

import json
import resource

import pytest
from conftest import ROOT, error_message, run_lockstep
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from vocabularies import (
    HINDI,
    PRE_TOKENIZERS,
    SAMPLES,
    THAI,
    byte_level,
    scrambled,
    sentencepiece,
    write_gguf,
    write_tiktoken,
)

MIXED = "".join(SAMPLES) + "<|im_start|>user\n <think> a</think><s></s> <|im_end" + scrambled(-1, 3000)


def our_ids(vocabulary, text, *flags):
    result = run_lockstep("tokenize", vocabulary, "--file", "-", "--keep-line-ends", *flags, input=text)
    return json.loads(result.stdout)


def write_json(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def both_files(folder, name):
    if name in PRE_TOKENIZERS:
        reference = byte_level(name)
        as_gguf = write_gguf(folder / "vocabulary.gguf", reference, "gpt2", pre=name)
    else:
        reference = sentencepiece(space_prefix=name == "llama")
        model = "gemma4" if name == "gemma4" else "llama"
        as_gguf = write_gguf(folder / "vocabulary.gguf", reference, model, space_prefix=name == "llama")
    return reference, [write_json(folder, reference), as_gguf]


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "llama", "gemma3", "gemma4"])
def test_each_family_from_both_formats(tmp_path, name):
    reference, files = both_files(tmp_path, name)
    for text in [MIXED, "", " leading and trailing ", "<s>word"]:
        expected = reference.encode(text).ids
        assert [our_ids(file, text) for file in files] == [expected, expected]


def test_the_text_tells_all_pre_tokenizers_apart():
    encodings = {tuple(byte_level(name).encode(MIXED, add_special_tokens=False).ids) for name in PRE_TOKENIZERS}
    assert len(encodings) == len(PRE_TOKENIZERS)


@pytest.mark.parametrize("name", ["llama-bpe", "llama"])
def test_no_special_adds_and_parses_no_control_token(tmp_path, name):
    reference, files = both_files(tmp_path, name)
    reference.encode_special_tokens = True
    expected = reference.encode(MIXED, add_special_tokens=False).ids
    assert reference.token_to_id("<s>") not in expected
    assert [our_ids(file, MIXED, "--no-special") for file in files] == [expected, expected]


STEPS = {
    "nfd": normalizers.NFD(),
    "nfkc": normalizers.NFKC(),
    "nfkd": normalizers.NFKD(),
    "lowercase": normalizers.Lowercase(),
    "strip": normalizers.Strip(),
    "replace": normalizers.Replace(Regex(" {2,}"), " "),
    "prefix-space": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "digits": pre_tokenizers.Digits(),
    "punctuation": pre_tokenizers.Punctuation(),
    "whitespace-split": pre_tokenizers.WhitespaceSplit(),
    "metaspace-always": pre_tokenizers.Metaspace(),
    "metaspace-first": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "metaspace-never": pre_tokenizers.Metaspace(prepend_scheme="never"),
} | {
    f"{behavior}-{invert}": pre_tokenizers.Split(Regex(r"[\s,.]"), behavior, invert)
    for behavior in ["removed", "merged_with_previous", "merged_with_next", "contiguous"]
    for invert in [False, True]
}


@pytest.mark.parametrize("name", STEPS)
def test_each_step_of_a_tokenizer_json(tmp_path, name):
    reference = byte_level("gpt-2") if name == "prefix-space" else sentencepiece()
    reference.normalizer = None
    setattr(
        reference, "normalizer" if isinstance(STEPS[name], normalizers.Normalizer) else "pre_tokenizer", STEPS[name]
    )
    assert our_ids(write_json(tmp_path, reference), MIXED) == reference.encode(MIXED).ids


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_options_of_added_tokens(tmp_path, option):
    reference = byte_level("qwen2")
    reference.add_tokens([AddedToken(text, **{"normalized": False, option: True}) for text in ["fox", "caf\u00e9"]])
    text = "a  fox \n foxes,fox. cafe\u0301 caf\u00e9s" + MIXED
    assert our_ids(write_json(tmp_path, reference), text) == reference.encode(text).ids


def test_a_tiktoken_vocabulary_and_its_gguf(tmp_path):
    config = json.loads((ROOT / "tests/fixtures/models/kimi-linear/config.json").read_text()) | {"vocab_size": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run_lockstep("twin", tmp_path / "config.json", "--format", "bf16", "-o", tmp_path / "kimi")
    reference = write_tiktoken(tmp_path / "kimi")
    run_lockstep("quantize", tmp_path / "kimi", "--format", "q8_0", "-o", tmp_path / "kimi.gguf")
    expected = reference.encode(MIXED, allowed_special="all")
    assert max(expected) >= len(reference.token_byte_values())
    assert [our_ids(tmp_path / name, MIXED) for name in ("kimi", "kimi.gguf")] == [expected, expected]


def test_real_vocabulary(real_model):
    reference = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    assert our_ids(real_model, MIXED) == reference.encode(MIXED).ids


def cpu_seconds(work):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    work()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.parametrize("character", ["Z", " ", "\n", "的"])
@pytest.mark.parametrize("name", ["qwen35", "llama"])
def test_long_runs_match_the_reference(tmp_path, name, character):
    reference, files = both_files(tmp_path, name)
    text = f"result: {character * 200_000} end"
    expected = reference.encode(text).ids
    assert len(expected) < 150_000, "the run must merge"
    assert [our_ids(file, text) for file in files] == [expected, expected]


@pytest.mark.parametrize("name", ["qwen35", "llama"])
def test_one_long_word_of_varied_letters_matches_the_reference(tmp_path, name):
    reference, files = both_files(tmp_path, name)
    text = "".join(filter(str.isalpha, scrambled(7, 60_000)))
    expected = reference.encode(text).ids
    assert len(text) > 100_000
    assert [our_ids(file, text) for file in files] == [expected, expected]


@pytest.mark.parametrize("name", ["qwen35", "gpt-4o", "kimi-k2", "deepseek-v3", "llama"])
def test_long_runs_take_about_linear_time(tmp_path, name):
    _, (file, _) = both_files(tmp_path, name)

    def cost(count):
        text = "a".join(run * count for run in ["Z", " ", "\n", " \n", "的", "\u0301\u0323", "1", "!", "<|im_"])
        return cpu_seconds(lambda: our_ids(file, text))

    # Quadratic work would cost a hundred times as much.
    assert cost(100_000) < 35 * cost(10_000)


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe"])
def test_only_qwen_composes_accents(tmp_path, name):
    for file in both_files(tmp_path, name)[1]:
        assert (our_ids(file, "cafe\u0301") == our_ids(file, "caf\u00e9")) == name.startswith("qwen")


@pytest.mark.parametrize("text", [HINDI, THAI])
def test_only_qwen35_keeps_marks_inside_words(tmp_path, text):
    counts = {}
    for name in ["qwen2", "qwen35"]:
        reference, files = both_files(tmp_path, name)
        expected = reference.encode(text).ids
        assert [our_ids(file, text) for file in files] == [expected, expected]
        counts[name] = len(expected)
    assert counts["qwen35"] < counts["qwen2"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    reference, (file, _) = both_files(tmp_path, "qwen2")
    file.write_text(reference.to_str(pretty=True), encoding=encoding, newline="\r\n")
    (tmp_path / "text").write_text("one\n\ntwo é\n", encoding=encoding, newline="\r\n")
    printed = run_lockstep("tokenize", file, "--file", tmp_path / "text").stdout
    assert json.loads(printed) == reference.encode("one\n\ntwo é\n").ids


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": {"type": "WordPiece", "vocab": {"a": 0}}}, "'WordPiece' is not supported"),
        ({"model": {"vocab": {"a": 2**40}}}, "token id"),
        ({"model": {"vocab": {}}}, "empty"),
        ({"normalizer": {"type": "Precompiled"}}, "'Precompiled' is not supported"),
        ({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}}}, "is invalid"),
        ({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a|aa)+[bc]{2}"}}}, "pattern failed"),
    ],
)
def test_a_faulty_tokenizer_json_is_refused(tmp_path, change, cause):
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(byte_level("gpt-2").to_str()) | change))
    assert cause in error_message("tokenize", tmp_path / "tokenizer.json", "a" * 100 + "b!")


def test_an_unknown_gguf_pre_tokenizer_is_refused_and_not_guessed(tmp_path):
    file = write_gguf(tmp_path / "vocabulary.gguf", byte_level("gpt-2"), "gpt2", pre="novel")
    assert "'novel' is not supported" in error_message("tokenize", file, "text")
