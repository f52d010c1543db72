"""Lets an asyncio loop wait for any number of jobs, with no thread and no polling."""

import asyncio
import itertools
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from lockstep import _native

_native.declare(
    {
        "watcher_open": (c_int, c_void_p, c_void_p),
        "watcher_close": (None, c_void_p),
        "watch": (c_int, c_void_p, c_void_p, c_int, c_uint64),
        "take_ready": (c_size_t, c_void_p, c_void_p, c_size_t),
    }
)


class Watcher:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._handle, descriptor = c_void_p(), c_int()
        _native.checked(_native.library.lockstep_watcher_open(byref(self._handle), byref(descriptor)))
        weakref.finalize(self, _native.library.lockstep_watcher_close, self._handle).atexit = False
        self._tags = itertools.count()
        self._waiting: dict[int, asyncio.Event] = {}
        loop.add_reader(descriptor.value, self._wake)

    async def wait(self, job: _native.Job, whole: bool, woken: asyncio.Event) -> None:
        """Returns once the job has a piece, or with `whole` its result, or once somebody else sets `woken`."""
        tag = next(self._tags)
        self._waiting[tag] = woken
        try:
            _native.checked(_native.library.lockstep_watch(self._handle, job.handle, whole, tag))
            await woken.wait()
            woken.clear()
        finally:
            del self._waiting[tag]

    def _wake(self) -> None:
        tags = (c_uint64 * 1024)()
        for tag in tags[: _native.library.lockstep_take_ready(self._handle, tags, len(tags))]:
            if tag in self._waiting:
                self._waiting[tag].set()


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Watcher] = weakref.WeakKeyDictionary()


def running_watcher() -> Watcher:
    loop = asyncio.get_running_loop()
    if loop not in _watchers:
        _watchers[loop] = Watcher(loop)
    return _watchers[loop]
