"""The LLM class."""

import itertools
import os
import random
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from lockstep import _native
from lockstep.loaded import interruptible
from lockstep.lora import USUAL_CPU_LORAS, AdapterCache, LoRAMethods, LoRARequests
from lockstep.outputs import RequestOutput, Score, StreamOutput, read_output, read_result, read_score
from lockstep.pooling import PoolingMethods
from lockstep.prompts import (
    Conversation,
    Params,
    Prompt,
    Request,
    as_list,
    chat_request,
    completion_request,
    is_conversation,
    paired,
)
from lockstep.sampling import SamplingParams
from lockstep.tokenizer import Tokenizer
from lockstep.vllm_arguments import EngineArgs, translate
from lockstep.weights import WeightMethods

# The parameters of LLM that follow vLLM, and their names in the engine's option table. The others have the same name.
VLLM_NAMES = {"max_model_len": "context", "max_num_seqs": "max_sequences", "enable_prefix_caching": "prefix_cache"}


class LLM(LoRAMethods, PoolingMethods, WeightMethods):
    """A loaded model. All requests, from any thread, share its batch, and none changes another's result.

    `model` is a GGUF file, a Hugging Face folder or "owner/repo[:quant]". Sizes left at None are fitted to the
    machine, and those of memory are in bytes. `activation_bits` left at None follows the checkpoint. A bad argument or
    a prompt that is too long raises ValueError, and any other failure RuntimeError. Each of vLLM's further arguments
    is honoured, harmless or refused by name.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        kv_cache_bits: Literal[16, 8] = 16,
        activation_bits: Literal[16, 8, 4] | None = None,
        memory_limit: int | None = None,
        speculation: Literal["auto", "off", "ngram", "mtp"] = "auto",
        enable_prefix_caching: bool | None = True,
        chat_template: str | os.PathLike[str] | None = None,
        instruction_set: Literal["best", "portable", "avx2", "avx512"] = "best",
        pinned_limit: int | None = None,
        draft_length: int | None = None,
        step_rows: int | None = None,
        host_cache: int | None = None,
        graphs: bool = True,
        twin_format: str | None = None,
        twin_layers: int | None = None,
        logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs",
        return_sampling_mask: bool = False,
        enable_return_routed_experts: bool = False,
        enable_lora: bool = False,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        cache_folder: str | os.PathLike[str] | None = None,
        cache_folder_limit: int | None = None,
        pipeline_parallel_size: int | None = None,
        images: bool = True,
        mmproj: str | os.PathLike[str] | None = None,
        max_image_tokens: int | None = None,
        quiet: bool = False,
        seed: int | None = None,
        **vllm_arguments: Any,
    ) -> None:
        arguments = dict(locals())
        options = {
            VLLM_NAMES.get(name, name): value
            for name, value in arguments.items()
            if name not in ("self", "model", "quiet", "seed", "vllm_arguments")
        }
        if chat_template is not None and (isinstance(chat_template, os.PathLike) or os.path.isfile(chat_template)):
            options["chat_template"] = Path(chat_template).read_text(encoding="utf-8-sig")
        options["cache_folder"] = cache_folder and os.fspath(cache_folder)
        options["mmproj"] = mmproj and os.fspath(mmproj)
        _native.library.lockstep_set_quiet(quiet)
        self._quiet = quiet
        plan = interruptible(lambda: translate(os.fspath(model), options, vllm_arguments))
        self._defaults = plan.defaults
        self._seeds = None if seed is None else random.Random(int(seed))
        self._request_ids = itertools.count()
        self._adapters = AdapterCache(max(vllm_arguments.get("max_cpu_loras") or USUAL_CPU_LORAS, max_loras or 1))
        self._model = interruptible(lambda: _native.Model(plan.model, plan.options))
        self.max_model_len: int = _native.library.lockstep_context(self._model.handle)
        # Under equal fingerprints, a seeded request that fits the context gets the same reply.
        self.fingerprint: str = _native.library.lockstep_fingerprint(self._model.handle).decode()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,  # requests run in order, which changes no result
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt as it stands, with no chat template. The results are in the prompts' order."""
        pairs = paired(as_list(prompts), sampling_params)
        requests = [completion_request(*pair, self._loaded(), tokenization_kwargs) for pair in pairs]
        return self._run(self._completed(requests, lora_request), self._read_result, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,  # requests run in order, which changes no result
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
    ) -> list[RequestOutput]:
        """Answers each conversation. Reasoning and tool calls are kept apart from the text."""
        if chat_template is not None:
            raise ValueError(
                "chat_template is not supported in chat(): it is part of the fingerprint; give it to LLM()"
            )
        if chat_template_content_format not in ("auto", "string"):
            raise ValueError(
                "chat_template_content_format is not supported: the template gets each content as a string"
            )
        options = {
            "tools": tools,
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        requests = [
            chat_request(*pair, options, tokenization_kwargs) for pair in paired(as_list(messages), sampling_params)
        ]
        return self._run(self._completed(requests, lora_request), self._read_result, use_tqdm)

    def stream(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequests = None,
    ) -> Generator[StreamOutput, None, None]:
        """Yields pieces of the replies to prompts or conversations as they come. Leaving the loop cancels the rest."""
        options = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": chat_template_kwargs}
        requests = [
            chat_request(item, params, options)
            if is_conversation(item)
            else completion_request(item, params, self._loaded())
            for item, params in paired(as_list(prompts), sampling_params)
        ]
        requests = self._completed(requests, lora_request)
        with self._started(requests) as jobs:
            running = dict(enumerate(jobs))
            while running:
                # Only the oldest job is waited for: the others' tokens come in the same steps.
                timeout_ms = 20
                for index, job in list(running.items()):
                    while (piece := job.next(timeout_ms)) is not None:
                        output = read_output(job, 0, piece, requests[index])
                        yield StreamOutput(**vars(output), prompt_index=index)
                        timeout_ms = 0
                    timeout_ms = 0
                    if job.ended:
                        running.pop(index).close()

    def score(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = True, lora_request: LoRARequests = None
    ) -> list[Score]:
        """The logprob of each token after those before it: the same bits as when it was generated."""
        params = SamplingParams(max_tokens=0, logprobs=0, seed=0)
        requests = [completion_request(prompt, params, self._loaded()) for prompt in as_list(prompts)]
        for request in requests:
            request.body["echo"] = True
        return self._run(self._completed(requests, lora_request), lambda job, _: read_score(job.wait()), use_tqdm)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._loaded().tokenize(text, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._loaded().detokenize(token_ids)

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**{**self._loaded().description["generation"], **self._defaults})

    def close(self) -> None:
        """Frees the model's memory as soon as no request is running."""
        self._model = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_result(self, job: _native.Job, request: Request) -> RequestOutput:
        return read_result(job, request, str(next(self._request_ids)))
