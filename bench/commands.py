"""Runs the programs that the benchmarks measure."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass


class CommandError(RuntimeError):
    pass


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    peak_resident_bytes: int


def run(*command: object) -> Finished:
    words = [str(word) for word in command]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        try:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        except OSError as error:
            raise CommandError(f"cannot start {words[0]}: {error.strerror}") from error
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            ending = f"signal {-process.returncode}" if process.returncode < 0 else f"status {process.returncode}"
            raise CommandError(f"{' '.join(words[:3])} ended with {ending}: {errors.read()[-2000:].strip()}")
        return Finished(output.read(), errors.read(), usage.ru_maxrss * 1024)


def run_script(main: Callable[[], None]) -> None:
    """Reports a failed command without a traceback."""
    try:
        main()
    except CommandError as error:
        sys.exit(str(error))
