"""vLLM's LoRARequest, and through it the C interface."""

import asyncio
import shutil

import pytest
from adapter_files import ADAPTERS, LLAMA, copy_adapter
from lockstep import LLM, AsyncLLM, EngineArgs, LoRARequest, SamplingParams, _native

OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 256, "quiet": True}
PARAMS = SamplingParams(max_tokens=10, temperature=1, seed=3, ignore_eos=True, logprobs=0)
PROMPT = "Once upon a time"
USUAL = LoRARequest("usual", 1, ADAPTERS / "llama")


def bits(llm, lora_request=None):
    return llm.generate(PROMPT, PARAMS, lora_request=lora_request)[0].outputs[0].token_logprobs


@pytest.fixture
def llm(device):
    with LLM(LLAMA, **OPTIONS | {"device": device[1]}, memory_limit=2**31, enable_lora=True, max_loras=2) as loaded:
        yield loaded


def test_more_adapters_than_slots_share_a_call_and_keep_their_bits(llm, device, tmp_path):
    others = [LoRARequest("x", alpha, copy_adapter(tmp_path / str(alpha), lora_alpha=alpha)) for alpha in (2, 3, 4)]
    adapters = [USUAL, None, *others]
    alone = [bits(llm, one) for one in adapters]
    assert len(set(map(tuple, alone))) == len(adapters)
    together = llm.generate([PROMPT] * 15, PARAMS, lora_request=adapters * 3)
    assert [result.outputs[0].token_logprobs for result in together] == alone * 3
    assert [result.lora_request for result in together] == adapters * 3
    with LLM(LLAMA, **OPTIONS | {"device": device[1]}, memory_limit=2**31) as plain:
        assert (bits(plain), plain.fingerprint) == (alone[1], llm.fingerprint)


def test_chat_stream_and_score_take_an_adapter(llm):
    [result] = llm.chat([{"role": "user", "content": "Hello"}], PARAMS, lora_request=USUAL)
    reply = result.outputs[0]
    tokens = result.prompt_token_ids + reply.token_ids
    [adapted], [base] = llm.score([tokens], lora_request=USUAL), llm.score([tokens])
    assert adapted.logprobs[-10:] == reply.token_logprobs != base.logprobs[-10:]
    pieces = llm.stream([result.prompt_token_ids], PARAMS, lora_request=USUAL)
    assert [logprob for piece in pieces for logprob in piece.token_logprobs] == reply.token_logprobs


def test_a_folder_is_read_again_only_for_a_new_path_or_load_inplace(llm, tmp_path):
    first = LoRARequest("policy", 7, copy_adapter(tmp_path))
    old, fingerprint = bits(llm, first), llm.lora_fingerprint(first)
    copy_adapter(tmp_path, lora_alpha=1)
    assert bits(llm, first) == old
    new = bits(llm, LoRARequest("policy", 7, tmp_path, load_inplace=True))
    assert bits(llm, first) == new != old
    assert len({fingerprint, llm.lora_fingerprint(first), llm.fingerprint}) == 3
    assert bits(llm, LoRARequest("policy", 7, ADAPTERS / "llama")) == old


def test_an_adapter_outlasts_sleep_and_names_its_own_fingerprint(llm):
    before = bits(llm, USUAL)
    llm.sleep(level=1)
    llm.wake_up()
    reply = llm.generate(PROMPT, PARAMS, lora_request=USUAL)[0].outputs[0]
    assert reply.token_logprobs == before
    assert [span.fingerprint for span in reply.weight_versions] == [llm.lora_fingerprint(USUAL)]


def test_a_failed_reload_leaves_the_old_adapter(llm, tmp_path):
    request = LoRARequest("policy", 7, copy_adapter(tmp_path / "a"))
    old = bits(llm, request)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(ValueError, match="does not exist"):
        bits(llm, LoRARequest("policy", 7, tmp_path / "a", load_inplace=True))
    assert bits(llm, request) == old


def test_only_the_latest_adapters_stay_in_memory_but_one_call_may_name_more():
    with LLM(LLAMA, **OPTIONS, enable_lora=True, max_loras=1, max_cpu_loras=2) as llm:
        requests = [LoRARequest("step", number, ADAPTERS / "llama") for number in range(1, 6)]
        results = llm.generate([PROMPT] * 5, PARAMS, lora_request=requests)
        assert [result.outputs[0].token_logprobs for result in results] == [bits(llm, requests[-1])] * 5
        assert llm.list_loras() == {4, 5}
        name = llm._adapters.entries[4][1].encode()
        assert (llm.remove_lora(4), llm.remove_lora(4), llm.list_loras()) == (True, False, {5})
        assert _native.library.lockstep_unload_lora(llm._loaded().handle, name) == _native.INVALID


def test_mistakes_name_their_cause():
    with LLM(LLAMA, **OPTIONS) as plain, pytest.raises(ValueError, match="enable_lora"):
        bits(plain, USUAL)
    with LLM(LLAMA, **OPTIONS, enable_lora=True, max_lora_rank=2) as llm:
        with pytest.raises(ValueError, match="max_lora_rank"):
            llm.add_lora(USUAL)
        with pytest.raises(ValueError, match="2 entries"):
            bits(llm, [None, None])
        with pytest.raises(TypeError, match="LoRARequest"):
            bits(llm, "usual")
    with pytest.raises(ValueError, match="lora_int_id"):
        LoRARequest("zero", 0, "path")


def test_the_async_interface_takes_an_adapter():
    async def generate():
        engine = AsyncLLM.from_engine_args(EngineArgs(LLAMA, **OPTIONS, enable_lora=True))
        results = [result async for result in engine.generate(PROMPT, PARAMS, "one", lora_request=USUAL)]
        return results[-1].outputs[0].token_logprobs

    with LLM(LLAMA, **OPTIONS, enable_lora=True) as llm:
        assert asyncio.run(generate()) == bits(llm, USUAL) != bits(llm)
