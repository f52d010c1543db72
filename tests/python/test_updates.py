"""New weights in place, pauses and sleep, through the Python package."""

import math
import os
import shutil

import numpy
import pytest
from conftest import TINY_MODELS
from lockstep import LLM, SamplingParams, dlpack
from tensor_edits import BF16_NAN
from trained import WORDS, save, stored_tensors, train

FAMILIES = ["llama", "qwen2", "qwen3", "qwen3.5-moe", "gemma4-moe", "kimi-linear", "glm5", "gpt-oss-bf16", "gemma4-e2b"]
QUANTIZED = ["fp8-blocks", "modelopt", "compressed-tensors", "glm5-fp8"]
PROMPT = list(range(5, 85))  # more than a page, so that a stale prefix would show
QUERY = "model.layers.0.self_attn.q_proj.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def load(model, device="cpu"):
    return LLM(model, device=device, threads=1, max_model_len=256, max_num_seqs=4, host_cache=0, quiet=True)


def sampling(tokens=6):
    return SamplingParams(max_tokens=tokens, temperature=1, seed=7, ignore_eos=True)


def state(llm):
    reply = llm.generate([PROMPT], sampling())[0].outputs[0]
    return llm.fingerprint, reply.token_ids, reply.token_logprobs


def fresh(model, device="cpu"):
    with load(model, device) as llm:
        return state(llm)


class Stored:
    """A file's tensor behind DLPack, in types that NumPy lacks too."""

    def __init__(self, dtype, shape, data):
        self.dtype = dtype
        self.words = numpy.frombuffer(data, WORDS[dtype]).reshape(shape).copy()

    def __dlpack_device__(self):
        return self.words.__dlpack_device__()

    def __dlpack__(self, stream):
        capsule = self.words.__dlpack__()
        dlpack.opened(capsule).code = next(code for (code, _), name in dlpack.DTYPES.items() if name == self.dtype)
        return capsule


def tensors_of(folder):
    return {name: Stored(*tensor) for name, tensor in stored_tensors(folder).items()}


def master_copy(tensor):
    """Other FP32 values that round to the tensor's: for BF16 from below, from above and on ties."""
    if tensor.dtype == "F16":
        return tensor.words.view(numpy.float16).astype(numpy.float32) * numpy.float32(1 - 2**-13)
    words = tensor.words.astype(numpy.uint32) << 16
    if tensor.words.itemsize == 4:
        return tensor.words.view(numpy.float32)
    tie = numpy.where(tensor.words % 2 == 0, 0x8000, 0x7FFF).astype(numpy.uint32)
    from_below = (numpy.arange(words.size).reshape(words.shape) % 2 == 0) & (tensor.words % 0x8000 > 0)
    return numpy.where(from_below, words - tie, words + tie).view(numpy.float32)


@pytest.fixture
def name(device):
    return device[1]


@pytest.mark.parametrize("model", FAMILIES + QUANTIZED)
def test_a_folder_and_its_tensors_give_the_bits_and_the_fingerprint_of_a_fresh_load(model, name, tmp_path):
    first, second = train(model, tmp_path / "1"), train(model, tmp_path / "2", step=2)
    with load(TINY_MODELS / model, name) as llm:
        loaded = state(llm)
        llm.update_weights(first)
        updated = state(llm)
        assert updated == fresh(first, name)
        assert updated[0] != loaded[0] and updated[2] != loaded[2]
        llm.update_weights(tensors_of(second))
        assert state(llm) == fresh(second, name) != updated
        llm.reload_weights()
        assert (state(llm), llm.get_weight_version()) == (loaded, "default")


@pytest.mark.parametrize("model", ["qwen2", "qwen3", "qwen3.5-moe", "gemma4-moe"])
def test_fp32_tensors_one_at_a_time_are_rounded_as_saving_them_would(model, name, tmp_path):
    folder = train(model, tmp_path)
    with load(TINY_MODELS / model, name) as llm:
        for key, tensor in tensors_of(folder).items():
            llm.update_weights([(key, master_copy(tensor))])
        assert state(llm) == fresh(folder, name)


