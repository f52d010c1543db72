"""The workloads and the method that bench/gpu applies to Lockstep and to vLLM alike.

A workload is a list of prompts handed over in one call, and its time is that of the whole call. Prompts are random
ids, so no cache helps. Replies are sampled at temperature 1 and run to their full length.
"""

import json
import random
import time
import urllib.request
from collections.abc import Callable, Mapping
from typing import NamedTuple

from commands import CommandError

SEQUENCES = 256
CONTEXT = 33_000
MOST_ROUNDS = 6
AGREEMENT = 1.03

# Takes prompts and the length of each reply, and returns the number of tokens that it generated.
Generate = Callable[[list[list[int]], int], int]


class Workload(NamedTuple):
    requests: int
    prompt_tokens: int
    reply_tokens: int


# `lockstep bench --workload` has the same ones.
WORKLOADS = {
    "prefill_2k": Workload(1, 2048, 1),
    "single": Workload(1, 2048, 257),
    "prefill_32k": Workload(1, 32768, 1),
    "batch_16": Workload(16, 512, 256),
    "batch_64": Workload(64, 512, 256),
    "rollouts_256": Workload(256, 128, 256),
    "saturated": Workload(256, 1024, 128),
}


def through_http(port: int) -> Generate:
    """For a Lockstep server, whose times then include HTTP and JSON."""
    # Making it may load every certificate, which takes as long as a short prompt.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def generate(prompts: list[list[int]], reply_tokens: int) -> int:
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True}
        body = json.dumps({"prompt": prompts, "max_tokens": reply_tokens, **sampling}).encode()
        with direct.open(f"http://127.0.0.1:{port}/v1/completions", body) as response:
            return int(json.load(response)["usage"]["completion_tokens"])

    return generate


def settled_time(time_round: Callable[[], float]) -> float:
    """The best time, once another is close to it. Early rounds may include compiling kernels for new shapes."""
    best, runner_up = time_round(), float("inf")
    for _ in range(MOST_ROUNDS - 1):
        best, runner_up, _ = sorted([best, runner_up, time_round()])
        if runner_up <= AGREEMENT * best:
            break
    return best


def measure(
    generate: Generate, workloads: Mapping[str, Workload] = WORKLOADS, ids: range = range(1000, 100_000)
) -> dict[str, float]:
    """Reply tokens a second, or prompt tokens where a reply is one token."""
    chance = random.Random(0)

    def seconds_of(workload: Workload) -> float:
        def time_round() -> float:
            prompts = [chance.choices(ids, k=workload.prompt_tokens) for _ in range(workload.requests)]
            start = time.perf_counter()
            generated = generate(prompts, workload.reply_tokens)
            seconds = time.perf_counter() - start
            if generated != workload.requests * workload.reply_tokens:
                raise CommandError(f"{generated} tokens were generated for {workload}")
            return seconds

        return settled_time(time_round)

    seconds = {name: seconds_of(workload) for name, workload in workloads.items()}
    rates = {
        name: requests * (reply if reply > 1 else prompt) / seconds[name]
        for name, (requests, prompt, reply) in workloads.items()
    }
    if {"single", "prefill_2k"} <= set(seconds):
        rates["decode_at_2k"] = (workloads["single"].reply_tokens - 1) / (seconds["single"] - seconds["prefill_2k"])
    return rates
