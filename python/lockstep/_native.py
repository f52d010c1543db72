"""Mirrors include/lockstep/lockstep.h. ctypes releases the GIL during every call, and needs no build per Python."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint64, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any

INVALID, OK, TIMEOUT, END = -1, 0, 1, 2
PROMPT = -1


class Text(Structure):
    _fields_ = [("data", c_void_p), ("size", c_size_t)]

    def __str__(self) -> str:
        return ctypes.string_at(self.data, self.size).decode()


class Candidate(Structure):
    _fields_ = [("id", c_int32), ("logprob", c_float)]


class Token(Structure):
    _fields_ = [("id", c_int32), ("logprob", c_float), ("top", POINTER(Candidate)), ("top_count", c_size_t)]


class ToolCall(Structure):
    _fields_ = [("index", c_int), ("name", Text), ("arguments", Text)]


class Output(Structure):
    _fields_ = [
        ("choice", c_int),
        ("text", Text),
        ("reasoning", Text),
        ("tool_calls", POINTER(ToolCall)),
        ("tool_call_count", c_size_t),
        ("tokens", POINTER(Token)),
        ("token_count", c_size_t),
        ("finish_reason", Text),
        ("stop_string", Text),
    ]


class Result(Structure):
    _fields_ = [
        ("prompt", POINTER(Token)),
        ("prompt_count", c_size_t),
        ("outputs", POINTER(Output)),
        ("output_count", c_size_t),
        ("cached_tokens", c_int),
        ("seed", c_uint64),
    ]


class Ids(Structure):
    _fields_ = [("data", POINTER(c_int32)), ("count", c_size_t)]


class WeightSpan(Structure):
    _fields_ = [("version", Text), ("start", c_int), ("end", c_int), ("fingerprint", Text)]


class Details(Structure):
    _fields_ = [
        ("ranks", POINTER(c_int32)),
        ("sampling_masks", POINTER(Ids)),
        ("stop_token", c_int32),
        ("experts", c_int),
        ("routed_experts", c_void_p),
        ("routed_tokens", c_size_t),
        ("routed_layers", c_size_t),
        ("routed_per_layer", c_size_t),
        ("weight_versions", POINTER(WeightSpan)),
        ("weight_version_count", c_size_t),
    ]


library = ctypes.CDLL(str(Path(__file__).with_name("liblockstep.so")))


def declare(signatures: Mapping[str, tuple[Any, ...]]) -> None:
    """Gives each function, named without `lockstep_`, the type of its result and then those of its arguments."""
    for name, (returned, *taken) in signatures.items():
        function = getattr(library, f"lockstep_{name}")
        function.restype, function.argtypes = returned, taken


declare(
    {
        "version": (c_char_p,),
        "last_error": (c_char_p,),
        "set_quiet": (None, c_int),
        "open": (c_int, c_char_p, c_char_p, c_void_p),
        "close": (None, c_void_p),
        "context": (c_int, c_void_p),
        "fingerprint": (c_char_p, c_void_p),
        "submit": (c_int, c_void_p, c_char_p, c_void_p),
        "submit_pooling": (c_int, c_void_p, c_char_p, c_char_p, c_void_p),
        "next": (c_int, c_void_p, c_int, c_void_p),
        "wait": (c_int, c_void_p, c_int, c_void_p),
        "details_of": (c_int, c_void_p, c_int, c_void_p),
        "prompt": (c_int, c_void_p, c_void_p, c_void_p),
        "stored_type": (c_int, c_char_p, c_void_p),
        "describe": (c_int, c_void_p, c_void_p),
        "vocabulary": (c_int, c_void_p, c_void_p),
        "render": (c_int, c_void_p, c_char_p, c_void_p),
        "job_free": (None, c_void_p),
        "tokenize": (c_int, c_void_p, c_char_p, c_size_t, c_int, c_void_p, c_void_p),
        "detokenize": (c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p),
        "free": (None, c_void_p),
    }
)


def checked(status: int) -> int:
    if status < 0:
        message = library.lockstep_last_error().decode(errors="replace")
        raise ValueError(message) if status == INVALID else RuntimeError(message)
    return status


def plain_value(value: Any) -> Any:
    """Lets NumPy's and PyTorch's numbers and arrays stand where Python's do."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be part of a request")


