#!/usr/bin/env python3
"""Writes the seeds that are GGUF and safetensors files with those formats' own packages."""

import random
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

SEEDS = Path(__file__).resolve().parent / "seeds"


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(name: str, type_names: list[str]) -> None:
    writer = gguf.GGUFWriter(SEEDS / "gguf" / f"{name}.gguf", "llama")
    writer.add_uint32("general.alignment", 32)
    writer.add_float64("real", 0.5)
    writer.add_bool("flag", True)
    writer.add_array("words", ["a", "bc"])
    writer.add_array("nested", [[1, 2], [3]])
    for type_name in type_names:
        kind = gguf.GGMLQuantizationType[type_name]
        block = random.Random(type_name).randbytes(gguf.GGML_QUANT_SIZES[kind][1])
        writer.add_tensor(type_name, np.frombuffer(block, np.uint8).reshape(1, -1), raw_dtype=kind)
    finish(writer)


def write_vocabulary(model: str) -> None:
    writer = gguf.GGUFWriter(SEEDS / "tokenizer" / f"{model}.gguf", "llama")
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(["<unk>", "<s>", "<think>", "<0x00>", "▁", "Ġ", "g", "m", "gg", "ggm"])
    writer.add_token_types([2, 3, 4, 6, 1, 1, 1, 1, 1, 1])
    writer.add_token_scores([-float(index) for index in range(10)])
    writer.add_token_merges(["g g", "gg m"])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    finish(writer)


def main() -> None:
    write_gguf("plain", ["F32", "F16", "BF16", "TQ1_0"])
    write_gguf("linear", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
    write_gguf("k", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
    write_gguf("codebook", ["IQ4_NL", "IQ4_XS", "IQ3_S", "NVFP4"])
    write_vocabulary("gpt2")
    write_vocabulary("llama")
    folder = SEEDS / "safetensors"
    save_file({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float16)}, folder / "plain", {"format": "pt"})
    save_file({"codes": np.ones((1, 8), np.uint8), "none": np.ones((0, 2)), "one": np.array(1)}, folder / "odd")


if __name__ == "__main__":
    main()
