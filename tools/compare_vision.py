#!/usr/bin/env python3
"""Compares Lockstep with transformers on a real model that sees: the prompt's token ids, and a reply's logprobs.

Lockstep answers greedily about each image, and transformers then scores that answer in FP32.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from compare_transformers import PROGRAM, run
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

LOGPROB_BOUND = 0.02  # as for text, in tests/python/test_real_model.py


def compare(arguments: argparse.Namespace, model: Any, processor: Any, path: Path) -> bool:
    flags = ["--image", path, "-n", arguments.tokens, "--temperature", 0, "--device", arguments.device, "--json"]
    if arguments.max_image_tokens:
        flags += ["--max-image-tokens", arguments.max_image_tokens]
    ours = json.loads(run(arguments.program, "run", arguments.model, arguments.question, *flags))
    content = [{"type": "image"}, {"type": "text", "text": arguments.question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt", **arguments.processor)
    same_ids: bool = inputs["input_ids"][0].tolist() == ours["prompt_ids"]
    reply = torch.tensor([ours["ids"]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(reply)], 1)
    with torch.inference_mode():
        logits = model(**inputs, logits_to_keep=len(ours["ids"]) + 1).logits[0, :-1]
    theirs = logits.double().log_softmax(-1).gather(1, reply.T)[:, 0]
    errors = (theirs - torch.tensor(ours["logprobs"])).abs()
    print(
        f"{path.name}: {len(ours['prompt_ids'])} prompt ids {'equal' if same_ids else 'DIFFERENT'}; "
        f"{len(errors)} logprobs differ by {errors.mean():.1e} on average and {errors.max():.1e} at most\n"
        f"  {ours['text'].strip()}",
        flush=True,
    )
    return same_ids and float(errors.max()) <= LOGPROB_BOUND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder, or hf:owner/repo")
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--question", default="What is in this image?")
    parser.add_argument("--tokens", type=int, default=32, help="of each answer")
    parser.add_argument("--max-image-tokens", type=int, help="for Lockstep; say the same to transformers too")
    parser.add_argument("--processor", type=json.loads, default={}, help="arguments for its processor, as JSON")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    arguments = parser.parse_args()
    if arguments.model.startswith("hf:"):
        arguments.model = run(arguments.program, "pull", arguments.model).strip()
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(arguments.model)
    passed = [compare(arguments, model, processor, path) for path in arguments.images]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
