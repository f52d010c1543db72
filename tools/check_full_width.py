#!/usr/bin/env python3
"""Compares a back end with transformers on a few layers of real width, where the real tiles and segments run.

Each format's twin is also written as F32, so that transformers computes with exactly the same weights.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from compare_transformers import (
    PEER_FACTOR,
    PROGRAM,
    REFERENCE_BOUND,
    ROOT,
    divergence,
    forward,
    relative_error,
    round_to_bf16,
    run,
    score,
)
from transformers import AutoModelForCausalLM, PreTrainedModel, logging

EVERY = 8
FP8_LARGEST = 448
STAY_BF16 = ("lm_head", "in_proj_a", "in_proj_b")


def quantize_activations(model: PreTrainedModel, group: int) -> None:
    def to_fp8(_module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        groups = inputs[0].float().unflatten(-1, (-1, min(group, inputs[0].shape[-1])))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / FP8_LARGEST
        return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(inputs[0].dtype)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(STAY_BF16):
            module.register_forward_pre_hook(to_fp8)


def judge(folder: Path, ids: list[int], logits: torch.Tensor, device: str, fp8_group: int) -> tuple[str, float]:
    """The figures, and the share of the bound that Lockstep's error takes."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    exact = forward(model, ids, EVERY)
    if device == "reference":
        return f"relative L2 {relative_error(exact, logits):.2e}", relative_error(exact, logits) / REFERENCE_BOUND
    round_to_bf16(model)
    if fp8_group:
        quantize_activations(model, fp8_group)
    name, measure = ("KL", divergence) if fp8_group else ("relative L2", relative_error)
    ours, peer = measure(exact, logits), measure(exact, forward(model, ids, EVERY))
    return f"{name} {ours:.2e}, transformers {peer:.2e}, ratio {ours / peer:.2f}", ours / peer / PEER_FACTOR


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "bench" / "configs" / "Qwen3.5-9B.json")
    parser.add_argument("--formats", nargs="+", default=["bf16", "nvfp4", "fp8", "q8_0", "q4_k_m"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=16384, help="the real one would outweigh the layers")
    parser.add_argument(
        "--fp8-activation-group",
        type=int,
        default=0,
        help="if the back end rounds FP8 models' activations to FP8, how many of them share a scale",
    )
    parser.add_argument("--scratch", type=Path, help="a folder with room for 4 bytes a parameter and format")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    ids = random.Random(0).choices(range(arguments.vocabulary), k=arguments.tokens)
    passed = True
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch, ThreadPoolExecutor(3) as pool:
        settings = json.loads(arguments.config.read_text())
        settings.get("text_config", settings).update(vocab_size=arguments.vocabulary, mtp_num_hidden_layers=0)
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(settings))

        def prepare(weight_format: str) -> torch.Tensor:
            twin = [config, "--format", weight_format, "--layers", arguments.layers]
            run(arguments.program, "twin", *twin, "--dequantize", "-o", Path(scratch) / weight_format)
            return score(arguments.program, ids, EVERY, *twin, "--device", arguments.device)[0]

        for weight_format, logits in zip(arguments.formats, pool.map(prepare, arguments.formats), strict=True):
            group = arguments.fp8_activation_group if weight_format.startswith("fp8") else 0
            figures, share = judge(Path(scratch) / weight_format, ids, logits, arguments.device, group)
            shutil.rmtree(Path(scratch) / weight_format)
            print(f"{weight_format:16}{figures}  {'ok' if share <= 1 else 'FAILED'}", flush=True)
            passed &= share <= 1
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
