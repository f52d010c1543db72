"""The ways in which files hold Qwen4's table of n-grams and its hash."""

import json
import struct

import pytest
from conftest import ROOT, error_message, run_lockstep
from model_files import FIXTURES, IDS, copy_folder, rewrite_gguf, score
from tensor_edits import read_tensors, write_tensors

NAME = "qwen4-exp"
PLE = "model.language_model.layers.1.ple.ple_embedding."
SHARDS = [f"{PLE}ngram_embedding.shard_{index}.weight" for index in range(4)]
HASH = [PLE + name for name in ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes")]


def edited(tmp_path, edit, **settings):
    folder = copy_folder(NAME, tmp_path, **settings)
    tensors = read_tensors(folder / "model.safetensors")
    edit(tensors)
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def logprobs(model):
    return score(model)["logprobs"]


def test_one_tensor_reads_as_its_shards_do(tmp_path):
    def join(tensors):
        tensors[PLE + "ngram_embedding.weight"] = ("BF16", [128, 32], b"".join(tensors.pop(name)[2] for name in SHARDS))

    assert logprobs(edited(tmp_path, join)) == logprobs(FIXTURES / NAME)


def test_fp8_shards_share_one_scale(tmp_path):
    codes = [bytes(0x30 + (7 * index + at * at) % 16 for at in range(32 * 32)) for index in range(4)]

    def as_fp8(tensors):
        tensors |= {name: ("F8_E4M3", [32, 32], data) for name, data in zip(SHARDS, codes, strict=True)}
        tensors[PLE + "ngram_embedding.weight_scale"] = ("F32", [1], struct.pack("<f", 0.5))

    def as_floats(tensors):
        for name, data in zip(SHARDS, codes, strict=True):
            values = [(1 + code % 8 / 8) * 2 ** (code // 8 - 8) for code in data]
            tensors[name] = ("F32", [32, 32], struct.pack(f"<{len(values)}f", *values))

    fp8 = logprobs(edited(tmp_path / "fp8", as_fp8))
    assert fp8 == logprobs(edited(tmp_path / "f32", as_floats)) != logprobs(FIXTURES / NAME)


def test_the_stored_hash_wins_and_the_config_stands_in_for_it(tmp_path):
    def drop(tensors):
        for name in HASH:
            del tensors[name]

    expected = logprobs(FIXTURES / NAME)
    assert logprobs(copy_folder(NAME, tmp_path / "stored", seed=5)) == expected
    assert logprobs(edited(tmp_path / "derived", drop)) == expected
    assert logprobs(edited(tmp_path / "reseeded", drop, seed=5)) != expected


def test_a_hash_that_leaves_the_table_is_refused(tmp_path):
    folder = edited(tmp_path, lambda tensors: tensors.update({HASH[1]: ("I64", [2], struct.pack("<2q", 0, 100))}))
    assert "head 1 does not lie within a table of 128 rows" in error_message("score", folder, *IDS)
    file = rewrite_gguf(NAME + ".gguf", tmp_path / "m.gguf", changed={"qwen4exp.ple.head_offsets": [0, 100]})
    assert "a matrix of at least 159 rows" in error_message("score", file, *IDS)


def test_a_gguf_file_that_has_lost_the_size_of_the_pools_is_refused(tmp_path):
    file = rewrite_gguf(NAME + ".gguf", tmp_path / "m.gguf", changed={"qwen4exp.attention.compress_ratios": [0] * 3})
    assert "compress_ratios is 0 in every layer" in error_message("score", file, *IDS)


def test_the_table_takes_none_of_the_back_ends_memory(tmp_path):
    config = json.loads((ROOT / "bench/configs/Qwen3.8-Flash-Next.json").read_text())

    def info(rows):
        (tmp_path / "c.json").write_text(json.dumps(config | {"ngram_vocab_size_base": rows}))
        twin = [tmp_path / "c.json", "--format", "q4_0", "--layers", 2, "--device", "cpu", "--json"]
        return json.loads(run_lockstep("info", *twin, check=False).stdout)

    small, released = info(1000), info(20_000_000)
    assert released["stored_bytes"] - small["stored_bytes"] == pytest.approx(320e6 * 90, rel=1e-3)
    assert released["memory"]["weight_bytes"] == small["memory"]["weight_bytes"]
