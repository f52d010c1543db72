"""Small vocabularies in the style of each family, as the tokenizers package builds them and as GGUF files."""

import base64
import functools
import json
import random

import gguf
import tiktoken
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

HINDI = "नमस्ते दुनिया, हिन्दी में लिखी किताबें पढ़िए।"
THAI = "สวัสดีครับ วันนี้น้ำที่แม่น้ำขึ้นสูง"
SAMPLES = [
    "The quick brown fox jumps over the lazy dog. It's late, we'LL go; I'D say they've WON'T.",
    "def parseHTTPRequest(url_path):\n\tif x >= 10:\r\n        return {'a': [1, 2.5e-3]}  # done  \n\n\n",
    "1 22 333 4444 55555 3.14159 1,000,000 ½ ² ٣٤٥ Ⅷ 2024-12-31T10:01 a1b22c333",
    "Zażółć gęślą jaźń, Größe, İstanbul, ǅ, café, cafe\u0301, Å \u212b ﬁ ｆｕｌｌ o\u0323\u0302",
    "Щука съела ещё; Ελληνικά; مرحبا بالعالم; שָׁלוֹם",
    "今天的天气很好。的的的的、日本語のテキストとカタカナ・한국어 문장 \u1112\u1161\u11ab",
    HINDI,
    THAI,
    "🦊👩‍👩‍👧 🇳🇴 ❤️ \U0010fffd \u200b\u00a0\u3000\u180e\u2028\u0085\x0b\x1c\x7f",
    "https://example.org/a/b?c=d&e=f#g ... !!! --- ``` $5 <b>bold</b> //\n/\n",
    "ZZZZZZZZZZZZZZZZ                \n\n\n\n\n\n\n\n \t \n ",
]
CONTROL = ["<|im_start|>", "<|im_end|>", "<s>", "</s>"]
USER_DEFINED = ["<think>", "</think>"]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def split(*alternatives):
    return pre_tokenizers.Split(Regex("|".join(alternatives)), "isolated")


def cased_words(suffix, condition=""):
    upper, lower = (letters[:-1] + condition + "]" for letters in (UPPER, LOWER))
    return f"{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}"


KIMI_WORDS = [
    r"[\p{Han}]+",
    cased_words(CONTRACTIONS + "?", r"&&[^\p{Han}]"),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    SPACES,
]
# By the name that GGUF files give them.
PRE_TOKENIZERS = {
    "gpt-2": [split(GPT2)],
    "smollm": [pre_tokenizers.Digits(individual_digits=True), split(GPT2)],
    "llama-bpe": [split(CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES)],
    "qwen2": [split(CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES)],
    "qwen35": [split(CONTRACTIONS, LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES)],
    "gpt-4o": [split(cased_words(CONTRACTIONS + "?"), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES)],
    "tekken": [split(cased_words(""), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES)],
    "kimi-k2": [split(*KIMI_WORDS)],
    "deepseek-v3": [
        split(r"\p{N}{1,3}"),
        split("[一-龥\u3040-ゟ゠-ヿ]+"),
        split(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            SPACES,
        ),
    ],
    "falcon": [pre_tokenizers.Punctuation("contiguous"), split(GPT2), split("[0-9][0-9][0-9]")],
}
WITH_NFC = {"qwen2", "qwen35"}
WHOLE_WORDS_FIRST = {"llama-bpe", "gpt-4o", "tekken", "kimi-k2"}
WITH_BOS = {"llama-bpe", "tekken"}


def scrambled(seed, count):
    """Cuttings of the samples, so that every kind of character meets every other."""
    rng = random.Random(seed)
    starts = [(sample, rng.randrange(len(sample))) for sample in rng.choices(SAMPLES, k=count)]
    return "".join(sample[start : start + rng.randint(1, 9)] for sample, start in starts)


def train(pre_tokenizer, **options):
    """Merges may cross any boundary between words, so that a text split at the wrong place gets other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    lines = SAMPLES * 20 + [scrambled(seed, 8) for seed in range(500)]
    trainer = trainers.BpeTrainer(vocab_size=2000, max_token_length=16, show_progress=False, **options)
    tokenizer.train_from_iterator(lines, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@functools.cache
def byte_level_pieces():
    return train(spell_bytes(), initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


@functools.cache
def sentencepiece_pieces():
    reserved = ["<unk>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    spaces = pre_tokenizers.Metaspace(split=False)
    ids, _ = train(spaces, special_tokens=reserved, limit_alphabet=150)
    # SentencePiece merges any two pieces that spell a third.
    halves = [(piece[:cut], piece[cut:]) for piece in list(ids)[len(reserved) :] for cut in range(1, len(piece))]
    return ids, [(left, right) for left, right in halves if left in ids and right in ids]


def spell_bytes():
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def complete(tokenizer, with_bos):
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in USER_DEFINED])
    if with_bos:
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return tokenizer


def byte_level(name):
    tokenizer = Tokenizer(models.BPE(*byte_level_pieces(), ignore_merges=name in WHOLE_WORDS_FIRST))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*PRE_TOKENIZERS[name], spell_bytes()])
    if name in WITH_NFC:
        tokenizer.normalizer = normalizers.NFC()
    return complete(tokenizer, name in WITH_BOS)


def sentencepiece(space_prefix=True):
    tokenizer = Tokenizer(models.BPE(*sentencepiece_pieces(), unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return complete(tokenizer, with_bos=True)


def write_tiktoken(folder):
    """Replaces a folder's vocabulary by one in Kimi's files."""
    ids, _ = byte_level_pieces()
    spelled = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    ranks = {bytes(spelled[letter] for letter in piece): rank for piece, rank in ids.items()}
    control = {text: len(ranks) + index for index, text in enumerate(CONTROL)}
    (folder / "tokenizer.json").unlink()
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {str(index): {"content": text, "special": True} for text, index in control.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    return tiktoken.Encoding("kimi", pat_str="|".join(KIMI_WORDS), mergeable_ranks=ranks, special_tokens=control)


def write_gguf(path, tokenizer, model, pre=None, space_prefix=None, more=None):
    """`more` holds further keys under tokenizer.ggml."""
    pieces = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    types = dict.fromkeys(CONTROL, gguf.TokenType.CONTROL) | dict.fromkeys(USER_DEFINED, gguf.TokenType.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_token_list(pieces)
    writer.add_token_types([types.get(piece, gguf.TokenType.NORMAL) for piece in pieces])
    writer.add_bos_token_id(pieces.index("<s>"))
    if pre:
        writer.add_tokenizer_pre(pre)
    if space_prefix is not None:
        writer.add_add_space_prefix(space_prefix)
    for name, value in (more or {}).items():
        writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    if model == "llama":
        writer.add_token_scores([-float(index) for index in range(len(pieces))])
    else:
        merges = json.loads(tokenizer.to_str())["model"]["merges"]
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
