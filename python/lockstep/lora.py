"""LoRA adapters, chosen for each request as in vLLM."""

import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_void_p
from dataclasses import dataclass, field, replace

from lockstep import _native
from lockstep.loaded import LoadedModel, interruptible
from lockstep.prompts import Request

USUAL_CPU_LORAS = 16

_native.declare(
    {
        "load_lora": (c_int, c_void_p, c_char_p, c_char_p, c_int),
        "unload_lora": (c_int, c_void_p, c_char_p),
        "lora_fingerprint": (c_int, c_void_p, c_char_p, c_void_p),
    }
)


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT folder. It is read when its id is first used, and again if the path differs or `load_inplace` is set."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise ValueError(f"lora_int_id must be at least 1, not {self.lora_int_id}")
        if not os.fspath(self.lora_path):
            raise ValueError("lora_path must name a PEFT folder")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class EngineName(str):
    """The engine's name for one reading of a folder. The engine keeps that adapter while anything refers to this."""

    serials = itertools.count(1)

    @classmethod
    def load(cls, model: _native.Model, request: LoRARequest) -> "EngineName":
        name = cls(f"{request.lora_name:.50} #{next(cls.serials)}")
        _native.checked(_native.library.lockstep_load_lora(model.handle, name.encode(), os.fsencode(request.path), 0))
        weakref.finalize(name, unload, weakref.ref(model), name.encode()).atexit = False
        return name


def unload(model: "weakref.ref[_native.Model]", name: bytes) -> None:
    if (loaded := model()) is not None:
        _native.library.lockstep_unload_lora(loaded.handle, name)


class AdapterCache:
    """The adapters that were used last, by id. A loop that names a new one in each step so takes bounded memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.lock = threading.Lock()
        self.entries: OrderedDict[int, tuple[str, EngineName]] = OrderedDict()

    def fetch(self, model: _native.Model, request: LoRARequest) -> EngineName:
        path = os.path.abspath(request.path)
        with self.lock:
            held = self.entries.get(request.lora_int_id)
            if held is None or held[0] != path or request.load_inplace:
                held = self.entries[request.lora_int_id] = (path, EngineName.load(model, request))
            self.entries.move_to_end(request.lora_int_id)
            while len(self.entries) > self.capacity:
                self.entries.popitem(last=False)
        return held[1]


class LoRAMethods(LoadedModel):
    _adapters: AdapterCache

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads the adapter now, and not with the first request that names it."""
        self._fetch(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Frees the adapter once no request uses it. Returns whether it was loaded."""
        with self._adapters.lock:
            return self._adapters.entries.pop(lora_id, None) is not None

    def list_loras(self) -> set[int]:
        with self._adapters.lock:
            return set(self._adapters.entries)

    def lora_fingerprint(self, lora_request: LoRARequest) -> str:
        """What `fingerprint` is to the base model. It goes by the adapter's content, not by its name or path."""
        name = self._fetch(lora_request)
        return _native.returned_text(_native.library.lockstep_lora_fingerprint, self._loaded().handle, name.encode())

    def _fetch(self, request: LoRARequest) -> EngineName:
        return interruptible(lambda: self._adapters.fetch(self._loaded(), request))

    def _with_adapters(self, requests: list[Request], lora_request: LoRARequests) -> list[Request]:
        wanted = lora_request if isinstance(lora_request, Sequence) else [lora_request] * len(requests)
        if not all(one is None or isinstance(one, LoRARequest) for one in wanted):
            raise TypeError("lora_request must be a LoRARequest, or a list with a LoRARequest or None for each prompt")
        if len(wanted) != len(requests):
            raise ValueError(f"there are {len(requests)} prompts, but lora_request has {len(wanted)} entries")
        names = {one: self._fetch(one) for one in dict.fromkeys(wanted) if one is not None}
        for request, one in zip(requests, wanted, strict=True):
            if one is not None:
                request.body["model"] = names[one]
        return [replace(request, lora_request=one) for request, one in zip(requests, wanted, strict=True)]
