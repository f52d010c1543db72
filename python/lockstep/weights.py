"""What a trainer does to a loaded model: new weights, pauses and sleep, under vLLM's names."""

import os
from collections.abc import Iterable, Mapping
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from lockstep import _native, dlpack
from lockstep.loaded import LoadedModel, interruptible

_native.declare(
    {
        "update_weights": (c_int, c_void_p, c_char_p, c_char_p),
        "update_tensors": (c_int, c_void_p, c_void_p, c_size_t, c_char_p),
        "reload_weights": (c_int, c_void_p),
        "weight_version": (c_char_p, c_void_p),
        "set_weight_version": (c_int, c_void_p, c_char_p),
        "pause": (c_int, c_void_p, c_char_p),
        "resume": (None, c_void_p),
        "is_paused": (c_int, c_void_p),
        "reset_prefix_cache": (c_int, c_void_p),
        "sleep": (c_int, c_void_p, c_int, c_char_p),
        "wake_up": (c_int, c_void_p, c_char_p),
        "is_sleeping": (c_int, c_void_p),
    }
)

Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


class WeightMethods(LoadedModel):
    def _call(self, function: str, *arguments: object) -> Any:
        model = self._loaded()
        result = getattr(_native.library, f"lockstep_{function}")(model.handle, *arguments)
        self.fingerprint: str = _native.library.lockstep_fingerprint(model.handle).decode()
        return result

    def _wait_for(self, function: str, *arguments: object) -> None:
        interruptible(lambda: _native.checked(self._call(function, *arguments)))

    def update_weights(self, weights: Weights, weight_version: str | int | None = None) -> None:
        """Replaces weights in place, from a folder or from any tensors under their names in such a folder.

        Afterwards the bits and the fingerprint are those of a fresh load, and the source is no longer needed.
        A ValueError leaves the old weights serving.
        """
        version = None if weight_version is None else str(weight_version).encode()
        if isinstance(weights, str | os.PathLike):
            self._wait_for("update_weights", os.fsencode(weights), version)
            return
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        capsules = [(name, dlpack.export(name, tensor)) for name, tensor in pairs]
        described = [dlpack.describe(name, capsule) for name, capsule in capsules]
        # Not interruptible: the caller must not get to change the tensors while they are read.
        _native.checked(
            self._call("update_tensors", (dlpack.Tensor * len(described))(*described), len(described), version)
        )

    def reload_weights(self) -> None:
        """Reads the weights again from where the model was loaded."""
        self._wait_for("reload_weights")

    def get_weight_version(self) -> str:
        return str(self._call("weight_version").decode())

    def update_weight_version(self, new_version: str | int) -> None:
        self._wait_for("set_weight_version", str(new_version).encode())

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Unfinished replies end ("abort"), finish first ("wait") or stand still ("keep")."""
        self._wait_for("pause", mode.encode())
        if clear_cache:
            self.reset_prefix_cache()

    def resume_generation(self) -> None:
        self._call("resume")

    def is_paused(self) -> bool:
        return bool(self._call("is_paused"))

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """It always succeeds: unfinished replies go on from their tokens, with the same bits."""
        self._wait_for("reset_prefix_cache")
        return True

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Level 0 only pauses, 1 frees the cache and parks the weights on the host, and 2 drops the weights too."""
        self._wait_for("sleep", level, mode.encode())

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Takes back the memory of "weights", of "kv_cache" or of both. Returns whether nothing sleeps any more."""
        named = [tags] if isinstance(tags, str) else list(tags or [])
        for tag in named or ["weights", "kv_cache"]:
            self._wait_for("wake_up", tag.encode())
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return bool(self._call("is_sleeping"))
