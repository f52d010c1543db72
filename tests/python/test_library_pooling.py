"""embed, classify and rerank in the Python package, and through it the C interface."""

import math

import numpy
import pytest
from adapter_files import ADAPTERS, copy_adapter
from conftest import TINY_MODELS
from lockstep import LLM, LoRARequest, PoolingParams, SamplingParams
from pooling_models import FOLDER, edited, expected
from tensor_edits import read_tensors, write_tensors

OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 512, "max_num_seqs": 8, "quiet": True}
RAW = PoolingParams(use_activation=False)


def assert_near_transformers(name, rows):
    exact = [value for case in expected(name)["cases"] for value in case["values"]]
    error = math.dist([value for row in rows for value in row], exact) / math.hypot(*exact)
    assert error < 1.25 * expected(name)["bf16_error"]


def test_embed_takes_texts_and_ids_together_or_alone():
    cases = expected("embedding")["cases"]
    with LLM(FOLDER / "embedding", runner="pooling", **OPTIONS) as llm:
        results = llm.embed([case["body"]["input"] for case in cases], pooling_params=RAW)
        assert [result.prompt_token_ids for result in results] == [case["ids"] for case in cases]
        assert_near_transformers("embedding", [result.outputs.embedding for result in results])
        assert llm.embed({"prompt_token_ids": cases[5]["ids"]}, pooling_params=RAW)[0].outputs == results[5].outputs
        short, whole = llm.embed(["owl", "owl"], pooling_params=[PoolingParams(dimensions=3), PoolingParams()])
        assert (len(short.outputs.embedding), len(whole.outputs.embedding)) == (3, 64)
        assert math.hypot(*short.outputs.embedding) == pytest.approx(1)
        assert len(llm.embed("?" * 900, tokenization_kwargs={"truncate_prompt_tokens": 4})[0].prompt_token_ids) == 4
        with pytest.raises(ValueError, match="no LM head"):
            llm.generate("owl")
        with pytest.raises(ValueError, match="ForSequenceClassification"):
            llm.classify("owl")


def test_classify_gives_a_chat_its_reward():
    cases = expected("reward")["cases"]
    with LLM(FOLDER / "reward", **OPTIONS) as llm:
        results = llm.classify([case["body"]["messages"] for case in cases], pooling_params=RAW)
        assert [result.prompt_token_ids for result in results] == [case["ids"] for case in cases]
        assert_near_transformers("reward", [result.outputs.probs for result in results])
        [alone] = llm.classify(cases[0]["body"]["messages"])
        assert alone.outputs.probs == [pytest.approx(1 / (1 + math.exp(-results[0].outputs.probs[0])))]


def test_rerank_keeps_the_documents_order():
    bodies = [case["body"] for case in expected("reranker")["cases"]]
    with LLM(FOLDER / "reranker", **OPTIONS) as llm:
        alone = [llm.rerank(body["query"], body["documents"], pooling_params=RAW) for body in bodies]
        assert_near_transformers("reranker", alone)
        scores = llm.rerank(bodies[0]["query"], [body["documents"][0] for body in bodies], pooling_params=RAW)
        assert scores[::6] == [score for [score] in alone[::6]]
        assert llm.rerank("owl", []) == []


def test_prompt_logprobs_and_scores_share_a_prefix_with_the_same_bits():
    prompts = [[*range(300), *range(first, first + 9)] for first in range(4)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=3, temperature=0)
    with LLM(TINY_MODELS / "qwen3.5", enable_prefix_caching=False, **OPTIONS) as llm:
        alone, scores = llm.generate(prompts, params), llm.score(prompts)
    with LLM(TINY_MODELS / "qwen3.5", **OPTIONS) as llm:
        cached = llm.generate(prompts, params)
        assert [result.prompt_logprobs for result in cached] == [result.prompt_logprobs for result in alone]
        assert sum(309 - result.num_cached_tokens for result in cached) <= 309 + 3 * 65
        assert llm.score(prompts) == scores


@pytest.mark.parametrize(("name", "tensor"), [("reward", "score.weight"), ("embedding", "norm.weight")])
def test_new_weights_give_the_values_of_a_fresh_load(tmp_path, name, tensor):
    folder = edited(name, tmp_path, {})
    tensors = read_tensors(folder / "model.safetensors")
    dtype, shape, data = tensors[tensor]
    reversed_bits = numpy.frombuffer(data, "<u2")[::-1]
    write_tensors(folder / "model.safetensors", tensors | {tensor: (dtype, shape, reversed_bits.tobytes())})

    def observe(llm):
        return (llm.classify if name == "reward" else llm.embed)("An owl sat in the barn.")[0].outputs, llm.fingerprint

    with LLM(folder, **OPTIONS) as fresh, LLM(FOLDER / name, **OPTIONS) as llm:
        before = observe(llm)
        llm.update_weights(folder)
        assert observe(llm) == observe(fresh)
        assert observe(llm)[0] != before[0]
        llm.update_weights(FOLDER / name)
        assert observe(llm) == before
        llm.update_weights({tensor: (reversed_bits.astype("<u4") << 16).view("<f4").reshape(shape)})
        llm.sleep()
        llm.wake_up()
        assert observe(llm) == observe(fresh)


def test_an_update_with_other_pooling_is_refused(tmp_path):
    with LLM(FOLDER / "reward", **OPTIONS) as llm, pytest.raises(ValueError, match="settings"):
        llm.update_weights(edited("reward", tmp_path, {"config.json": {"pad_token_id": 1}}))


def test_an_adapter_applies_to_rewards_and_embeddings_and_has_a_cache_of_its_own(tmp_path):
    def without_the_trunks_name(tensors):
        for name in list(tensors):
            tensors[name.replace("model.model.", "model.")] = tensors.pop(name)

    base = edited("reward", tmp_path, {"config.json": {"architectures": ["LlamaModel"]}})
    trunk = read_tensors(base / "model.safetensors").items()
    write_tensors(base / "model.safetensors", {name[6:]: data for name, data in trunk if name.startswith("model.")})
    runs = [
        (FOLDER / "reward", LLM.classify, copy_adapter(tmp_path / "first", task_type="SEQ_CLS")),
        (base, LLM.embed, copy_adapter(tmp_path / "second", edit_tensors=without_the_trunks_name)),
        (TINY_MODELS / "llama", LLM.score, ADAPTERS / "llama"),
    ]
    for model, method, adapter in runs:

        def observe(llm, adapter, method=method):
            [result] = method(llm, list(range(1, 200)), lora_request=adapter and LoRARequest("tuned", 1, str(adapter)))
            return result.logprobs if method is LLM.score else result.outputs

        with LLM(model, enable_lora=True, **OPTIONS) as llm, LLM(model, enable_lora=True, **OPTIONS) as fresh:
            assert observe(llm, None) != observe(llm, adapter) == observe(fresh, adapter)