@pytest.mark.parametrize("back_end", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_an_update_leaves_out_stays_and_its_sources_may_go(back_end, tmp_path):
    def changes(key):
        return any(part in key for part in ["k_proj.weight", "up_proj", "q_proj.bias"])

    first = train("qwen2", tmp_path / "1")
    newer = stored_tensors(train("qwen2", tmp_path / "2", step=2))
    mixed = {key: newer[key] if changes(key) else old for key, old in stored_tensors(first).items()}
    with load(TINY_MODELS / "qwen2", back_end) as llm:
        llm.update_weights(first)
        os.truncate(first / "model.safetensors", 0)
        shutil.rmtree(first)
        given = {key: Stored(*newer[key]) for key in newer if changes(key)}
        llm.update_weights(given)
        for tensor in given.values():
            tensor.words.fill(0xFFFF)
        assert state(llm) == fresh(save("qwen2", tmp_path / "mixed", mixed), back_end)


def test_a_gguf_file_replaces_another(name):
    with load(TINY_MODELS / "qwen3.gguf", name) as llm:
        loaded = state(llm)
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(TINY_MODELS / "qwen3.gguf")
        assert state(llm) == loaded
        with pytest.raises(ValueError, match="GGUF"):
            llm.update_weights(tensors_of(TINY_MODELS / "qwen3"))
        with pytest.raises(ValueError, match="one is GGUF"):
            llm.update_weights(TINY_MODELS / "qwen3")


def test_a_tied_head_is_the_embedding(tmp_path):
    folder = train("qwen3", tmp_path, changes=lambda key: key == EMBEDDING)
    old, new = tensors_of(TINY_MODELS / "qwen3")[EMBEDDING], tensors_of(folder)[EMBEDDING]
    with load(TINY_MODELS / "qwen3") as llm:
        loaded = state(llm)
        llm.update_weights({"lm_head.weight": new})
        assert state(llm) == fresh(folder)
        llm.update_weights({EMBEDDING: old, "lm_head.weight": master_copy(old)})
        assert state(llm) == loaded
        with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
            llm.update_weights({EMBEDDING: old, "lm_head.weight": new})


def test_one_changed_bit_or_two_exchanged_rows_change_the_fingerprint():
    tensor = tensors_of(TINY_MODELS / "qwen3")[DOWN]
    with load(TINY_MODELS / "qwen3") as llm:
        seen = {llm.fingerprint}
        for bit in range(64):
            tensor.words[3, bit // 16] ^= 1 << bit % 16
            llm.update_weights({DOWN: tensor})
            seen.add(llm.fingerprint)
            tensor.words[3, bit // 16] ^= 1 << bit % 16
        tensor.words[[0, 1]] = tensor.words[[1, 0]]
        llm.update_weights({DOWN: tensor})
        assert len(seen | {llm.fingerprint}) == 66


def test_bad_tensors_are_refused_and_change_nothing(name, tmp_path):
    good = tensors_of(train("qwen3", tmp_path))
    down = master_copy(good[DOWN])
    cases = [
        ({DOWN: down[1:]}, "has the shape"),
        ({DOWN: down.astype(numpy.int32)}, "int32"),
        ({DOWN: down.astype(numpy.float64)}, "float64"),
        ({DOWN: down.astype(numpy.uint8)}, "is U8, but the model holds it as F16"),
        ({DOWN: numpy.asfortranarray(down)}, "not contiguous"),
        ({"base_model." + DOWN: down}, "base_model.* has no place"),
        ({DOWN: numpy.where(down == down.max(), math.nan, down)}, f"{DOWN} holds a value that is not finite"),
        ({DOWN: numpy.full_like(down, 3.4e38)}, "not finite"),  # only once it is rounded
        ({"model.norm.weight": master_copy(good["model.norm.weight"]) * math.inf}, "not finite"),
    ]
    with load(TINY_MODELS / "qwen3", name) as llm:
        loaded = state(llm)
        for bad, message in cases:
            with pytest.raises(ValueError, match=message):
                llm.update_weights(good | bad)
        for pairs, message in [([], "no tensors"), ([(DOWN, down), (DOWN, down)], "twice")]:
            with pytest.raises(ValueError, match=message):
                llm.update_weights(pairs)
        with pytest.raises(TypeError, match="DLPack"):
            llm.update_weights({DOWN: down.tolist()})
        assert state(llm) == loaded


def test_a_quantised_layer_is_replaced_whole(tmp_path):
    folder = train("fp8-blocks", tmp_path, changes=lambda key: ".layers.0." in key)
    layer = {key: tensor for key, tensor in tensors_of(folder).items() if ".layers.0." in key}
    with load(TINY_MODELS / "fp8-blocks") as llm:
        with pytest.raises(ValueError, match="replaced whole"):
            llm.update_weights({key: tensor for key, tensor in layer.items() if "up_proj" not in key})
        llm.update_weights(layer)
        assert state(llm) == fresh(folder)


def test_bad_folders_are_refused_and_change_nothing(tmp_path):
    good = stored_tensors(train("qwen3", tmp_path / "good"))
    dtype, shape, data = good[DOWN]
    cut = train("qwen3", tmp_path / "cut")
    os.truncate(cut / "model.safetensors", os.path.getsize(cut / "model.safetensors") - 2)
    other = train("qwen3", tmp_path / "other")
    (other / "config.json").write_text(
        (other / "config.json").read_text().replace('"rms_norm_eps": 1', '"rms_norm_eps": 2')
    )
    cases = [
        (cut, "truncated"),
        (other, "differ in rms_norm_eps"),
        (TINY_MODELS / "llama", "other shapes or settings"),
        (tmp_path / "absent", "absent"),
        (save("qwen3", tmp_path / "nan", good | {DOWN: (dtype, shape, data[:-2] + BF16_NAN)}), "not finite"),
        (
            save("qwen3", tmp_path / "type", good | {DOWN: ("F32", shape, bytes(2 * len(data)))}),
            "F32, and must be F16",
        ),
        (save("qwen3", tmp_path / "part", {key: good[key] for key in good if key != QUERY}), "is missing"),
    ]
    with load(TINY_MODELS / "qwen3") as llm:
        loaded = state(llm)
        for folder, message in cases:
            with pytest.raises(ValueError, match=message):
                llm.update_weights(folder)
        assert state(llm) == loaded


@pytest.mark.parametrize("model", ["qwen3", "qwen3.5-moe"])
def test_sleep_changes_no_bit_and_dropped_weights_must_all_come_back(model, name):
    tensors = tensors_of(TINY_MODELS / model)
    last = next(key for key in tensors if key.endswith("o_proj.weight") and "mtp" not in key)
    with load(TINY_MODELS / model, name) as llm:
        loaded = state(llm)
        llm.sleep()
        assert not llm.wake_up(["weights"]) and llm.is_sleeping()
        with pytest.raises(RuntimeError, match="asleep"):
            state(llm)
        assert llm.wake_up(["kv_cache"]) and state(llm) == loaded

        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights({key: tensor for key, tensor in tensors.items() if key != last and "mtp" not in key})
        with pytest.raises(RuntimeError, match=r"1 of the model's matrices .*o_proj"):
            state(llm)
        llm.update_weights({last: tensors[last]})
        assert state(llm) == loaded
        for bad in [lambda: llm.sleep(3), lambda: llm.sleep(mode="stop"), lambda: llm.wake_up(["cache"])]:
            with pytest.raises(ValueError, match="must be"):
                bad()


def test_a_pause_refuses_new_requests_until_it_is_lifted():
    with load(TINY_MODELS / "qwen3") as llm:
        loaded = state(llm)
        assert llm.generate([PROMPT], sampling())[0].num_cached_tokens > 0
        llm.pause_generation()
        assert llm.is_paused()
        with pytest.raises(RuntimeError, match="paused"):
            state(llm)
        llm.resume_generation()
        assert llm.generate([PROMPT], sampling())[0].num_cached_tokens == 0
        assert state(llm) == loaded


def test_a_reply_says_which_weights_wrote_it(tmp_path):
    with load(TINY_MODELS / "qwen3") as llm:
        llm.update_weights(train("qwen3", tmp_path), weight_version=12)
        [span] = llm.generate([PROMPT], sampling())[0].outputs[0].weight_versions
        assert (span.version, span.start, span.end, span.fingerprint) == ("12", 0, 6, llm.fingerprint)
        llm.update_weight_version("final")
        assert (llm.get_weight_version(), llm.fingerprint) == ("final", span.fingerprint)
        llm.update_weights(TINY_MODELS / "qwen3")
        assert llm.get_weight_version() == llm.fingerprint != span.fingerprint
