#!/usr/bin/env python3
"""Samples replies with Lockstep, then scores them again: with Lockstep, and with PyTorch as a trainer would.

It needs: pip install torch transformers
"""

import argparse

import torch
from lockstep import LLM, SamplingParams
from transformers import AutoModelForCausalLM

QUESTIONS = ["Why is the sky blue?", "Write a poem about the sea.", "What is 17 times 23?", "How do I sort a list?"]


def report(scorer: str, scored: list[torch.Tensor], sampled: list[torch.Tensor]) -> None:
    gaps = [again - first for again, first in zip(scored, sampled, strict=True)]
    each = torch.cat(gaps).abs()
    ratio = max(gap.sum().abs().exp() for gap in gaps)
    print(f"{scorer:20}{(each == 0).sum():>5} of {len(each)}{each.mean():>11.1e}{each.max():>11.1e}{ratio:>13.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    with LLM(options.model, device=options.device, max_model_len=512, max_num_seqs=8, quiet=True) as llm:
        conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
        results = llm.chat(conversations, SamplingParams(n=2, max_tokens=128, temperature=1, seed=1, ignore_eos=True))
        replies = [(result.prompt_token_ids, reply) for result in results for reply in result.outputs]
        sequences = [prompt + reply.token_ids for prompt, reply in replies]
        starts = [len(prompt) for prompt, _ in replies]
        sampled = [torch.tensor(reply.token_logprobs) for _, reply in replies]
        scores = llm.score(sequences)

    print(f"{'scored by':20}{'equal tokens':>13}{'mean gap':>11}{'worst gap':>11}{'worst ratio':>13}")
    report("Lockstep", [torch.tensor(score.logprobs[at:]) for score, at in zip(scores, starts, strict=True)], sampled)
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
        scored = []
        for sequence, start in zip(sequences, starts, strict=True):
            ids = torch.tensor(sequence, device=options.device)
            with torch.no_grad():
                logprobs = model(ids[None]).logits[0, start - 1 : -1].float().log_softmax(-1)
            scored.append(logprobs.gather(1, ids[start:, None])[:, 0].cpu())
        report(f"PyTorch, {str(dtype).removeprefix('torch.')}", scored, sampled)


if __name__ == "__main__":
    main()
