"""What trainers read of a reply, against NumPy over the logits that `score` writes and transformers' routers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import ROOT, TINY_MODELS, error_message, run_lockstep

from .harness import CHAT, COMPLETIONS, user

GENERATE = "/inference/v1/generate"
MODEL = TINY_MODELS / "qwen3.5-moe"
PROMPT = [5, 6, 7, 9, 5, 6, 7, 9, 5, 6]
FOR_TRAINERS = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask", "--enable-return-routed-experts"]
FITTED = ["--context", 256, "--max-sequences", 16, "--memory-limit", "1GB"]
SMALL = [*FITTED, "--host-cache", 0]
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
SETTINGS = [
    {"temperature": 0.6},
    {"temperature": 0, "repetition_penalty": 1.4, "top_k": 3},
    {"temperature": 1.3, "top_k": 7},
    {"top_p": 0.6, "frequency_penalty": 0.5, "presence_penalty": -1.5},
    {"temperature": 2, "min_p": 0.3, "logit_bias": {"11": 2.5}},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "allowed_token_ids": list(range(3, 200, 3))},
    {"top_k": 5, "min_tokens": 12, "stop_token_ids": [12, 13], "logit_bias": {"12": 33}},
]
ROUTED = json.loads((ROOT / "tests/fixtures/routed_experts.json").read_text())


@pytest.fixture(scope="module")
def trainers(start_lockstep, device):
    with start_lockstep(MODEL, *SMALL, *FOR_TRAINERS, "--draft-length", 3, device=device[1]) as running:
        yield running


@pytest.fixture(scope="module")
def usual(start_lockstep, device):
    with start_lockstep(MODEL, *SMALL, device=device[1]) as running:
        yield running


@pytest.fixture
def logits_after(device, tmp_path):
    """Row i follows token i."""

    def score(tokens):
        ids = ",".join(map(str, tokens))
        run_lockstep("score", MODEL, "--ids", ids, "--logits", tmp_path / "l.npy", *device, *FITTED)
        return np.load(tmp_path / "l.npy").astype(np.float64)

    return score


def request(prompt=PROMPT, **params):
    return {"token_ids": prompt, "sampling_params": {**PLAIN, "seed": 1, "max_tokens": 20, **params}}


def rollout(server, prompt=PROMPT, **params):
    return server.ask(GENERATE, request(prompt, **params))["choices"][0]


def log_softmax(values):
    return values - np.logaddexp.reduce(values)


def processed(logits, reply, settings):
    values, settings = logits.copy(), {**PLAIN, **settings}
    for token in set(PROMPT + reply):
        values[token] *= settings["repetition_penalty"] ** (-1 if values[token] > 0 else 1)
    for token in set(reply):
        values[token] -= settings.get("frequency_penalty", 0) * reply.count(token) + settings.get("presence_penalty", 0)
    for token, bias in settings.get("logit_bias", {}).items():
        values[int(token)] += bias
    if len(reply) < settings.get("min_tokens", 0):
        values[settings["stop_token_ids"]] = -np.inf
    if "allowed_token_ids" in settings:
        values[~np.isin(np.arange(len(values)), settings["allowed_token_ids"])] = -np.inf
    if settings["temperature"] == 0:
        return log_softmax(values)
    values /= settings["temperature"]
    if settings["top_k"] or settings["top_p"] < 1 or settings["min_p"]:
        values[values <= values.max() - 27] = -np.inf  # never drawn, so truncation cuts these too
    order = np.argsort(-values, kind="stable")
    values[order[settings["top_k"] or len(order) :]] = -np.inf
    shares = np.exp(log_softmax(values))[order]
    values[
        order[(np.cumsum(shares) - shares >= settings["top_p"]) | (shares < settings["min_p"] * shares[0])]
    ] = -np.inf
    return log_softmax(values)


def assert_ranked(entries, token, logprobs, count):
    """`entries` are (token, logprob, rank): the token itself, then the others among the best."""
    order = [int(each) for each in np.argsort(-logprobs, kind="stable") if logprobs[each] > -np.inf]
    expected = [token, *(each for each in order[:count] if each != token)]
    assert [(each, rank) for each, _, rank in entries] == [(each, order.index(each) + 1) for each in expected]
    assert [logprob for _, logprob, _ in entries] == pytest.approx(logprobs[expected], abs=2e-5)


def entries_of(content):
    return [(top["token_id"], top["logprob"], top["rank"]) for top in content["top_logprobs"]]


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"], validate=True)))


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(settings))
def test_processed_logprobs_and_masks_are_those_of_the_distribution_that_is_drawn_from(
    trainers, logits_after, settings
):
    choice = rollout(trainers, logprobs=10, **settings)
    reply = choice["token_ids"]
    assert len(reply) == (13 if "min_tokens" in settings else 20)
    logits = logits_after(PROMPT + reply)[len(PROMPT) - 1 :]
    expected = [processed(logits[index], reply[:index], settings) for index in range(len(reply))]
    for token, content, logprobs in zip(reply, choice["logprobs"]["content"], expected, strict=True):
        assert (content["token_id"], content["logprob"], content["rank"]) == entries_of(content)[0]
        assert_ranked(entries_of(content), token, logprobs, 10)
    truncates = settings.get("temperature") != 0 and settings.keys() & {"top_k", "top_p", "min_p"}
    masks = [np.flatnonzero(logprobs > -np.inf).tolist() for logprobs in expected]
    assert choice["sampling_mask"] == (masks if truncates else None)


def test_raw_logprobs_are_the_default_and_the_mode_changes_nothing_else(usual, trainers, logits_after):
    raw, other = (server.ask(GENERATE, request(logprobs=128, top_k=9, temperature=2)) for server in (usual, trainers))
    assert raw["system_fingerprint"] != other["system_fingerprint"]
    for server, expected in ((usual, ("raw_logprobs", False)), (trainers, ("processed_logprobs", True))):
        config = server.get("/server_info").json()["vllm_config"]["model_config"]
        assert (config["logprobs_mode"], config["return_sampling_mask"]) == expected
    choice = raw["choices"][0]
    reply = choice["token_ids"]
    assert reply == other["choices"][0]["token_ids"]
    assert choice["sampling_mask"] is None
    assert "routed_experts" not in choice
    logits = logits_after(PROMPT + reply)[len(PROMPT) - 1 :]
    for token, content, row in zip(reply, choice["logprobs"]["content"], logits, strict=False):
        assert_ranked(entries_of(content), token, log_softmax(row), 128)
    assert rollout(usual, logprobs=5)["logprobs"] == rollout(trainers, logprobs=5)["logprobs"]


def test_prompt_logprobs_are_raw_and_ranked_on_every_route(trainers, logits_after):
    settings = {"prompt_logprobs": 100, "max_tokens": 1, "temperature": 0.5, "top_k": 2, "return_token_ids": True}
    chat = trainers.ask(CHAT, {"messages": [user("Once upon a time")], **settings})
    prompt = chat["prompt_token_ids"]
    choices = trainers.ask(COMPLETIONS, {"prompt": [prompt, PROMPT], "n": 2, **settings})["choices"]
    scores = chat["prompt_logprobs"]
    assert choices[0]["prompt_logprobs"] == choices[1]["prompt_logprobs"] == scores
    assert (len(choices[2]["prompt_logprobs"]), choices[2]["logprobs"]) == (len(PROMPT), None)
    assert trainers.ask(GENERATE, request(prompt, prompt_logprobs=100))["prompt_logprobs"] == scores
    assert scores[0] is None
    for token, score, row in zip(prompt[1:], scores[1:], logits_after(prompt)[: len(prompt) - 1], strict=True):
        entries = [(int(each), entry["logprob"], entry["rank"]) for each, entry in score.items()]
        assert_ranked(entries, token, log_softmax(row), 100)
    assert max(score[str(token)]["rank"] for token, score in zip(prompt[1:], scores[1:], strict=True)) > 100


def test_trls_call_gets_its_three_lists(trainers):
    body = {**PLAIN, "prompt": [PROMPT, [8, 9]], "n": 2, "max_tokens": 6, "temperature": 0.7, "logprobs": 0, "seed": 1}
    choices = trainers.ask(COMPLETIONS, {**body, "return_token_ids": True, "return_tokens_as_token_ids": True})[
        "choices"
    ]
    assert [choice["prompt_token_ids"] for choice in choices] == [PROMPT, PROMPT, [8, 9], [8, 9]]
    same = rollout(trainers, max_tokens=6, temperature=0.7, logprobs=0)["logprobs"]["content"]
    listed = choices[0]["logprobs"]
    assert listed["tokens"] == [f"token_id:{content['token_id']}" for content in same]
    assert listed["token_logprobs"] == [content["logprob"] for content in same]
    assert listed["top_logprobs"] == [{f"token_id:{content['token_id']}": content["logprob"]} for content in same]


def test_all_of_it_is_the_same_alone_cached_streamed_and_among_others(trainers, start_lockstep, device):
    bodies = [request(PROMPT * (1 + index), logprobs=index, n=2, **each) for index, each in enumerate(SETTINGS)]
    flags = [*SMALL, *FOR_TRAINERS, "--no-prefix-cache", "--speculation", "off", "--step-rows", 16]
    with start_lockstep(MODEL, *flags, device=device[1]) as lone:
        alone = [lone.ask(GENERATE, body)["choices"] for body in bodies]
    for _ in range(2):
        with ThreadPoolExecutor(len(bodies)) as pool:
            answers = list(pool.map(lambda body: trainers.ask(GENERATE, body), bodies))
        assert [answer["choices"] for answer in answers] == alone
    assert answers[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == len(bodies[-1]["token_ids"]) - 1

    chunks = [chunk["choices"][0] for chunk in trainers.ask(GENERATE, {**bodies[2], "stream": True})]
    chunks = [chunk for chunk in chunks if chunk["index"] == 1]
    for name in ("token_ids", "sampling_mask"):
        assert [item for chunk in chunks for item in chunk[name]] == alone[2][1][name]
    assert [item for chunk in chunks for item in chunk["logprobs"]["content"]] == alone[2][1]["logprobs"]["content"]
    assert [chunk["routed_experts"] for chunk in chunks if "routed_experts" in chunk] == [alone[2][1]["routed_experts"]]


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_routed_experts_are_those_of_transformers(start_lockstep, name, backend):
    with start_lockstep(TINY_MODELS / name, *SMALL, "--enable-return-routed-experts", device=backend) as server:
        experts = experts_of(rollout(server, ROUTED[name]["tokens"], max_tokens=1))
    expected = np.array(ROUTED[name]["experts"]).swapaxes(0, 1)
    assert (experts.shape, experts.dtype) == (expected.shape, np.uint8)
    # Rounding turns a few near ties the other way.
    assert (np.sort(experts) == expected).all(axis=-1).mean() >= {"reference": 0.99, "cpu": 0.95, "cuda": 0.9}[backend]


def test_a_replys_routed_experts_are_those_of_its_tokens_as_a_prompt(trainers):
    choice = rollout(trainers)
    experts, tokens = experts_of(choice), PROMPT + choice["token_ids"]
    assert len(experts) == len(tokens) - 1
    for salt in ("", "cold"):
        body = {"prompt": tokens, "max_tokens": 0, "cache_salt": salt}
        assert np.array_equal(experts_of(trainers.ask(COMPLETIONS, body)["choices"][0]), experts)
    assert np.array_equal(experts_of(rollout(trainers, routed_experts_prompt_start=4)), experts[4:])
    chat = trainers.ask(CHAT, {"messages": [user("Hi")], "max_tokens": 3, "ignore_eos": True})
    assert len(experts_of(chat["choices"][0])) == chat["usage"]["total_tokens"] - 1


def test_more_than_256_experts_take_two_bytes(start_lockstep, tmp_path):
    config = json.loads((TINY_MODELS / "qwen3-moe/config.json").read_text())
    (tmp_path / "wide.json").write_text(json.dumps({**config, "num_experts": 300, "num_local_experts": 300}))
    with start_lockstep(tmp_path / "wide.json", "--format", "bf16", *SMALL, "--enable-return-routed-experts") as server:
        experts = experts_of(rollout(server, list(range(100))))
    assert experts.dtype == np.uint16
    assert 256 <= experts.max() < 300


def test_a_dense_model_cannot_return_routed_experts():
    message = error_message("serve", TINY_MODELS / "llama", "--port", 0, "--enable-return-routed-experts", exit_code=2)
    assert "the model has none" in message
