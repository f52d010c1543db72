"""LoRA adapters on a server: chosen by `model`, and loaded and unloaded while it serves."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from adapter_files import ADAPTERS, LLAMA, copy_adapter
from conftest import error_message

from .harness import COMPLETIONS, MESSAGES, RESPONSES, first_events, http_request, user

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
BODY = {"prompt": list(range(5, 105)), "max_tokens": 8, "seed": 1, "logprobs": 0, "ignore_eos": True}
BODIES = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [user("Hi")], "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    MESSAGES: {"messages": [user("Hi")], "max_tokens": 2},
}
OTHER_BODIES = {
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 1}},
    "/v1/messages/count_tokens": {"messages": [user("Hi")]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


def complete(server, model):
    return server.ask(COMPLETIONS, {**BODY, "model": model})


def bits(response):
    return response["choices"][0]["logprobs"]["token_logprobs"], response["system_fingerprint"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for alpha in (1, 2, 3):
        copy_adapter(root / f"alpha{alpha}", lora_alpha=alpha)
    copy_adapter(root / "dora", use_dora=True)
    return root


@pytest.fixture(scope="module")
def served(start_lockstep, folder):
    flags = ["--lora", f"team/tuned v1={ADAPTERS / 'llama'}", "--weights-folder", folder, "--max-loras", 2]
    with start_lockstep(LLAMA, "--context", 256, *flags) as running:
        yield running


def test_adapters_are_listed_after_the_model_with_their_fingerprints_and_limits(served):
    base, *adapters = served.get("/v1/models").json()["data"]
    [tuned] = [one for one in adapters if one["id"] == "team/tuned v1"]
    assert (base["id"], base["parent"], tuned["parent"]) == ("llama", None, "llama")
    assert served.get("/v1/models/team%2Ftuned%20v1").json() == tuned
    assert served.get("/v1/models/tuned").error(404)["code"] == "model_not_found"
    assert bits(complete(served, tuned["id"]))[1] == tuned["system_fingerprint"] != base["system_fingerprint"]
    assert served.get("/server_info").json()["vllm_config"]["lora_config"] == {"max_loras": 2, "max_lora_rank": 16}


@pytest.mark.parametrize("path", [*BODIES, *OTHER_BODIES])
def test_every_route_takes_an_adapters_name_and_refuses_an_unknown_one(served, path):
    body = (BODIES | OTHER_BODIES)[path]
    adapted, base = served.ask(path, {**body, "model": "team/tuned v1"}), served.ask(path, body)
    if path in BODIES:
        assert (adapted["model"], base["model"]) == ("team/tuned v1", "llama")
        assert adapted["system_fingerprint"] != base["system_fingerprint"]
    assert "tuned v2" in served.post(path, {**body, "model": "team/tuned v2"}).error(404)["message"]


def test_without_adapters_any_name_is_the_base_model_and_its_bits_are_the_same(served, start_lockstep):
    with start_lockstep(LLAMA, "--context", 256) as plain:
        assert bits(complete(plain, "gpt-4o")) == bits(complete(served, "llama"))
        assert plain.get("/server_info").json()["vllm_config"]["lora_config"] is None
        plain.post(LOAD, {"lora_name": "a", "lora_path": str(ADAPTERS / "llama")}).error(404)


def test_more_adapters_than_slots_keep_their_bits_under_load(served):
    names = [f"alpha{alpha}" for alpha in (1, 2, 3)]
    for name in names:
        served.ask(LOAD, {"lora_name": name, "lora_path": name})
    names.append("llama")
    alone = [bits(complete(served, name)) for name in names]
    assert len({tuple(logprobs) for logprobs, _ in alone}) == len(names)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda name: bits(complete(served, name)), names * 6)) == alone * 6


def test_a_name_takes_new_content_only_when_asked_and_the_cache_follows_the_content(served, folder):
    def load(path, subfolder, **more):
        return served.post(path, {"lora_name": "policy", "lora_path": str(folder / subfolder), **more})

    def ask():
        response = served.ask(COMPLETIONS, {**BODY, "model": "policy", "cache_salt": "own"})
        return bits(response), response["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert load(LOAD, "alpha1").status == 200
    first, _ = ask()
    assert "already loaded" in load(LOAD, "alpha2").error(400)["message"]
    assert "use_dora" in load(LOAD, "dora", load_inplace=True).error(400)["message"]
    assert ask() == (first, True)
    assert load(LOAD, "alpha2", load_inplace=True).status == 200
    second, was_cached = ask()
    assert (second[0] != first[0], second[1] != first[1], was_cached) == (True, True, False)
    assert load("/load_lora_adapter", "alpha1").status == 200
    assert ask() == (first, True)
    served.ask(UNLOAD, {"lora_name": "policy"})
    served.post(COMPLETIONS, {**BODY, "model": "policy"}).error(404)
    served.post(UNLOAD, {"lora_name": "policy"}).error(404)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"lora_path": "alpha1"}, "lora_name"),
        ({"lora_name": "a"}, "lora_path"),
        ({"lora_name": "a", "lora_path": str(ADAPTERS / "llama")}, "--weights-folder"),
        ({"lora_name": "llama", "lora_path": "alpha1"}, "the model's own name"),
        ({"lora_name": "a\nb", "lora_path": "alpha1"}, "control characters"),
    ],
)
def test_a_bad_load_names_its_cause(served, body, cause):
    assert cause in served.post(LOAD, body).error(400)["message"]


def test_a_request_keeps_its_adapter_when_that_is_replaced_and_unloaded(start_lockstep, folder):
    flags = ["--weights-folder", folder, "--max-sequences", 1, "--max-loras", 1, "--context", 32768]
    with start_lockstep(LLAMA, *flags) as server, ThreadPoolExecutor(1) as pool:
        server.ask(LOAD, {"lora_name": "policy", "lora_path": "alpha1"})
        expected = bits(complete(server, "policy"))
        endless = {**BODY, "model": "policy", "max_tokens": 32000, "n": 128, "stream": True}
        with server.connect(http_request(COMPLETIONS, endless)) as blocker:
            first_events(blocker, 1)
            queued = pool.submit(complete, server, "policy")
            server.wait_for(waiting_requests=1)
            server.ask(LOAD, {"lora_name": "policy", "lora_path": "alpha2", "load_inplace": True})
            server.ask(UNLOAD, {"lora_name": "policy"})
            assert not queued.done()
        assert bits(queued.result()) == expected


def test_serve_refuses_names_that_no_request_could_tell_apart():
    def serve(*names):
        flags = [word for name in names for word in ("--lora", f"{name}={ADAPTERS / 'llama'}")]
        return error_message("serve", LLAMA, "--port", 0, "--device", "cpu", "--context", 64, *flags, exit_code=2)

    assert "already loaded" in serve("a", "a")
    assert "the model's own name" in serve("llama")
