"""The AsyncLLM class."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from lockstep import _native
from lockstep.llm import LLM
from lockstep.loaded import in_background
from lockstep.outputs import CompletionOutput, RequestOutput, joined, no_output, read_output, read_result, read_start
from lockstep.prompts import Conversation, Prompt, Request, chat_request, completion_request, is_conversation
from lockstep.sampling import RequestOutputKind, SamplingParams
from lockstep.tokenizer import Tokenizer
from lockstep.vllm_arguments import EngineArgs
from lockstep.watcher import running_watcher

P = ParamSpec("P")
T = TypeVar("T")


class Running:
    """One request of an AsyncLLM. Once it is submitted, only its event loop touches it."""

    def __init__(self, llm: LLM, request: Request) -> None:
        self.llm, self.request = llm, request
        self.job: _native.Job | None = None
        self.woken = asyncio.Event()
        self.aborted = False
        self.pieces: list[CompletionOutput] = []  # read from the job, and not yet reported

    async def outputs(self, request_id: str) -> AsyncGenerator[RequestOutput, None]:
        params = self.request.params
        kind = params.output_kind
        # Loading an adapter, tokenizing and compiling a grammar may take long. If this task is cancelled meanwhile,
        # the job is dropped, which cancels it.
        job, start = await asyncio.to_thread(self._submit, request_id)
        self.job = job
        if self.aborted:
            job.close()
        choices = {index: no_output(index, self.request) for index in range(params.n)}
        while True:
            if not self.aborted:
                await running_watcher().wait(job, kind is RequestOutputKind.FINAL_ONLY, self.woken)
            if not self.aborted and kind is RequestOutputKind.FINAL_ONLY:
                yield read_result(job, self.request, request_id)
                return
            self._read_pieces()
            ends = {piece.index for piece in self.pieces if piece.finish_reason}
            going_on = [index for index, choice in choices.items() if not choice.finish_reason and index not in ends]
            if self.aborted:
                self.pieces += [replace(no_output(index, self.request), finish_reason="abort") for index in going_on]
            elif not job.ended and not (going_on and self.pieces):
                continue  # The last piece waits for the result, which is about to follow.
            news = joined(self.pieces)
            self.pieces = []
            choices.update(news if kind is RequestOutputKind.DELTA else joined([*choices.values(), *news.values()]))
            finished = self.aborted or job.ended
            whole = read_result(job, self.request, request_id) if job.ended and not self.aborted else start
            outputs = list((news if kind is RequestOutputKind.DELTA else choices).values())
            yield replace(whole, outputs=outputs, finished=finished)
            if finished:
                return

    def abort(self) -> None:
        try:
            self._read_pieces()
        except (RuntimeError, ValueError):
            return  # It has failed already, which its reader is about to learn.
        self.aborted = True
        self.close()
        self.woken.set()

    def close(self) -> None:
        if self.job is not None:
            self.job.close()

    def _submit(self, request_id: str) -> tuple[_native.Job, RequestOutput]:
        [self.request] = self.llm._completed([self.request], self.request.lora_request)
        job = _native.Job()
        job.submit(self.llm._loaded(), self.request.body)
        return job, read_start(job, self.request, request_id)

    def _read_pieces(self) -> None:
        while self.job is not None and not self.aborted and (piece := self.job.next(0)) is not None:
            self.pieces.append(read_output(self.job, 0, piece, self.request))


def awaitable(
    method: Callable[Concatenate[LLM, P], T],
) -> Callable[Concatenate["AsyncLLM", P], Coroutine[Any, Any, T]]:
    """A method of LLM as a coroutine. If it is cancelled, the call still runs to its end."""

    async def call(self: "AsyncLLM", /, *arguments: P.args, **options: P.kwargs) -> T:
        return await asyncio.wrap_future(in_background(lambda: method(self.llm, *arguments, **options)))

    call.__doc__ = method.__doc__
    return call


class AsyncLLM:
    """LLM for asyncio. It takes the same arguments, or an LLM whose batch it then shares."""

    def __init__(self, model: LLM | str | os.PathLike[str], **arguments: Any) -> None:
        if isinstance(model, LLM) and arguments:
            raise TypeError("an LLM that is loaded already takes no arguments")
        self.llm: LLM = model if isinstance(model, LLM) else LLM(model, **arguments)
        self._running: dict[str, Running] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        **chat_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the reply as `output_kind` says, and last with `finished` set. Cancelling the task cancels it.

        A conversation also takes the options of LLM.chat(), such as `tools`.
        """
        params = sampling_params or SamplingParams()
        if is_conversation(prompt):
            request = chat_request(prompt, params, chat_options, tokenization_kwargs)
        elif chat_options:
            raise TypeError(f"generate() has no argument {next(iter(chat_options))!r} for a prompt")
        else:
            request = completion_request(prompt, params, self.llm._loaded(), tokenization_kwargs)
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._running:
            raise ValueError(f"request {request_id!r} is running already")
        self.llm._fill_defaults(request)  # here, so that seeds are drawn in the order of the calls
        running = self._running[request_id] = Running(self.llm, replace(request, lora_request=lora_request))
        try:
            async for output in running.outputs(request_id):
                if output.finished:  # A reader that stops here need not close the generator.
                    self._forget(request_id, running)
                yield output
        finally:
            self._forget(request_id, running)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each of them yields what it has so far, with the finish reason "abort". An unknown id is ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if each in self._running:
                self._running[each].abort()

    add_lora = awaitable(LLM.add_lora)
    remove_lora = awaitable(LLM.remove_lora)
    list_loras = awaitable(LLM.list_loras)
    update_weights = awaitable(LLM.update_weights)
    reload_weights = awaitable(LLM.reload_weights)
    get_weight_version = awaitable(LLM.get_weight_version)
    update_weight_version = awaitable(LLM.update_weight_version)
    pause_generation = awaitable(LLM.pause_generation)
    resume_generation = awaitable(LLM.resume_generation)
    is_paused = awaitable(LLM.is_paused)
    reset_prefix_cache = awaitable(LLM.reset_prefix_cache)
    sleep = awaitable(LLM.sleep)
    wake_up = awaitable(LLM.wake_up)
    is_sleeping = awaitable(LLM.is_sleeping)
    score = awaitable(LLM.score)
    embed = awaitable(LLM.embed)
    classify = awaitable(LLM.classify)
    rerank = awaitable(LLM.rerank)

    def get_num_unfinished_requests(self) -> int:
        return len(self._running)

    def get_tokenizer(self) -> Tokenizer:
        return self.llm.get_tokenizer()

    @property
    def tokenizer(self) -> Tokenizer:
        return self.llm.get_tokenizer()

    async def check_health(self) -> None:
        self.llm._loaded()

    def shutdown(self) -> None:
        """Aborts every request and closes the model."""
        for running in self._running.values():
            running.abort()
        self.llm.close()

    def _forget(self, request_id: str, running: Running) -> None:
        running.close()
        if self._running.get(request_id) is running:
            del self._running[request_id]


AsyncLLMEngine = AsyncLLM
