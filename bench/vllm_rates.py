"""Times the workloads of offline.py on vLLM, with random FP8 weights of a Qwen3.5 config's shapes.

Usage: VLLM_PYTHON bench/vllm_rates.py CONFIG.json RATES.json

It is written for vLLM 0.26.0, which compiles kernels for seven minutes or more on a fresh machine.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import offline

# No downloads or reports, sockets on loopback only, and no kernels that need a compiler at run time.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
# The published FP8 checkpoints keep these in BF16.
BF16_MODULES = {
    "linear_attn": ["conv1d", "in_proj_a", "in_proj_b", "in_proj_ba"],
    "mlp": ["gate", "shared_expert_gate"],
}
FP8_SPREAD = 16.0
FP8_SCALE = 1 / 1024


class RandomWeights:
    """vLLM mixes this into its worker. Its own dummy FP8 weights are almost all zero, which flatters any timing."""

    model_runner: Any

    def fill_weights(self) -> None:
        import torch

        for name, parameter in self.model_runner.get_model().named_parameters():
            values = parameter.data
            if values.dtype == torch.float8_e4m3fn:
                # An expert at a time, since the noise is drawn in FP32.
                for matrix in values.unbind() if values.dim() == 3 else (values,):
                    matrix.copy_(FP8_SPREAD * torch.randn(matrix.shape, device=matrix.device))
            elif not values.is_floating_point():
                continue
            elif "scale" in name:
                values.fill_(FP8_SCALE)
            elif values.dim() > 1:
                values.normal_(std=1.0 if "embed" in name else values.size(-1) ** -0.5)


def as_fp8_checkpoint(text: dict[str, Any]) -> dict[str, Any]:
    """Our configs hold only the text model's shapes. vLLM wants them inside the published, multimodal form."""
    skipped = ["lm_head"]
    for layer in range(text["num_hidden_layers"]):
        for block, modules in BF16_MODULES.items():
            skipped += [f"model.language_model.layers.{layer}.{block}.{module}" for module in modules]
    rope = {**text["rope_parameters"], "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    return {
        "architectures": [f"Qwen3_5{'Moe' if 'num_experts' in text else ''}ForConditionalGeneration"],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": {**text, "dtype": "bfloat16", "mamba_ssm_dtype": "float32", "rope_parameters": rope},
        "vision_config": {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text["tie_word_embeddings"],
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": skipped,
        },
    }


def measure(folder: str) -> dict[str, object]:
    import vllm

    llm = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=offline.CONTEXT,
        max_num_seqs=offline.SEQUENCES,
        attention_backend="FLASH_ATTN",
        additional_config={"gdn_prefill_backend": "triton"},
        compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16, *range(32, offline.SEQUENCES + 1, 32)]},
        worker_extension_cls="vllm_rates.RandomWeights",
    )
    llm.collective_rpc("fill_weights")

    def generate(prompts: list[list[int]], reply_tokens: int) -> int:
        sampling = vllm.SamplingParams(temperature=1, max_tokens=reply_tokens, ignore_eos=True, detokenize=False)
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return sum(len(choice.token_ids) for result in results for choice in result.outputs)

    return {"version": vllm.__version__, "tok_s": offline.measure(generate)}


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    config, rates = map(Path, sys.argv[1:])
    # The worker is another process, which has to find this module.
    search_path = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join(search_path))
    settings = json.loads(config.read_text())
    if "num_experts" in settings:
        os.environ["VLLM_USE_DEEP_GEMM"] = "0"  # Compiling it for the experts' shapes as well takes too long.
    # vLLM keys its compiled kernels on the model's path, so a second run starts sooner.
    folder = rates.with_name(f"{config.stem}-fp8")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(as_fp8_checkpoint(settings)))
    rates.write_text(json.dumps(measure(str(folder))))


if __name__ == "__main__":
    main()
