#!/usr/bin/env python3
"""Times new weights, sleep and wake on a GPU, and prints JSON. Needs PyTorch and the lockstep package."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from lockstep import LLM, SamplingParams
from safetensors.torch import load_file


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return round(time.perf_counter() - began, 3)


def used_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def reply(llm: LLM) -> object:
    [result] = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8, seed=1, logprobs=0, ignore_eos=True))
    return llm.fingerprint, result.outputs[0].logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BF16 model as safetensors, such as `lockstep twin` writes")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.safetensors"))
    tensors = {name: tensor for path in files for name, tensor in load_file(path, device="cuda").items()}
    before = used_bytes()
    llm = LLM(options.folder, device="cuda", max_model_len=4096, max_num_seqs=64, quiet=True)
    loaded, awake = reply(llm), used_bytes()

    def median(work: Callable[[], object]) -> float:
        figure = statistics.median(seconds(work) for _ in range(options.repeats))
        if reply(llm) != loaded:
            raise SystemExit("an update gave other bits or another fingerprint than the load")
        return figure

    figures: dict[str, object] = {
        "weight_bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "from_gpu_tensors_s": median(lambda: llm.update_weights(tensors)),
        "from_folder_s": median(lambda: llm.update_weights(options.folder)),
    }
    sleeps, wakes = [], []
    for _ in range(options.repeats):
        sleeps.append(seconds(llm.sleep))
        asleep = used_bytes()
        wakes.append(seconds(llm.wake_up))
    if reply(llm) != loaded:
        raise SystemExit("sleep changed the bits")
    memory = {"gpu_bytes_awake": awake - before, "gpu_bytes_asleep": asleep - before}
    print(json.dumps({**figures, "sleep_s": sleeps, "wake_s": wakes, **memory}))


if __name__ == "__main__":
    main()
