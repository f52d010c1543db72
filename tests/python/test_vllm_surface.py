"""What a script written for vLLM asks of LLM, SamplingParams and the tokenizer."""

import dataclasses
import json
import pickle

import numpy
import pytest
import tokenizers
from conftest import TINY_MODELS
from lockstep import LLM, EngineArgs, SamplingParams, TokensPrompt, vllm_arguments
from mock_hub import REPOSITORY
from model_files import copy_folder, update_json

MODEL = TINY_MODELS / "qwen3.5"
OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 128, "max_num_seqs": 8, "quiet": True}
QUESTION = [{"role": "user", "content": "Why?"}]


def seeded(**changes):
    return SamplingParams(**{"max_tokens": 12, "seed": 7, "ignore_eos": True, **changes})


def reply(llm, params=None, prompt="Once upon", **options):
    return llm.generate(prompt, params or seeded(), **options)[0].outputs[0]


@pytest.fixture(scope="module")
def tiny():
    with LLM(MODEL, **OPTIONS) as llm:
        yield llm


def test_the_usual_arguments_change_no_bit(tiny):
    usual = EngineArgs(
        model=str(MODEL),
        tokenizer=str(MODEL),
        dtype="bfloat16",
        tensor_parallel_size=1,
        gpu_memory_utilization=0.3,
        enforce_eager=True,
        trust_remote_code=True,
        max_num_batched_tokens=4096,
        enable_prefix_caching=None,
        quantization=None,
        hf_overrides={},
        seed=0,
        **OPTIONS,
    )
    with LLM.from_engine_args(usual) as llm:
        assert (llm.fingerprint, reply(llm)) == (tiny.fingerprint, reply(tiny))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "float16"),
        ("dtype", "float32"),
        ("generation_config", "some/folder"),
        ("gpu_memory_utilization", 90),
        ("hf_overrides", {"rope_theta": 1}),
        ("hf_token", "hf_secret"),
        ("kv_cache_dtype", "fp8"),
        ("load_format", "dummy"),
        ("override_generation_config", {"num_beams": 2}),
        ("quantization", "fp8"),
        ("tensor_parallel_size", 2),
        ("tokenizer", "other/model"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}") as refusal:
        LLM(MODEL, **OPTIONS, **{name: value})
    assert "secret" not in str(refusal.value)


def test_an_unknown_argument_is_a_type_error():
    with pytest.raises(TypeError, match="'enforce_eagre' .did you mean enforce_eager"):
        LLM(MODEL, enforce_eagre=True)


def test_dtype_and_quantization_may_describe_a_quantized_checkpoint():
    with LLM(TINY_MODELS / "fp8-blocks", dtype="half", quantization="fp8", **OPTIONS) as llm:
        assert len(reply(llm).token_ids) == 12


def test_arguments_become_options(monkeypatch):
    monkeypatch.setattr(vllm_arguments, "gpu_memory", lambda device: 1000)
    options = {"device": "auto", "context": -1, "memory_limit": None, "graphs": True}
    given = {"gpu_memory_utilization": 0.25, "enforce_eager": True, "revision": "v2"}
    plan = vllm_arguments.translate("a/b:Q8_0", options, given)
    assert plan.model == "hf:a/b@v2:Q8_0"
    assert plan.options == {"device": "auto", "context": None, "memory_limit": 250, "graphs": False}
    assert vllm_arguments.translate("a/b", {**options, "memory_limit": 99}, given).options["memory_limit"] == 99


@pytest.mark.gpu
def test_gpu_memory_utilization_is_a_share_of_the_card():
    total = vllm_arguments.gpu_memory("cuda")
    assert total == vllm_arguments.gpu_memory("cuda:0") == vllm_arguments.gpu_memory("auto") > 2**32
    with pytest.raises(RuntimeError, match="memory"):
        LLM(MODEL, device="cuda", gpu_memory_utilization=1e-6)
    with LLM(MODEL, device="cuda", gpu_memory_utilization=2**31 / total) as llm:
        assert len(reply(llm).token_ids) == 12


def test_a_plain_repository_name_and_a_revision(hub, tiny):
    hub.files = {path.name: path.read_bytes() for path in MODEL.iterdir()}
    with LLM(REPOSITORY, revision=hub.commit, dtype="bfloat16", **OPTIONS) as llm:
        assert reply(llm) == reply(tiny)
    with pytest.raises(RuntimeError, match="no revision 'v2'"):
        LLM(REPOSITORY, revision="v2")


def test_the_seed_of_the_llm_repeats_a_script_whose_requests_have_none():
    def script(seed):
        with LLM(MODEL, seed=seed, **OPTIONS) as llm:
            return [reply(llm, seeded(seed=None)).token_ids for _ in range(2)]

    first, second = script(1)
    assert script(1) == [first, second] != script(2) and first != second


