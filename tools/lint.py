#!/usr/bin/env python3
"""Runs every linter on the given files and folders, or on the whole repository."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from clang_tidy import ClangTidy

ROOT = Path(__file__).resolve().parent.parent
CXX_SUFFIXES = {".c", ".cc", ".h", ".cu", ".cuh"}


def source_files(paths: list[str]) -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.check_output(command, text=True).split("\0")
    return sorted({Path(name) for name in names if Path(name).is_file()})


def runs_with(path: Path, interpreter: bytes) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(100)
    return first_line.startswith(b"#!") and interpreter in first_line


def passes(command: list[str], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *map(str, files)], check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help="relative to the repository root")
    parser.add_argument("--format", action="store_true", help="rewrite the files' layout and check nothing")
    parser.add_argument("--build", type=Path, default=Path("build"), help="a configured build folder")
    parser.add_argument("--jobs", "-j", type=int, default=1)
    arguments = parser.parse_args()
    os.chdir(ROOT)

    files = source_files(arguments.paths)
    cxx = [path for path in files if path.suffix in CXX_SUFFIXES]
    python = [path for path in files if path.suffix in {".py", ".pyi"} or runs_with(path, b"python")]
    ruff = [sys.executable, "-m", "ruff"]
    if arguments.format:
        passes([*ruff, "check", "--quiet", "--select=I", "--fix"], python)
        return 0 if passes(["clang-format-14", "-i"], cxx) and passes([*ruff, "format", "--quiet"], python) else 1

    typed = [path for path in python if path.parts[0] != "tests"]
    results = {
        "clang-format": passes(["clang-format-14", "--dry-run", "--Werror"], cxx),
        "ruff check": passes([*ruff, "check", "--quiet"], python),
        "ruff format": passes([*ruff, "format", "--quiet", "--check"], python),
        "mypy": passes([sys.executable, "-m", "mypy", "--scripts-are-modules", "--no-error-summary"], typed),
        "shellcheck": passes(["shellcheck"], [path for path in files if runs_with(path, b"sh")]),
        "clang-tidy": ClangTidy(arguments.build).check([path for path in cxx if path.suffix == ".cc"], arguments.jobs),
    }
    for linter, passed in results.items():
        print(f"{linter}: {'passed' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
