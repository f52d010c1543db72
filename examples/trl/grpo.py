#!/usr/bin/env python3
"""Teaches a model to answer correctly and briefly, with TRL's GRPOTrainer and a LoRA. Lockstep writes the rollouts.

Start the server, with a folder that the trainer writes its adapters below:

    lockstep serve HuggingFaceTB/SmolLM2-135M-Instruct --weights-folder runs --logprobs-mode processed_logprobs
    examples/trl/grpo.py runs/first

It needs: pip install trl peft vllm. TRL imports vllm even when a server generates.
"""

import argparse
import hashlib
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

CAPITALS = {
    "Austria": "Vienna",
    "Cuba": "Havana",
    "Egypt": "Cairo",
    "Greece": "Athens",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
}
MAX_TOKENS = 12


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Capital of {country}?"}]


class Judge:
    """Rewards each rollout, and keeps a record of it."""

    def __init__(self, record: Path) -> None:
        self.record = record
        record.write_text("")

    def reward(
        self, completions: list[Any], completion_ids: list[list[int]], capital: list[str], trainer_state: Any, **_: Any
    ) -> list[float]:
        rollouts = []
        for [message], ids, answer in zip(completions, completion_ids, capital, strict=True):
            reward = (answer in message["content"]) * (1 - len(ids) / (MAX_TOKENS + 1))
            rollouts.append(
                {"step": trainer_state.global_step, "ids": ids, "text": message["content"], "reward": reward}
            )
        with self.record.open("a") as file:
            file.writelines(json.dumps(rollout) + "\n" for rollout in rollouts)
        rewards = [rollout["reward"] for rollout in rollouts]
        print(f"step {trainer_state.global_step:2}  reward {fmean(rewards):.3f}  {rollouts[0]['text']!r}", flush=True)
        return rewards


class SeedEachStep(TrainerCallback):
    """TRL sends no seed of its own, and one seed for the whole run would explore the same way in every step."""

    def __init__(self, request_fields: dict[str, Any]) -> None:
        self.request_fields = request_fields

    def on_step_begin(self, args: GRPOConfig, state: Any, control: Any, **_: Any) -> None:
        self.request_fields["seed"] = args.seed << 32 | state.global_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a folder inside the server's --weights-folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one that the server runs")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    config = GRPOConfig(
        output_dir=str(options.output),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=options.server,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        seed=options.seed,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=MAX_TOKENS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    judge = Judge(options.output / "rollouts.jsonl")
    set_seed(options.seed)  # for the adapter's first values
    trainer = GRPOTrainer(
        model=options.model,
        args=config,
        reward_funcs=judge.reward,
        train_dataset=Dataset.from_list([{"prompt": question(key), "capital": city} for key, city in CAPITALS.items()]),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(SeedEachStep(trainer.vllm_generation.generation_kwargs))
    trainer.train()
    trainer.save_model()

    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    mean = fmean(entry["sampling/sampling_logp_difference/mean"] for entry in steps)
    most = max(entry["sampling/sampling_logp_difference/max"] for entry in steps)
    print(f"The trainer's logprobs differ from the server's by {mean:.1e} on average, and by {most:.1e} at most.")
    for name in ("rollouts.jsonl", "adapter_model.safetensors"):
        print(hashlib.sha256((options.output / name).read_bytes()).hexdigest()[:16], name)


if __name__ == "__main__":
    main()
