"""Each setting of a tokenizer's files is obeyed, harmless or refused, in a folder and in GGUF."""

import json

import gguf
import pytest
from conftest import TINY_MODELS, error_message, run_lockstep
from tokenizers import AddedToken, decoders, pre_tokenizers
from transformers import AutoTokenizer
from vocabularies import byte_level, sentencepiece, write_gguf

TEXTS = ["one fox<s>two </s> three", " lead<|im_end|>\nand [PAD] fox  <|im_start|>  a"]
WITHOUT_BOS = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}<|im_start|>"
SPACE_DECODER = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]


def ids_of(model, text):
    return json.loads(run_lockstep("tokenize", model, "--file", "-", input=text).stdout)


def reply(model, *flags):
    return json.loads(run_lockstep("run", model, "--device", "cpu", "--threads", 1, "--json", *flags).stdout)


def chat_ids(model):
    return reply(model, "fox", "-n", 1)["prompt_ids"]


def save(folder, tokenizer, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **config}))
    return folder


def model_with(folder, tokenizer, **config):
    """A small Llama with random weights."""
    shape = json.loads((TINY_MODELS / "llama" / "config.json").read_text()) | {"vocab_size": 2048}
    (folder / "config.json").write_text(json.dumps(shape))
    run_lockstep("twin", folder / "config.json", "--format", "bf16", "-o", folder / "model")
    return save(folder / "model", tokenizer, **{"bos_token": "<s>", "eos_token": "</s>", **config})


def quantized(model):
    output = model.with_name(f"{model.stem}-q.gguf")
    run_lockstep("quantize", model, "--format", "q8_0", "-o", output)
    return output


