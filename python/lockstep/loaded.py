"""What all of LLM's methods share: the model's handle, and the running of requests."""

import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

from lockstep import _native
from lockstep.prompts import Request

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread of its own: a pool could fill with calls that wait for one still in its queue, such as a resume."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def interruptible(work: Callable[[], T]) -> T:
    """Runs `work` on another thread, so that Ctrl-C reaches this one. Interrupted work ends in the background."""
    return in_background(work).result()


class LoadedModel:
    """The base of LLM, and of each class that gives it a group of methods."""

    _model: _native.Model | None
    _quiet: bool
    _defaults: dict[str, Any]  # request fields that replace the generation config's
    _seeds: random.Random | None  # for requests that have none

    def _loaded(self) -> _native.Model:
        if (model := self._model) is None:
            raise RuntimeError("this LLM has been closed")
        return model

    def _fill_defaults(self, request: Request) -> None:
        request.body.update({name: value for name, value in self._defaults.items() if request.body[name] is None})
        if self._seeds is not None and request.body["seed"] is None:
            request.body["seed"] = self._seeds.getrandbits(63)

    def _completed(self, requests: list[Request], lora_request: Any) -> list[Request]:
        """Fills in what the requests leave to this LLM, and their adapters, which it may have to load."""
        for request in requests:
            self._fill_defaults(request)
        return self._with_adapters(requests, lora_request)

    def _with_adapters(self, requests: list[Request], lora_request: Any) -> list[Request]:
        raise NotImplementedError

    @contextmanager
    def _started(self, requests: list[Request]) -> Iterator[list[_native.Job]]:
        """Submits them all first, so that a bad one is reported before any time is spent."""
        jobs: list[_native.Job] = []
        try:
            for index, request in enumerate(requests):
                jobs.append(_native.Job())  # first, so that Ctrl-C during the call cancels this one too
                try:
                    jobs[-1].submit(self._loaded(), request.body, request.task)
                except ValueError as error:
                    raise ValueError(f"prompt {index}: {error}" if len(requests) > 1 else str(error)) from None
            yield jobs
        finally:
            for job in reversed(jobs):
                job.close()

    def _run(self, requests: list[Request], read: Callable[[_native.Job, Request], T], use_tqdm: object) -> list[T]:
        results = []
        hidden = True if self._quiet or not use_tqdm else None  # None: shown on a terminal only
        with self._started(requests) as jobs:
            for index, job in enumerate(tqdm(jobs, unit="prompt", disable=hidden, delay=1)):
                results.append(read(job, requests[index]))
                job.close()
        return results
