"""AsyncLLM gives what LLM gives, and stops when it is told to."""

import asyncio
import os

import pytest
from conftest import TINY_MODELS
from lockstep import (
    AsyncEngineArgs,
    AsyncLLM,
    CompletionOutput,
    LoRARequest,
    RequestOutputKind,
    SamplingParams,
    ToolCall,
)
from lockstep.outputs import joined

QUESTION = [{"role": "user", "content": "Why?"}]
OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 30_000, "max_num_seqs": 2, "quiet": True}


def seeded(**changes):
    return SamplingParams(**{"max_tokens": 12, "seed": 7, "ignore_eos": True, **changes})


def endless(**changes):
    """It takes every place in the batch, for far longer than any test may."""
    return seeded(max_tokens=None, n=128, **changes)


def run(work):
    return asyncio.run(asyncio.wait_for(work, 60))


async def collect(outputs):
    return [output async for output in outputs]


@pytest.fixture
def engine():
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=TINY_MODELS / "qwen3.5", **OPTIONS))
    yield engine
    engine.shutdown()


@pytest.mark.parametrize("kind", RequestOutputKind)
@pytest.mark.parametrize("prompt", ["Once upon", QUESTION], ids=["text", "chat"])
def test_each_kind_of_output_adds_up_to_the_whole_reply(engine, kind, prompt):
    params = seeded(n=3, max_tokens=100, logprobs=2, prompt_logprobs=1, output_kind=kind)
    [whole] = (engine.llm.chat if prompt is QUESTION else engine.llm.generate)(prompt, params)
    outputs = run(collect(engine.generate(prompt, params, "r")))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    for output in outputs:
        assert (output.request_id, output.prompt, output.prompt_token_ids) == (
            "r",
            whole.prompt,
            whole.prompt_token_ids,
        )
    assert outputs[-1].prompt_logprobs == whole.prompt_logprobs
    for expected in whole.outputs:
        own = [choice for output in outputs for choice in output.outputs if choice.index == expected.index]
        if kind is RequestOutputKind.DELTA:
            assert "".join(piece.text for piece in own) == expected.text
            assert [entry for piece in own for entry in piece.logprobs] == expected.logprobs
            assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]
        else:
            assert own[-1] == expected and (kind is RequestOutputKind.CUMULATIVE or len(own) == 1)
            assert all(choice.token_ids == expected.token_ids[: len(choice.token_ids)] for choice in own)


def test_many_requests_share_one_descriptor_and_change_no_bit(engine):
    params = [seeded(seed=seed, max_tokens=2) for seed in range(1500)]
    before, counts = len(os.listdir("/proc/self/fd")), []

    async def last(each):
        outputs = await collect(engine.generate("a", each))
        counts.append(len(os.listdir("/proc/self/fd")))
        return outputs[-1].outputs

    async def together():
        return await asyncio.gather(*map(last, params))

    assert run(together()) == [result.outputs for result in engine.llm.generate(["a"] * len(params), params)]
    assert max(counts) < before + 10


def test_abort_ends_a_request_with_what_it_has(engine):
    async def scenario():
        outputs = engine.generate("a", endless(), "r")
        await anext(outputs)
        with pytest.raises(ValueError, match="running already"):
            await anext(engine.generate("b", seeded(), "r"))
        await engine.abort(["r", "unknown"])
        await collect(engine.generate("b", seeded()))  # The places are free before the reader has returned.
        return await collect(outputs)

    [last] = run(scenario())
    assert last.finished and [choice.finish_reason for choice in last.outputs] == ["abort"] * 128
    ids = last.outputs[0].token_ids
    assert ids and ids == engine.llm.generate("a", seeded(max_tokens=len(ids)))[0].outputs[0].token_ids


@pytest.mark.parametrize("kind", RequestOutputKind)
@pytest.mark.parametrize("how", ["abort", "cancel"])
@pytest.mark.parametrize("is_submitted", [False, True])
def test_a_request_can_be_ended_at_any_time(engine, kind, how, is_submitted):
    async def scenario():
        task = asyncio.create_task(collect(engine.generate("a", endless(output_kind=kind), "r")))
        await asyncio.sleep(0)
        while is_submitted and engine._running["r"].job is None:
            await asyncio.sleep(0.001)
        if how == "abort":
            await engine.abort("r")
            assert {choice.finish_reason for choice in (await task)[-1].outputs} == {"abort"}
        else:
            task.cancel()
            await asyncio.wait([task])
        assert engine.get_num_unfinished_requests() == 0
        return await collect(engine.generate("b", seeded(), "r"))

    assert run(scenario())[-1].outputs[0].finish_reason == "length"


def test_a_bad_request_raises_and_frees_its_id(engine):
    with pytest.raises(ValueError, match="temperature"):
        run(collect(engine.generate("a", seeded(temperature=-1), "r")))
    with pytest.raises(TypeError, match="'tool'"):
        run(collect(engine.generate(QUESTION, seeded(), "r", tool=[])))
    assert run(collect(engine.generate("a", seeded(), "r")))[-1].finished


def test_a_trainer_pauses_updates_and_resumes_while_others_wait(engine):
    async def scenario():
        await engine.pause_generation(mode="keep")
        reply = asyncio.create_task(collect(engine.generate("a", seeded())))
        # More than a pool has threads.
        scores = [asyncio.create_task(engine.score([5, 6, 7])) for _ in range(40)]
        await engine.update_weights(TINY_MODELS / "qwen3.5", weight_version="next")
        assert await engine.is_paused() and not any(task.done() for task in [reply, *scores])
        await engine.resume_generation()
        await asyncio.gather(*scores)
        return (await reply)[-1].outputs[0]

    reply = run(scenario())
    assert [(span.version, span.start, span.end) for span in reply.weight_versions] == [("next", 0, 12)]


def test_a_pause_aborts_a_reply_and_sleep_keeps_the_bits(engine):
    async def scenario():
        before = await collect(engine.generate("a", seeded()))
        outputs = engine.generate("a", endless())
        await anext(outputs)
        await engine.sleep()
        assert {choice.finish_reason for choice in (await collect(outputs))[-1].outputs} == {"abort"}
        assert await engine.is_sleeping() and await engine.wake_up()
        assert (await collect(engine.generate("a", seeded())))[-1].outputs == before[-1].outputs

    run(scenario())


def test_a_request_chooses_its_adapter():
    engine = AsyncLLM(TINY_MODELS / "qwen3.5", enable_lora=True, **OPTIONS)
    adapter = LoRARequest("policy", 1, TINY_MODELS.with_name("adapters") / "qwen3.5")
    last = run(collect(engine.generate("a", seeded(), lora_request=adapter)))[-1]
    [adapted, plain] = engine.llm.generate(["a", "a"], seeded(), lora_request=[adapter, None])
    assert last.outputs == adapted.outputs != plain.outputs and last.lora_request is adapter
    assert run(engine.list_loras()) == {1}


def test_the_pieces_of_tool_calls_are_joined():
    def piece(*calls):
        return CompletionOutput(0, "", "", [ToolCall(*call) for call in calls], [], [], None, None, None)

    [whole] = joined([piece((0, "f", '{"a"')), piece((0, "", ": 1}"), (1, "g", "{")), piece((1, "", "}"))]).values()
    assert whole.tool_calls == [ToolCall(0, "f", '{"a": 1}'), ToolCall(1, "g", "{}")]