def to_json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, default=plain_value, allow_nan=False).encode()


def returned_text(function: Callable[..., int], *arguments: Any) -> str:
    """Calls a function whose last argument receives a string to be freed."""
    text = c_void_p()
    checked(function(*arguments, byref(text)))
    try:
        return ctypes.string_at(text).decode()
    finally:
        library.lockstep_free(text)


def stored_type(model: str) -> str:
    return returned_text(library.lockstep_stored_type, os.fsencode(model))


class Model:
    """Calls in progress refer to it, so it is never closed under them."""

    def __init__(self, model: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.handle = c_void_p()
        checked(library.lockstep_open(os.fsencode(model), to_json(options), byref(self.handle)))
        # At exit a daemon thread may still be using the model, and the system frees it anyway.
        weakref.finalize(self, library.lockstep_close, self.handle).atexit = False
        self.description: dict[str, Any] = json.loads(returned_text(library.lockstep_describe, self.handle))
        self._token_texts: dict[int, str] = {}

    @cached_property
    def spellings(self) -> list[str]:
        return json.loads(returned_text(library.lockstep_vocabulary, self.handle))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {spelling: token for token, spelling in enumerate(self.spellings) if spelling}

    def render(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return json.loads(returned_text(library.lockstep_render, self.handle, to_json(request)))

    def token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self.detokenize([token])
        return self._token_texts[token]

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        data, tokens, count = text.encode(), POINTER(c_int32)(), c_size_t()
        checked(library.lockstep_tokenize(self.handle, data, len(data), add_special, byref(tokens), byref(count)))
        try:
            return tokens[: count.value]
        finally:
            library.lockstep_free(tokens)

    def detokenize(self, tokens: Sequence[int]) -> str:
        array, text, size = (c_int32 * len(tokens))(*tokens), c_void_p(), c_size_t()
        if array[:] != list(tokens):
            raise ValueError("a token id is outside the vocabulary")
        checked(library.lockstep_detokenize(self.handle, array, len(array), byref(text), byref(size)))
        try:
            return ctypes.string_at(text, size.value).decode()
        finally:
            library.lockstep_free(text)


class Job:
    """What next() and wait() return is valid until the next call of either."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        self.close = weakref.finalize(self, library.lockstep_job_free, self.handle)
        self.close.atexit = False
        self.ended = False

    def submit(self, model: Model, request: Mapping[str, Any], task: str | None = None) -> None:
        self.model = model  # to read the replies with, even once the LLM is closed
        if task is None:
            checked(library.lockstep_submit(model.handle, to_json(request), byref(self.handle)))
        else:
            checked(library.lockstep_submit_pooling(model.handle, task.encode(), to_json(request), byref(self.handle)))

    def next(self, timeout_ms: int) -> Output | None:
        piece = POINTER(Output)()
        status = checked(library.lockstep_next(self.handle, timeout_ms, byref(piece)))
        self.ended = status == END
        return piece.contents if status == OK else None

    def prompt(self) -> tuple[list[int], int]:
        """Its token ids, and the seed."""
        ids, seed = Ids(), c_uint64()
        checked(library.lockstep_prompt(self.handle, byref(ids), byref(seed)))
        return ids.data[: ids.count], seed.value

    def details(self, place: int) -> Details:
        details = POINTER(Details)()
        checked(library.lockstep_details_of(self.handle, place, byref(details)))
        return details.contents

    def wait(self) -> Result:
        result = POINTER(Result)()
        # Python handles Ctrl-C only between calls.
        while checked(library.lockstep_wait(self.handle, 50, byref(result))) == TIMEOUT:
            pass
        return result.contents