def test_the_generation_config_can_be_dropped_or_overridden(tiny, tmp_path):
    folder = copy_folder(MODEL.name, tmp_path)
    update_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.5, "top_k": 2})
    for arguments, settings in [
        ({}, {"temperature": 0.5, "top_k": 2}),
        ({"generation_config": "vllm"}, {"temperature": 1, "top_k": 0}),
        ({"override_generation_config": {"top_k": 5}}, {"temperature": 0.5, "top_k": 5}),
    ]:
        with LLM(folder, **arguments, **OPTIONS) as llm:
            assert reply(llm) == reply(tiny, seeded(**settings))
            assert reply(llm, seeded(top_k=1)) == reply(tiny, seeded(top_k=1, temperature=settings["temperature"]))
            assert settings.items() <= vars(llm.get_default_sampling_params()).items()


def test_a_chat_template_may_be_a_file(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}!", encoding="utf-8-sig")
    for path in (tmp_path / "chat.jinja", str(tmp_path / "chat.jinja")):
        with LLM(MODEL, chat_template=path, **OPTIONS) as llm:
            assert llm.chat(QUESTION, seeded())[0].prompt == "Why?!"


def test_max_tokens_of_none_is_no_limit_and_left_out_is_16(tiny):
    unset = SamplingParams(seed=1, ignore_eos=True)
    for params in (unset, unset.clone(), pickle.loads(pickle.dumps(unset)), dataclasses.replace(unset, n=1)):
        assert len(reply(tiny, params).token_ids) == params.max_tokens == 16
        [answer] = tiny.chat(QUESTION, params)
        assert len(answer.prompt_token_ids + answer.outputs[0].token_ids) == 128
    assert len(reply(tiny, seeded(max_tokens=None), [5, 6]).token_ids) == 126


