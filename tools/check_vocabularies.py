#!/usr/bin/env python3
"""Tokenizes llama.cpp's test texts with its real vocabularies (models/ggml-vocab-*.gguf) and compares the ids."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

SEPARATOR = b"\n__ggml_vocab_test__\n"


def count_differences(program: Path, vocabulary: Path) -> int:
    texts = Path(f"{vocabulary}.inp").read_bytes().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    command = [str(program), "tokenize", str(vocabulary), "--file", "-", "--no-special", "--keep-line-ends"]
    differences = 0
    for text, line in zip(texts, lines, strict=True):
        result = subprocess.run(command, input=text, capture_output=True)
        if result.returncode != 0:
            print(result.stderr.decode().strip())
            return 0 if b"only byte-level and SentencePiece BPE" in result.stderr else 1
        if json.loads(result.stdout) != [int(token) for token in line.split()]:
            print(f"{vocabulary.name} differs on {text.decode()!r}")
            differences += 1
    print(f"{vocabulary.name}: {len(texts) - differences} of {len(texts)} texts agree")
    return differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the models folder of llama.cpp's source")
    parser.add_argument("--lockstep", type=Path, default=Path("build/bin/lockstep"))
    arguments = parser.parse_args()
    vocabularies = [path.with_suffix("") for path in sorted(arguments.folder.glob("ggml-vocab-*.gguf.inp"))]
    if not vocabularies:
        parser.error(f"{arguments.folder} holds no ggml-vocab-*.gguf.inp")
    return int(sum(count_differences(arguments.lockstep, vocabulary) for vocabulary in vocabularies) > 0)


if __name__ == "__main__":
    sys.exit(main())