def without_our_keys(source, by_llama_cpp):
    """The file as llama.cpp's converter, or else as our first release, would have written it."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(source.with_name(f"{by_llama_cpp}.gguf"), "llama")
    if by_llama_cpp:
        writer.add_type("model")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", "tokenizer.lockstep.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


@pytest.mark.parametrize("model", ["gemma4", "llama"])
def test_only_gemma4_gets_bos_although_its_gguf_says_not_to(tmp_path, model):
    reference = sentencepiece(space_prefix=False)
    file = write_gguf(tmp_path / "v.gguf", reference, model, space_prefix=False, more={"add_bos_token": False})
    assert ids_of(file, "fox") == reference.encode("fox", add_special_tokens=model == "gemma4").ids


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "\n{{ bos_token }}"])
def test_a_chat_has_one_bos_from_llama_cpps_gguf_and_the_templates_own_from_ours(tmp_path, start):
    tokenizer = byte_level("llama-bpe")
    bos = tokenizer.token_to_id("<s>")
    folder = model_with(tmp_path, tokenizer, chat_template=start + WITHOUT_BOS)
    reference = AutoTokenizer.from_pretrained(folder)
    printed = reference.apply_chat_template([{"role": "user", "content": "fox"}], return_dict=False)
    assert printed.count(bos) == (1 if start else 0)

    ours = quantized(folder)
    released = without_our_keys(ours, by_llama_cpp=False)
    for model in [folder, ours, quantized(ours), released, quantized(released)]:
        assert (chat_ids(model), ids_of(model, "")) == (printed, [bos]), model.name
    theirs = without_our_keys(ours, by_llama_cpp=True)
    for model in [theirs, quantized(theirs)]:
        assert chat_ids(model) == (printed if start else [bos, *printed]), model.name


@pytest.mark.parametrize("space_prefix", [True, False])
def test_a_chat_reply_starts_as_the_decoder_has_it_and_a_completion_keeps_its_space(tmp_path, space_prefix):
    tokenizer = sentencepiece(space_prefix)
    tokenizer.decoder = decoders.Sequence(SPACE_DECODER if space_prefix else SPACE_DECODER[:-1])
    folder = model_with(tmp_path, tokenizer, chat_template=WITHOUT_BOS)

    def starting_with_a_space(model, *flags):
        replies = (reply(model, "fox", "-n", 1, "--temperature", 100, "--seed", seed, *flags) for seed in range(200))
        return next(one for one in replies if (tokenizer.id_to_token(one["ids"][0]) or "").startswith("▁"))

    for model in [folder, quantized(folder)]:
        chat = starting_with_a_space(model)
        assert chat["text"] == tokenizer.decode(chat["ids"])
        raw = starting_with_a_space(model, "--raw")
        assert "fox" + raw["text"] == tokenizer.decode(raw["prompt_ids"] + raw["ids"])


def with_first_part_prefix():
    tokenizer = sentencepiece()
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


LLAMA = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
STRIPPING = {"content": "<|im_start|>", "special": True, "normalized": False, "lstrip": True, "rstrip": True}
OBEYED = {
    "legacy-off": (sentencepiece, LLAMA | {"legacy": False}),
    "legacy-on": (with_first_part_prefix, LLAMA | {"legacy": True}),
    "no-prefix": (sentencepiece, LLAMA | {"add_prefix_space": False}),
    "role-in-vocabulary": (sentencepiece, {"image_token": "o"}),
    "role-beyond-vocabulary": (sentencepiece, {"pad_token": "[PAD]"}),
    "additional": (sentencepiece, {"additional_special_tokens": ["fox ", "[PAD]"]}),
    "extra": (sentencepiece, {"extra_special_tokens": {"animal_token": "fox "}}),
    "token-options": (sentencepiece, {"added_tokens_decoder": {"2000": STRIPPING}}),
}


@pytest.mark.parametrize("name", OBEYED)
def test_a_setting_gives_the_ids_of_transformers_from_the_folder_and_from_its_gguf(tmp_path, name):
    make_tokenizer, config = OBEYED[name]
    folder = model_with(tmp_path, make_tokenizer(), **config)
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    assert expected != [make_tokenizer().encode(text).ids for text in TEXTS], "the setting must matter"
    for model in [folder, quantized(folder)]:
        assert [ids_of(model, text) for text in TEXTS] == expected, model.name


def test_harmless_settings_change_nothing_in_transformers_either(tmp_path):
    tokenizer = byte_level("qwen2")
    tokenizer.add_tokens([AddedToken("fox", normalized=False)])
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=100, pad_token="</s>")
    config = {"bos_token": "<s>", "add_bos_token": True, "model_max_length": 3, "clean_up_tokenization_spaces": True}
    save(tmp_path, tokenizer, **config, split_special_tokens=False, sp_model_kwargs={}, novel=None)
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"] == expected
    assert [ids_of(tmp_path, text) for text in TEXTS] == expected


def test_a_template_sees_every_named_token(tmp_path):
    templates = {"default": "{{ think_token }}{{ sep_token }}", "rag": "unused"}
    tokenizer = byte_level("qwen2")
    folder = model_with(tmp_path, tokenizer, think_token="<think>", sep_token="</s>", chat_template=templates)
    assert chat_ids(folder) == chat_ids(quantized(folder)) == tokenizer.encode("<think></s>").ids


@pytest.mark.parametrize(
    "config",
    [
        {"novel": 1},
        {"split_special_tokens": True},
        {"do_lower_case": True},
        {"remove_space": True},
        {"errors": "ignore"},
        {"sp_model_kwargs": {"enable_sampling": True}},
        {"auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}},
        {"add_prefix_space": True, "tokenizer_class": "Qwen2Tokenizer"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_config_setting_that_is_not_obeyed_is_refused_by_name(tmp_path, config):
    message = error_message("tokenize", save(tmp_path, byte_level("qwen2"), **config), "text")
    assert "tokenizer_config.json" in message and f"'{next(iter(config))}'" in message


@pytest.mark.parametrize(
    ("section", "change", "name"),
    [
        ("novel", {"type": "New"}, "novel"),
        ("model", {"novel": 1}, "novel"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("normalizer", {"novel": True}, "novel"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": "_"}, "replacement"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "last"}, "prepend_scheme"),
        ("decoder", {"type": "WordPiece"}, "WordPiece"),
        ("decoder", {"type": "ByteLevel"}, "ByteLevel"),
        ("decoder", {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}, "Replace"),
        ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, "Strip"),
    ],
)
def test_a_tokenizer_json_setting_that_is_not_obeyed_is_refused_by_name(tmp_path, section, change, name):
    content = json.loads(sentencepiece().to_str())
    content[section] = (content.get(section) or {}) | change
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert f"'{name}'" in error_message("tokenize", tmp_path, "text")


@pytest.mark.parametrize(
    "name", ["novel", "remove_extra_whitespaces", "add_space_prefix", "normalizer.lowercase", "add_eos_token"]
)
def test_a_gguf_setting_that_is_not_obeyed_is_refused_by_name(tmp_path, name):
    file = write_gguf(tmp_path / "v.gguf", byte_level("qwen2"), "gpt2", pre="qwen2", more={name: True})
    assert f"tokenizer.ggml.{name}" in error_message("tokenize", file, "text")


def test_harmless_gguf_settings_pass(tmp_path):
    more = {"remove_extra_whitespaces": False, "add_sep_token": True, "fim_pre_token_id": 5, "suppress_tokens": [5]}
    file = write_gguf(tmp_path / "v.gguf", byte_level("qwen2"), "gpt2", pre="qwen2", space_prefix=False, more=more)
    assert ids_of(file, TEXTS[0]) == byte_level("qwen2").encode(TEXTS[0]).ids
