"""Everything that a trainer can do to a server, in random order and beside traffic."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from adapter_files import ADAPTERS
from pooling_models import FOLDER
from tensor_edits import write_tensors
from trained import nudged, stored_tensors, train

from .harness import COMPLETIONS, wait_until

SHARED = list(range(5, 135))
BODIES = [
    {"prompt": SHARED, "max_tokens": 6, "n": 2},
    {"prompt": [[*SHARED, 7, last] for last in (8, 9)], "max_tokens": 0, "echo": True},
    {"prompt": SHARED[:70], "max_tokens": 4, "min_tokens": 2, "frequency_penalty": 1, "top_k": 20},
]
REQUESTS = [
    {**body, **model, "seed": 1, "logprobs": 2, "ignore_eos": True}
    for body in BODIES
    for model in ({}, {"model": "policy"})
]
ACTIONS = [
    [("/update_weights", {"weight_dir": "v1"})],
    [("/update_weights", {"weight_dir": "v2"})],
    [("/reset_prefix_cache", {})],
    [("/load_lora_adapter", {"lora_name": "policy", "lora_path": "adapter"})],
    *([("/pause", {"mode": mode}), ("/resume", {})] for mode in ("abort", "wait", "keep")),
    *([("/sleep", {"mode": mode}), ("/wake_up", {})] for mode in ("abort", "keep")),
    [("/sleep", {"level": 2, "mode": "keep"}), ("/update_weights", {"weight_dir": "v2"}), ("/wake_up", {})],
]


def results(response):
    """Each choice that one version of the weights wrote to its end, under that version's fingerprint."""
    for choice in response["choices"]:
        spans = {span["system_fingerprint"] for span in choice["weight_versions"]}
        assert spans or choice["finish_reason"] == "abort"
        if len(spans) == 1 and choice["finish_reason"] == "length":
            yield (*spans, choice["index"]), choice["logprobs"]


@pytest.mark.parametrize("model", ["qwen3", "qwen3.5"])
def test_every_reply_has_the_bits_of_the_weights_that_it_names(start_lockstep, tmp_path, model):
    for step in (1, 2):
        train(model, tmp_path / f"v{step}", step)
    shutil.copytree(ADAPTERS / model, tmp_path / "adapter")
    flags = ["--weights-folder", tmp_path, "--lora", f"policy={tmp_path / 'adapter'}", "--max-sequences", 4]
    with start_lockstep(tmp_path / "v1", "--context", 256, "--step-rows", 32, *flags) as server:
        expected = [{} for _ in REQUESTS]
        for version in ("v1", "v2"):
            server.ask("/update_weights", {"weight_dir": version})
            for request, known in zip(REQUESTS, expected, strict=True):
                known.update(results(server.ask(COMPLETIONS, request)))

        answered, ended = threading.Semaphore(0), threading.Event()

        def client(index):
            while not ended.is_set():
                response = server.post(COMPLETIONS, REQUESTS[index])
                if response.status == 503:
                    ended.wait(0.01)
                    continue
                answered.release()
                assert response.status == 200, response.text
                for key, logprobs in results(response.json()):
                    assert logprobs == expected[index][key]

        with ThreadPoolExecutor(len(REQUESTS)) as pool:
            clients = [pool.submit(client, index) for index in range(len(REQUESTS))]
            try:
                for action in random.Random(0).sample(ACTIONS * 4, 4 * len(ACTIONS)):
                    for path, body in action:
                        server.ask(path, body)
                    assert all(answered.acquire(timeout=60) for _ in range(2))
            finally:
                ended.set()
            for finished in clients:
                finished.result()
        server.wait_until_idle()


@pytest.mark.parametrize(
    ("model", "path", "field", "answer"),
    [("embedding", "/v1/embeddings", "input", "data"), ("reranker", "/v1/rerank", "documents", "results")],
)
def test_one_version_reads_a_whole_list(start_lockstep, tmp_path, model, path, field, answer):
    for step in (1, 2):
        tensors = {name: nudged(old, step) for name, old in stored_tensors(FOLDER / model).items()}
        write_tensors(shutil.copytree(FOLDER / model, tmp_path / f"v{step}") / "model.safetensors", tensors)
    body = {field: [f"{index} owls sat in the barn." for index in range(300)]}
    body |= {"query": "Where?"} if model == "reranker" else {}
    flags = ["--weights-folder", tmp_path, "--context", 512, "--max-sequences", 1, "--step-rows", 16]
    with start_lockstep(tmp_path / "v1", *flags) as server, ThreadPoolExecutor() as pool:
        reading = pool.submit(server.ask, path, body)
        wait_until(lambda: server.metrics()["steps_total"] > 30)
        newer = server.ask("/update_weights", {"weight_dir": "v2"})["system_fingerprint"]
        if reading.result()["system_fingerprint"] != newer:
            server.ask("/update_weights", {"weight_dir": "v1"})
        assert reading.result()[answer] == server.ask(path, body)[answer]
