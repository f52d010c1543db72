"""The LLM class."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal

from lockstep import _native
from lockstep.loaded import LoadedModel, interruptible
from lockstep.outputs import RequestOutput, Score, StreamOutput, read_output, read_result, read_score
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

# The parameters of LLM that follow vLLM, and their names in the engine's option table. The others have the same name.
VLLM_NAMES = {"max_model_len": "context", "max_num_seqs": "max_sequences", "enable_prefix_caching": "prefix_cache"}


class LLM(LoadedModel):
    """A loaded model. All requests, from any thread, share its batch, and none changes another's result.

    `model` is a GGUF file, a Hugging Face folder or "hf:owner/repo[:quant]". Sizes left at None are fitted to the
    machine, and those of memory are in bytes. `activation_bits` left at None follows the checkpoint. A bad argument or
    a prompt that is too long raises ValueError, and any other failure RuntimeError.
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
        enable_prefix_caching: bool = True,
        chat_template: str | None = None,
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
        quiet: bool = False,
    ) -> None:
        arguments = dict(locals())
        options = {
            VLLM_NAMES.get(name, name): value
            for name, value in arguments.items()
            if name not in ("self", "model", "quiet")
        }
        _native.library.lockstep_set_quiet(quiet)
        self._quiet = quiet
        self._model = interruptible(lambda: _native.Model(model, options))
        self._token_texts: dict[int, str] = {}
        self.max_model_len: int = _native.library.lockstep_context(self._model.handle)
        # Under equal fingerprints, a seeded request that fits the context gets the same reply.
        self.fingerprint: str = _native.library.lockstep_fingerprint(self._model.handle).decode()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Any = None,
    ) -> list[RequestOutput]:
        """Continues each prompt as it stands, with no chat template. The results are in the prompts' order."""
        requests = [completion_request(*pair) for pair in paired(as_list(prompts), sampling_params)]
        return self._run(self._with_adapters(requests, lora_request), self._read_result, use_tqdm)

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
        use_tqdm: bool = True,
        lora_request: Any = None,
    ) -> list[RequestOutput]:
        """Answers each conversation. Reasoning and tool calls are kept apart from the text."""
        options = {
            "tools": tools,
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        requests = [chat_request(*pair, options) for pair in paired(as_list(messages), sampling_params)]
        return self._run(self._with_adapters(requests, lora_request), self._read_result, use_tqdm)

    def stream(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: Any = None,
    ) -> Generator[StreamOutput, None, None]:
        """Yields pieces of the replies to prompts or conversations as they come. Leaving the loop cancels the rest."""
        options = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": chat_template_kwargs}
        requests = [
            chat_request(item, params, options) if is_conversation(item) else completion_request(item, params)
            for item, params in paired(as_list(prompts), sampling_params)
        ]
        with self._started(self._with_adapters(requests, lora_request)) as jobs:
            running = dict(enumerate(jobs))
            while running:
                # Only the oldest job is waited for: the others' tokens come in the same steps.
                timeout_ms = 20
                for index, job in list(running.items()):
                    while (piece := job.next(timeout_ms)) is not None:
                        output = read_output(piece, requests[index].params, self._token_text)
                        yield StreamOutput(**vars(output), prompt_index=index)
                        timeout_ms = 0
                    timeout_ms = 0
                    if job.ended:
                        running.pop(index).close()

    def score(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = True, lora_request: Any = None
    ) -> list[Score]:
        """The logprob of each token after those before it: the same bits as when it was generated."""
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        requests = [completion_request(prompt, params) for prompt in as_list(prompts)]
        return self._run(self._with_adapters(requests, lora_request), lambda job, _: read_score(job.wait()), use_tqdm)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._loaded().tokenize(text, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._loaded().detokenize(token_ids)

    def close(self) -> None:
        """Frees the model's memory as soon as no request is running."""
        self._model = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self.detokenize([token])
        return self._token_texts[token]

    def _read_result(self, job: _native.Job, request: Request) -> RequestOutput:
        return read_result(job.wait(), request.text, request.params, self._token_text)
