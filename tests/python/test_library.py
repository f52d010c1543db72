"""The Python package, and through it the C interface."""

import json
import math
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lockstep
import numpy
import pytest
from conftest import ROOT, TINY_MODELS, run_lockstep
from lockstep import LLM, SamplingParams

HYBRID = TINY_MODELS / "qwen3.5"
OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 256, "max_num_seqs": 8, "quiet": True}
PROMPTS = ["Once upon a time", "щ🦊 and more " * 5, "a"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def seeded(**changes):
    return SamplingParams(**{"max_tokens": 12, "temperature": 1, "seed": 7, "ignore_eos": True, **changes})


@pytest.fixture(scope="module")
def tiny():
    with LLM(HYBRID, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def real(real_model):
    with LLM(real_model, **{**OPTIONS, "threads": None}) as llm:
        yield llm


def test_a_batch_gives_what_each_prompt_gives_alone(tiny):
    together = tiny.generate(PROMPTS, seeded())
    assert [result.prompt for result in together] == PROMPTS
    assert [result.outputs for result in together] == [tiny.generate(each, seeded())[0].outputs for each in PROMPTS]
    assert together[0].outputs != tiny.generate(PROMPTS[0], seeded(seed=8))[0].outputs
    assert (len(together[0].outputs[0].token_ids), together[0].outputs[0].finish_reason) == (12, "length")


def test_it_gives_the_bits_of_the_command_line(tiny):
    flags = ["--raw", "-n", 12, "--temperature", 1, "--seed", 7, "--json", "--device", "cpu"]
    printed = json.loads(run_lockstep("run", HYBRID, PROMPTS[0], *flags).stdout)
    [result] = tiny.generate(PROMPTS[0], seeded(ignore_eos=False))
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (printed["prompt_ids"], printed["ids"])
    assert result.outputs[0].token_logprobs == numpy.float32(printed["logprobs"]).tolist()
    assert run_lockstep("--version").stdout == f"lockstep {lockstep.__version__}\n"


def test_every_shape_of_prompt_means_the_same(tiny):
    ids = tiny.tokenize(PROMPTS[1])
    assert tiny.detokenize(tiny.tokenize(PROMPTS[1], add_special_tokens=False)) == PROMPTS[1]
    expected = tiny.generate(PROMPTS[1], seeded())[0].outputs
    shapes = [ids, [ids], numpy.array(ids), numpy.array([ids]), {"prompt_token_ids": ids}, [{"prompt": PROMPTS[1]}]]
    for shape in shapes:
        assert [result.outputs for result in tiny.generate(shape, seeded())] == [expected]
    assert tiny.generate([]) == []


def test_the_seed_that_was_drawn_repeats_the_reply(tiny):
    first, second = tiny.generate(["a", "a"], seeded(seed=None))
    assert first.seed != second.seed
    assert tiny.generate("a", seeded(seed=first.seed))[0].outputs == first.outputs


def test_scoring_returns_the_logprobs_of_generation(tiny):
    [result] = tiny.generate(PROMPTS[0], seeded(prompt_logprobs=0))
    reply, start = result.outputs[0], len(result.prompt_token_ids)
    [score] = tiny.score(result.prompt_token_ids + reply.token_ids)
    assert score.logprobs[start:] == reply.token_logprobs
    scored = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
    assert score.logprobs[:start] == [entry and entry[token].logprob for token, entry in scored]
    assert score.perplexity == pytest.approx(math.exp(-numpy.mean(score.logprobs[1:])))


def test_logprobs_rank_the_likeliest_tokens(tiny):
    reply = tiny.generate("a", seeded(temperature=0, logprobs=3))[0].outputs[0]
    assert len(reply.logprobs) == 12
    for token, logprob, entries in zip(reply.token_ids, reply.token_logprobs, reply.logprobs, strict=True):
        assert (entries[token].rank, entries[token].logprob) == (1, logprob)
        assert [entry.rank for entry in sorted(entries.values(), key=lambda entry: -entry.logprob)] == [1, 2, 3]


def test_a_stream_joins_to_the_whole_replies(tiny):
    params = seeded(n=2)
    whole = tiny.generate(PROMPTS[:2], params) + tiny.chat(QUESTION, params)
    pieces = list(tiny.stream([*PROMPTS[:2], QUESTION], params))
    for index, result in enumerate(whole):
        assert result.outputs[0].token_ids != result.outputs[1].token_ids
        for reply in result.outputs:
            own = [piece for piece in pieces if (piece.prompt_index, piece.index) == (index, reply.index)]
            assert "".join(piece.text for piece in own) == reply.text
            assert [token for piece in own for token in piece.token_ids] == reply.token_ids
            assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]


def test_threads_share_a_model(tiny):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda seed: tiny.generate("a", seeded(seed=seed))[0].outputs, range(12)))
    assert replies == [result.outputs for result in tiny.generate(["a"] * 12, [seeded(seed=n) for n in range(12)])]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", [1] * 300]), "prompt 1: .*300.*256"),
        (lambda llm: llm.generate([10**6]), "prompt"),
        (lambda llm: llm.generate("a", SamplingParams(temperature=-1)), "temperature"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "2 prompts but 1"),
        (lambda llm: llm.chat([{"role": "wizard", "content": "x"}]), "role"),
        (lambda llm: llm.detokenize([-1]), "outside the vocabulary"),
        (lambda llm: llm.detokenize([2**32]), "outside the vocabulary"),
        (lambda llm: LLM(HYBRID, device="gpu"), "device must be one of auto, cpu, cuda"),
        (lambda llm: LLM(HYBRID, activation_bits=6), "activation_bits must be one of 16, 8, 4"),
        (lambda llm: LLM(HYBRID, device="cpu", activation_bits=8), "only the CUDA back end offers 8-bit"),
    ],
)
def test_a_wrong_call_is_a_value_error_and_harms_nothing(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny)
    assert len(tiny.generate("a", seeded())[0].outputs[0].token_ids) == 12


