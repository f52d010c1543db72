"""The arguments of vLLM's LLM that Lockstep has no option for. Each is honoured, harmless or refused by name."""

import ctypes
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from lockstep import _native


class EngineArgs(SimpleNamespace):
    """The arguments of LLM, to be given to `from_engine_args`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model=model, **arguments)


AsyncEngineArgs = EngineArgs

HARMLESS = {
    # They schedule work or place it in memory, which changes no bit.
    "async_scheduling",
    "block_size",
    "cpu_offload_gb",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "fully_sharded_loras",
    "long_prefill_token_threshold",
    "max_num_batched_tokens",
    "num_gpu_blocks_override",
    "scheduling_policy",
    "spec_method",
    "spec_model",
    "spec_tokens",
    "speculative_config",
    "stream_interval",
    "swap_space",
    # They choose among parts of vLLM.
    "attention_backend",
    "compilation_config",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "distributed_executor_backend",
    "model_impl",
    "optimization_level",
    "performance_mode",
    # They permit what is always allowed here, or what never happens.
    "allowed_local_media_path",
    "allowed_media_domains",
    "enable_sleep_mode",
    "max_logprobs",
    "mm_processor_cache_gb",
    "skip_tokenizer_init",
    "trust_remote_code",
    # They label and log.
    "disable_log_requests",
    "disable_log_stats",
    "enable_log_requests",
    "served_model_name",
    "use_tqdm_on_load",
}

QWEN_TOKEN_PIXELS = 32 * 32
MOST_IMAGE_TOKENS = 16384
OWN_HEAD = "the model's files say whether it generates, embeds or classifies"
OWN_TOKENIZER = "the tokenizer is the model's own"
# The values that ask for nothing, beside None, and what to do otherwise.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "config_format": (["auto", "hf"], "the model's config.json is read"),
    "convert": (["auto", "none", "embed", "classify"], OWN_HEAD),
    "data_parallel_size": ([1], "load one LLM on each GPU"),
    "disable_sliding_window": ([False], "attention is as the model's config says"),
    "download_dir": ([], "set HF_HUB_CACHE"),
    "enable_prompt_embeds": ([False], "a prompt is text or token ids"),
    "hf_overrides": ([{}], "change the config.json in a copy of the model's folder"),
    "hf_token": ([True], "set HF_TOKEN"),
    "kv_cache_dtype": (["auto"], "use kv_cache_bits"),
    "kv_cache_memory_bytes": ([], "use memory_limit, which includes the weights"),
    "load_format": (["auto", "hf", "safetensors", "gguf"], "for random weights, use twin_format"),
    "logits_processors": ([[]], "use logit_bias, allowed_token_ids, bad_words or structured_outputs"),
    "lora_dtype": (["auto"], "adapters run in BF16 on a GPU and in FP32 on the CPU"),
    "pooler_config": ([], "use PoolingParams in each call"),
    "quantization_config": ([], "use `lockstep quantize`"),
    "reasoning_parser": ([""], "chat() finds the reasoning from the chat template"),
    "runner": (["auto", "generate", "pooling"], OWN_HEAD),
    "structured_outputs_config": ([{}], "there is one grammar engine, and it has no options"),
    "task": (["auto", "generate", "embed", "classify", "score"], OWN_HEAD),
    "tensor_parallel_size": ([1], "use pipeline_parallel_size, which splits the model by whole layers"),
    "tokenizer_mode": (["auto", "hf", "slow"], OWN_TOKENIZER),
    "worker_extension_cls": ([""], "there are no workers; call update_weights or load_weights"),
}

HONOURED = {
    "language_model_only",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "dtype",
    "enforce_eager",
    "generation_config",
    "gpu_memory_utilization",
    "max_cpu_loras",
    "override_generation_config",
    "quantization",
    "revision",
    "tokenizer",
    "tokenizer_revision",
}

PLAIN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
STORED_AS = {"bfloat16": "BF16", "float16": "F16", "half": "F16", "float32": "F32", "float": "F32"}


@dataclass
class Translation:
    model: str
    options: dict[str, Any]  # of the engine's table
    defaults: dict[str, Any] = field(default_factory=dict)  # request fields that replace the generation config's


def refusal(name: str, value: Any, advice: str) -> ValueError:
    shown = "..." if name == "hf_token" else repr(value)
    return ValueError(f"{name}={shown} is not supported: {advice}")


def translate(model: str, options: Mapping[str, Any], given: Mapping[str, Any]) -> Translation:
    """Raises TypeError for a name that it does not know, and ValueError for a value that it cannot honour."""
    known = {*HARMLESS, *REFUSED, *HONOURED}
    for name, value in given.items():
        if name not in known:
            near = difflib.get_close_matches(name, [*known, *options], 1, 0.8)
            raise TypeError(f"LLM has no argument {name!r}" + "".join(f" (did you mean {each}?)" for each in near))
        if name in REFUSED and value is not None and value not in REFUSED[name][0]:
            raise refusal(name, value, REFUSED[name][1])
    for name, own in (("tokenizer", model), ("tokenizer_revision", given.get("revision") or "main")):
        if given.get(name) is not None and os.fspath(given[name]) != own:
            raise refusal(name, given[name], OWN_TOKENIZER)

    result = Translation(at_revision(model, given.get("revision")), dict(options), generation_defaults(given))
    if given.get("enforce_eager"):
        result.options["graphs"] = False
    if options["context"] in (-1, "auto"):
        result.options["context"] = None
    if (share := given.get("gpu_memory_utilization")) is not None:
        if not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share}")
        limits = (int(share * gpu_memory(options["device"])), options["memory_limit"])
        result.options["memory_limit"] = min(filter(None, limits), default=None)
    translate_images(given, result.options)
    check_storage(result, given.get("dtype"), given.get("quantization"))
    return result


def translate_images(given: Mapping[str, Any], options: dict[str, Any]) -> None:
    if given.get("language_model_only") or (given.get("limit_mm_per_prompt") or {}).get("image") == 0:
        options["images"] = False
    processor = given.get("mm_processor_kwargs") or {}
    pixels = processor.get("max_pixels")
    if tokens := processor.get("max_soft_tokens") or (pixels and pixels // QWEN_TOKEN_PIXELS):
        options["max_image_tokens"] = min(tokens, MOST_IMAGE_TOKENS)


def at_revision(model: str, revision: str | None) -> str:
    if revision is None or os.path.exists(model):
        return model
    if "@" in model:
        raise ValueError(f"revision is given twice: {model} has one already")
    repository, colon, quant = model.removeprefix("hf:").partition(":")
    return f"hf:{repository}@{revision}{colon}{quant}"


def generation_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    source = given.get("generation_config") or "auto"
    if source not in ("auto", "vllm"):
        raise refusal("generation_config", source, "use override_generation_config")
    defaults: dict[str, Any] = dict(PLAIN_SAMPLING) if source == "vllm" else {}
    for name, value in (given.get("override_generation_config") or {}).items():
        if name not in (*PLAIN_SAMPLING, "max_new_tokens"):
            raise ValueError(f"override_generation_config cannot set {name!r}")
        defaults["max_tokens" if name == "max_new_tokens" else name] = value
    return defaults


def gpu_memory(device: str) -> int:
    """All bytes of the smallest of those GPUs, or 0 if the model will not run on one."""
    kind, _, number = device.partition(":")
    if "," in number:
        return min(gpu_memory(f"{kind}:{one.strip().removeprefix('cuda:')}") for one in number.split(","))
    if kind not in ("auto", "cuda") or not (number or "0").isdigit():
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    gpu, total = ctypes.c_int(), ctypes.c_size_t()
    driver.cuInit(0)
    # Without a number, the engine takes the GPU that a host program has made current.
    if number or driver.cuCtxGetDevice(ctypes.byref(gpu)) != 0:
        driver.cuDeviceGet(ctypes.byref(gpu), int(number or 0))
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), gpu)
    return total.value


def check_storage(target: Translation, dtype: Any, quantization: str | None) -> None:
    """Weights are never converted while loading, so both may only say what the checkpoint is."""
    name = str(dtype or "auto").removeprefix("torch.")
    if name == "auto" and quantization is None:
        return
    stored = (target.options["twin_format"] or _native.stored_type(target.model)).upper()
    is_quantized = stored not in STORED_AS.values()
    if name != "auto" and STORED_AS.get(name) not in (("BF16", "F16") if is_quantized else (stored,)):
        raise refusal("dtype", dtype, f"the weights are {stored} and run as they are stored; leave dtype out")
    if quantization is not None and not is_quantized:
        raise refusal("quantization", quantization, f"the weights are {stored}; use `lockstep quantize` first")