def test_prompts_in_vllms_shapes(tiny):
    ids = tiny.tokenize("Once upon a time")
    [named] = tiny.generate(TokensPrompt(prompt_token_ids=ids, prompt="a label"), seeded(), priority=[0])
    assert (named.prompt, named.prompt_token_ids, named.finished) == ("a label", ids, True)
    assert named.outputs[0].finished() and named.request_id != tiny.generate(ids, seeded())[0].request_id
    [cut] = tiny.generate("Once upon a time", seeded(), tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert cut.prompt_token_ids == ids[-2:]
    long = list(range(5, 105))
    salted = [tiny.generate({"prompt_token_ids": long, "cache_salt": salt}, seeded())[0] for salt in "aab"]
    assert [result.num_cached_tokens > 0 for result in salted] == [False, True, False]
    for call, name in [
        (lambda: tiny.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda: tiny.generate("a", tokenization_kwargs={"padding": True}), "padding"),
        (lambda: tiny.chat(QUESTION, chat_template="{{ 1 }}"), "chat_template"),
        (lambda: tiny.generate("a", seeded(thinking_token_budget=3)), "thinking_token_budget"),
    ]:
        with pytest.raises(ValueError, match=f"^{name}"):
            call()


def test_stops_and_text(tiny):
    a, b = tiny.tokenize("a", add_special_tokens=False) + tiny.tokenize("b", add_special_tokens=False)
    eos = tiny.get_tokenizer().eos_token_id

    def only(token, **changes):
        said = reply(tiny, seeded(allowed_token_ids=[token], max_tokens=3, ignore_eos=False, **changes))
        return said.text, said.finish_reason, said.stop_reason

    assert only(a) == ("aaa", "length", None)
    assert only(a, detokenize=False) == ("", "length", None)
    assert only(a, stop_token_ids=[b, a]) == ("", "stop", a)
    assert only(a, stop="aa", include_stop_str_in_output=True) == ("aa", "stop", "aa")
    assert only(eos) == ("", "stop", None)
    shown = only(eos, skip_special_tokens=False, include_stop_str_in_output=True)
    assert shown == (tiny.get_tokenizer().eos_token, "stop", None)
    eager = seeded(ignore_eos=False, logit_bias={eos: 100}, min_tokens=5)
    assert reply(tiny, eager).token_ids[5:] == [eos]
    banned = seeded(allowed_token_ids=[a, b], bad_words=["a"])
    assert (reply(tiny, banned).text, set(reply(tiny, seeded(allowed_token_ids=[a, b])).text)) == ("b" * 12, {"a", "b"})


def test_ranks_and_128_top_logprobs(tiny):
    [wide] = tiny.chat(QUESTION, seeded(logprobs=128, prompt_logprobs=128))
    [narrow] = tiny.chat(QUESTION, seeded(logprobs=0, prompt_logprobs=2))
    assert narrow.prompt_logprobs[0] is None and len(narrow.prompt_logprobs) == len(narrow.prompt_token_ids)
    assert {len(entries) for entries in narrow.prompt_logprobs[1:]} <= {2, 3}
    assert {len(entries) for entries in narrow.outputs[0].logprobs} == {1}
    tokens = narrow.prompt_token_ids[1:] + narrow.outputs[0].token_ids
    few, many = (result.prompt_logprobs[1:] + result.outputs[0].logprobs for result in (narrow, wide))
    for token, some, more in zip(tokens, few, many, strict=True):
        assert next(iter(some)) == token and some[token] == more[token]
        assert set(range(1, 129)) <= {entry.rank for entry in more.values()}
    assert any(2 < some[token].rank <= 128 for token, some in zip(tokens, few, strict=True))


def test_processed_logprobs_and_the_sampling_mask(tiny):
    params = seeded(temperature=0.5, top_k=3, logprobs=5)
    with LLM(MODEL, logprobs_mode="processed_logprobs", return_sampling_mask=True, **OPTIONS) as llm:
        processed = reply(llm, params)
    raw = reply(tiny, params)
    assert processed.token_ids == raw.token_ids and raw.sampling_mask is None
    steps = zip(raw.logprobs, processed.logprobs, processed.sampling_mask.token_ids, strict=True)
    for before, after, mask in steps:
        assert mask == sorted(after) == sorted(token for token, entry in before.items() if entry.rank <= 3)
        scaled = numpy.array([before[token].logprob for token in mask]) / 0.5
        expected = scaled - numpy.logaddexp.reduce(scaled)
        assert [after[token].logprob for token in mask] == pytest.approx(expected, abs=1e-4)


def test_routed_experts(tiny):
    model = TINY_MODELS / "qwen3-moe"
    config = json.loads((model / "config.json").read_text())
    with LLM(model, enable_return_routed_experts=True, **OPTIONS) as llm:
        whole = reply(llm, prompt=[5, 6, 7, 8])
        later = reply(llm, seeded(routed_experts_prompt_start=2), [5, 6, 7, 8])
        *_, last = llm.stream([5, 6, 7, 8], seeded())
    experts = whole.routed_experts
    assert (experts.shape[::2], experts.dtype) == ((4 + 12 - 1, config["num_experts_per_tok"]), numpy.uint8)
    assert len(numpy.unique(experts)) > config["num_experts_per_tok"]
    assert later.routed_experts.tolist() == experts[2:].tolist() and last.routed_experts.tolist() == experts.tolist()
    assert reply(tiny).routed_experts is None


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_the_tokenizer_agrees_with_hugging_faces(name):
    theirs = tokenizers.Tokenizer.from_file(str(TINY_MODELS / name / "tokenizer.json"))
    with LLM(TINY_MODELS / name, **OPTIONS) as llm:
        ours = llm.get_tokenizer()
        text = f"The щ🦊 ran{ours.eos_token} off\n"
        ids = ours.encode(text, add_special_tokens=False)
        encoded = theirs.encode(text, add_special_tokens=False)
        assert (ids, ours.tokenize(text)) == (encoded.ids, encoded.tokens)
        assert ours.get_vocab() == theirs.get_vocab() and len(ours) == theirs.get_vocab_size()
        assert ours([text]).input_ids == [ours(text)["input_ids"]] == [ours.encode(text)]
        assert ours.convert_tokens_to_ids(ours.convert_ids_to_tokens(ids)) == ids
        assert ours.convert_tokens_to_string(encoded.tokens) == text
        assert (
            ours.convert_tokens_to_ids(ours.eos_token) == ours.eos_token_id
            and ours.eos_token in ours.all_special_tokens
        )
        for skip in (False, True):
            assert ours.batch_decode(numpy.array([ids]), skip) == ours.decode([ids], skip) == [theirs.decode(ids, skip)]
    with pytest.raises(RuntimeError, match="closed"):
        ours.encode("a")


def test_the_tokenizer_renders_the_prompt_of_chat(tiny):
    tokenizer = tiny.get_tokenizer()
    [answer] = tiny.chat(QUESTION, seeded())
    text = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    assert text == answer.prompt and text.startswith(tokenizer.apply_chat_template(QUESTION, tokenize=False))
    assert text != tokenizer.apply_chat_template(QUESTION, tokenize=False)
    batch = tokenizer.apply_chat_template([QUESTION] * 2, add_generation_prompt=True)
    assert batch["input_ids"] == [answer.prompt_token_ids] * 2
    assert tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False) == batch.input_ids[0]
    with pytest.raises(ValueError, match="return_tensors"):
        tokenizer.apply_chat_template(QUESTION, return_tensors="pt")