def test_a_missing_model_is_named():
    with pytest.raises(RuntimeError, match="no-such-model.gguf"):
        LLM("no-such-model.gguf")


def test_a_stream_outlives_its_closed_model():
    llm = LLM(HYBRID, **OPTIONS)
    stream = llm.stream("a", seeded())
    first = next(stream)
    llm.close()
    assert sum(len(piece.token_ids) for piece in [first, *stream]) == 12
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_a_real_model_answers_and_obeys_stops_and_schemas(real):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    settings = [{}, {"stop": "Paris"}, {"json_schema": {**schema, "additionalProperties": False}}]
    results = real.chat([QUESTION] * 3, [SamplingParams(temperature=0, max_tokens=20, **each) for each in settings])
    free, stopped, shaped = (result.outputs[0] for result in results)
    assert "Paris" in free.text
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (free.text.split("Paris")[0], "stop", "Paris")
    assert json.loads(shaped.text) == {"city": "Paris"}


def test_other_threads_run_during_generation(real):
    worker = threading.Thread(target=real.generate, args=("Once", seeded()))
    worker.start()
    turns = 0
    while worker.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 20  # with the GIL held through each wait, there would be one turn in 50 ms


def test_ctrl_c_cancels_the_work_and_leaves_the_model_usable():
    # Uncancelled, these would hold up the second call for far longer than the test waits.
    program = f"""
import sys, threading
sys.path.insert(0, {str(ROOT / "build" / "python")!r})
from lockstep import LLM, SamplingParams
llm = LLM({str(HYBRID)!r}, **{OPTIONS})
try:
    threading.Timer(0.3, print, ["started"], {{"flush": True}}).start()
    llm.generate(["a"] * 100, SamplingParams(n=128, max_tokens=250, ignore_eos=True))
except KeyboardInterrupt:
    print(len(llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids))
"""
    heed_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c)
    try:
        assert process.stdout.readline() == b"started\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[0], process.returncode) == (b"3\n", 0)
    finally:
        process.kill()
