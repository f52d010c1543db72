#!/usr/bin/env python3
"""Answers a data set of prompts on a Ray cluster. The output is the same however the work is sharded.

Each line of the input is {"id": ..., "prompt": "..."} with an id of its own. It needs: pip install "ray[data]"
"""

import argparse
import hashlib
import json
import re
from pathlib import Path
from typing import Any, Literal

import ray
from lockstep import LLM, SamplingParams


def row_seed(run_seed: int, row_id: object) -> int:
    """Depends on the row alone, never on its place in a shard."""
    return int.from_bytes(hashlib.sha256(f"{run_seed}:{row_id}".encode()).digest()[:8], "little")


class Answerer:
    """One for each Ray actor, which loads the model once."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        device: Literal["cuda", "cpu"] = "cuda" if options.gpus else "cpu"
        self.llm = LLM(options.model, device=device, threads=options.cpus, memory_limit=options.memory, quiet=True)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": str(prompt)}] for prompt in batch["prompt"]]
        params = [
            SamplingParams(max_tokens=self.options.max_tokens, seed=row_seed(self.options.seed, row_id))
            for row_id in batch["id"]
        ]
        replies = [result.outputs[0] for result in self.llm.chat(conversations, params)]
        return {
            "id": batch["id"],
            "text": [reply.text for reply in replies],
            "logprob": [reply.cumulative_logprob for reply in replies],
            "fingerprint": [self.llm.fingerprint] * len(replies),
        }


def read_rows(path: Path) -> list[dict[str, Any]]:
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data))
    rows = []
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            rows.append({"id": row["id"], "prompt": row["prompt"]})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"line {number} is not a JSON object with an id and a prompt") from error
    if len({str(row["id"]) for row in rows}) < len(rows):
        raise ValueError("two lines have the same id")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="hf:owner/repo[:quant], or an absolute path that every worker can read")
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    parser.add_argument("--gpus", type=int, default=0, choices=[0, 1], help="for each worker")
    parser.add_argument("--memory", type=int, help="bytes for each worker; needed when several share a device")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        rows = read_rows(options.input)
    except (OSError, ValueError) as error:
        parser.error(f"{options.input}: {error}")

    # For data that does not fit one machine, use ray.data.read_parquet here and write_parquet below.
    prompts = ray.data.from_items(rows, override_num_blocks=options.shards)
    answers = prompts.map_batches(
        Answerer,
        fn_constructor_args=(options,),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=options.batch_size,
        num_cpus=options.cpus,
        num_gpus=options.gpus,
    )
    answered = sorted(answers.take_all(), key=lambda row: row["id"])
    options.output.write_text("".join(json.dumps(row) + "\n" for row in answered))


if __name__ == "__main__":
    main()
