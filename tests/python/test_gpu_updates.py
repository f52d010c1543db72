"""Updates from PyTorch's tensors on the GPU, and sleep, with matrices large enough for its memory to be given back."""

import json

import pytest
from conftest import TINY_MODELS, run_lockstep
from lockstep import LLM
from test_updates import DOWN, FAMILIES, QUANTIZED, fresh, load, state
from trained import stored_tensors, train

pytestmark = pytest.mark.gpu

MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "intermediate_size": 512,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 4096,
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """811 MiB, nearly all of it experts."""
    folder = tmp_path_factory.mktemp("moe")
    (folder / "moe.json").write_text(json.dumps(MOE))
    run_lockstep("twin", folder / "moe.json", "--format", "bf16", "-o", folder / "twin")
    return folder / "twin"


def on_gpu(torch, folder):
    types = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn", "U8": "uint8"}
    return {
        name: torch.frombuffer(bytearray(data), dtype=getattr(torch, types[dtype])).reshape(shape).cuda()
        for name, (dtype, shape, data) in stored_tensors(folder).items()
    }


@pytest.mark.parametrize("model", FAMILIES + QUANTIZED)
def test_tensors_on_the_gpu_give_the_bits_and_the_fingerprint_of_a_fresh_load(torch, model, tmp_path):
    tensors = on_gpu(torch, train(model, tmp_path))
    with load(TINY_MODELS / model, "cuda") as llm:
        llm.update_weights(tensors)
        for tensor in tensors.values():
            tensor.zero_()
        assert state(llm) == fresh(tmp_path, "cuda")


@pytest.mark.parametrize("model", ["qwen2", "qwen3", "qwen3.5-moe"])
def test_fp32_parameters_one_at_a_time_from_a_side_stream(torch, model, tmp_path):
    with load(TINY_MODELS / model, "cuda") as llm, torch.cuda.stream(torch.cuda.Stream()):
        for name, tensor in on_gpu(torch, train(model, tmp_path)).items():
            torch.cuda._sleep(1_000_000)  # The values are not there yet when the update begins.
            master = tensor.float() * (1 if tensor.dtype == torch.float32 else 1 - 2**-13)
            llm.update_weights({name: torch.nn.Parameter(master)})
        assert state(llm) == fresh(tmp_path, "cuda")


@pytest.mark.parametrize("value", [float("nan"), -float("inf"), 3.4e38])
def test_a_value_that_is_not_finite_is_found_on_the_gpu(torch, value, tmp_path):
    tensors = on_gpu(torch, train("qwen3", tmp_path))
    tensors[DOWN] = tensors[DOWN].float()
    tensors[DOWN][-1, -1] = value
    with load(TINY_MODELS / "qwen3", "cuda") as llm:
        loaded = state(llm)
        with pytest.raises(ValueError, match=f"{DOWN} holds a value that is not finite"):
            llm.update_weights(tensors)
        assert state(llm) == loaded


@pytest.mark.parametrize(
    "offload", [{}, {"memory_limit": 1250 << 20}, {"memory_limit": 1250 << 20, "pinned_limit": 1 << 20}], ids=str
)
def test_sleep_and_partial_updates_of_experts_wherever_they_lie(torch, offload, twin):
    tensors = on_gpu(torch, twin)
    some = {name: tensor for name, tensor in tensors.items() if "up_proj" in name or "v_proj" in name}
    with LLM(twin, device="cuda", max_model_len=256, max_num_seqs=4, host_cache=0, quiet=True, **offload) as llm:
        loaded = state(llm)
        llm.update_weights({name: -tensor for name, tensor in some.items()})
        assert state(llm)[2] != loaded[2]
        llm.sleep()
        llm.update_weights(some)
        llm.wake_up()
        assert state(llm) == loaded
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.update_weights(tensors)
        llm.wake_up(["kv_cache"])
        assert state(llm) == loaded


def test_the_driver_gets_the_memory_back_and_a_wake_without_room_can_be_tried_again(torch, twin):
    with load(twin, "cuda") as llm:
        loaded = state(llm)
        awake = torch.cuda.mem_get_info()[0]
        llm.sleep()
        asleep = torch.cuda.mem_get_info()[0]
        assert asleep - awake > 800 << 20
        trainer = torch.empty(asleep - (400 << 20), dtype=torch.uint8, device="cuda")
        with pytest.raises(RuntimeError, match="out of memory"):
            llm.wake_up()
        del trainer
        torch.cuda.empty_cache()
        assert llm.is_sleeping() and llm.wake_up() and state(llm) == loaded
