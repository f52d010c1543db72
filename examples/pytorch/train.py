#!/usr/bin/env python3
"""Trains all weights of a small model with REINFORCE, and generates its rollouts with Lockstep in the same process.

The reward is the share of digits in a reply. Each step prints a line of JSON. Needs torch and transformers.
"""

import argparse
import json
from pathlib import Path

import torch
from lockstep import LLM, SamplingParams
from transformers import AutoConfig, AutoModelForCausalLM

PROMPTS = ["The answer is", "It happened in"]


def reward(text: str) -> float:
    return sum(letter.isdigit() for letter in text) / max(len(text), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, help="a folder for the trained weights")
    options = parser.parse_args()

    llm = LLM(options.model, device=options.device, max_model_len=128, max_num_seqs=16, host_cache=0, quiet=True)
    # Small steps would vanish in BF16. Lockstep rounds these FP32 weights to the checkpoint's types.
    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=options.learning_rate)

    for step in range(options.steps):
        sampling = SamplingParams(n=8, max_tokens=8, temperature=1, top_k=0, top_p=1, seed=step, ignore_eos=True)
        results = llm.generate(PROMPTS, sampling)
        llm.sleep(level=2)  # The trainer gets all of its memory.

        mean_reward = 0.0
        for result in results:
            rewards = torch.tensor([reward(reply.text) for reply in result.outputs], device=options.device)
            ids = [result.prompt_token_ids + reply.token_ids for reply in result.outputs]
            tokens = torch.tensor(ids, device=options.device)
            start = len(result.prompt_token_ids)
            logprobs = policy(tokens).logits[:, start - 1 : -1].log_softmax(-1).gather(-1, tokens[:, start:, None])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            (-advantages * logprobs.sum((1, 2))).mean().backward()
            mean_reward += rewards.mean().item() / len(results)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.empty_cache()

        llm.wake_up(["weights"])
        llm.update_weights(policy.named_parameters(), weight_version=step + 1)
        llm.wake_up(["kv_cache"])
        print(
            json.dumps({"step": step + 1, "reward": round(mean_reward, 3), "fingerprint": llm.fingerprint}), flush=True
        )

    if options.save:
        policy.to(AutoConfig.from_pretrained(options.model).dtype).save_pretrained(options.save)


if __name__ == "__main__":
    main()
