#!/usr/bin/env python3
"""Compares Lockstep with transformers on a real checkpoint: token ids, logits and perplexity."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build" / "bin" / "lockstep"
REFERENCE_BOUND = 1e-4
PEER_FACTOR = 1.25
PERPLEXITY_BOUND = 1e-3


def run(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout


def score(program: Path, ids: list[int], *model: object) -> tuple[torch.Tensor, float]:
    """Lockstep's logits, and its perplexity."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "logits.npy"
        flags = ["--ids", ",".join(map(str, ids)), "--context", len(ids) + 1, "--logits", path]
        result = json.loads(run(program, "score", *model, *flags, "--json"))
        return torch.from_numpy(numpy.load(path)), result["perplexity"]


def forward(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    with torch.no_grad():
        output = model(torch.tensor([ids], device=model.device), use_cache=False)
    return output.logits[0].float().cpu()


def round_to_bf16(model: PreTrainedModel) -> None:
    """As loading in BF16 does: the RoPE frequencies stay FP32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()


def relative_error(exact: torch.Tensor, other: torch.Tensor) -> float:
    return float((other - exact).double().norm() / exact.double().norm())


def divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    exact, other = exact.double().log_softmax(-1), other.double().log_softmax(-1)
    return float((exact.exp() * (exact - other)).sum(-1).mean())


def perplexity(logits: torch.Tensor, ids: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1].double(), torch.tensor(ids[1:])).exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder, or hf:owner/repo")
    parser.add_argument("text", type=Path, help="a file to score")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of its tokens")
    parser.add_argument("--devices", nargs="+", default=["reference", "cpu"])
    parser.add_argument("--program", type=Path, default=PROGRAM)
    arguments = parser.parse_args()
    program, folder = arguments.program, arguments.model
    if folder.startswith("hf:"):
        folder = run(program, "pull", folder).strip()

    ids = AutoTokenizer.from_pretrained(folder)(arguments.text.read_text()).input_ids
    passed = json.loads(run(program, "tokenize", folder, "--file", arguments.text)) == ids
    print(f"{len(ids)} token ids: {'equal' if passed else 'DIFFERENT'}")
    ids = ids[: arguments.tokens]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact = forward(model, ids)
    round_to_bf16(model)
    rounded = forward(model, ids)

    def report(name: str, logits: torch.Tensor, its_perplexity: float, verdict: str = "") -> None:
        figures = f"{relative_error(exact, logits):13.2e}{divergence(exact, logits):13.2e}{its_perplexity:12.5f}"
        print(f"{name:18}{figures}  {verdict}", flush=True)

    print(f"{'':18}{'relative L2':>13}{'KL':>13}{'perplexity':>12}")
    report("transformers FP32", exact, perplexity(exact, ids))
    report("transformers BF16", rounded, perplexity(rounded, ids))
    for device in arguments.devices:
        logits, its_perplexity = score(program, ids, folder, "--device", device)
        bound = REFERENCE_BOUND if device == "reference" else PEER_FACTOR * relative_error(exact, rounded)
        drift = abs(its_perplexity / perplexity(exact, ids) - 1)
        within = relative_error(exact, logits) <= bound and drift <= PERPLEXITY_BOUND
        report(device, logits, its_perplexity, "ok" if within else "FAILED")
        passed &= within
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
