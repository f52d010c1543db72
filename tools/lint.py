#!/usr/bin/env python3
"""Runs every linter on the given files and folders, or on the whole repository."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE_ROOTS = [Path("src"), Path("tests"), Path("include")]
CXX_SUFFIXES = {".c", ".cc", ".h", ".cu", ".cuh"}
CLEAN_STAMPS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep" / "clang-tidy"


def source_files(paths: list[str]) -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.check_output(command, text=True).split("\0")
    return sorted({Path(name) for name in names if Path(name).is_file()})


def runs_with(path: Path, interpreter: bytes) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(100)
    return first_line.startswith(b"#!") and interpreter in first_line


@cache
def included_files(path: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*["<]([^">]+)', path.read_text(), re.MULTILINE)
    return [root / name for name in names for root in [path.parent, *INCLUDE_ROOTS] if (root / name).is_file()]


def with_project_headers(source: Path) -> list[Path]:
    found = [source]
    for path in found:
        found.extend(header for header in included_files(path) if header not in found)
    return found


class ClangTidy:
    """Skips a file that was clean before, in any checkout, with the same content, headers, flags and checks."""

    def __init__(self, build: Path) -> None:
        self.build = build
        entries = json.loads((build / "compile_commands.json").read_text())
        self.commands: dict[Path, str] = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
        version = subprocess.check_output(["clang-tidy", "--version"]).split(b"Host CPU")[0]
        self.setup = version + Path(".clang-tidy").read_bytes()

    def stamp(self, source: Path) -> Path:
        flags = re.findall(r" -(?:D|m|W|std=)\S+", self.commands[source.resolve()].replace(str(ROOT), ""))
        key = hashlib.sha256(self.setup + "".join(flags).encode())
        for path in with_project_headers(source):
            key.update(bytes(path) + hashlib.sha256(path.read_bytes()).digest())
        return CLEAN_STAMPS / key.hexdigest()

    def check_file(self, source: Path) -> bool:
        stamp = self.stamp(source)
        command = ["clang-tidy", "--quiet", "-p", str(self.build), "--extra-arg=-Wno-unknown-warning-option"]
        result = subprocess.run([*command, str(source)], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        stamp.touch()
        return True

    def check(self, sources: list[Path], jobs: int) -> bool:
        CLEAN_STAMPS.mkdir(parents=True, exist_ok=True)
        built = [source for source in sources if source.resolve() in self.commands]
        for source in sorted(set(sources) - set(built)):
            print(f"clang-tidy: SKIPPED {source}, which this configuration does not build")
        changed = [source for source in built if not self.stamp(source).exists()]
        print(f"clang-tidy: {len(changed)} files to check, {len(built) - len(changed)} known to be clean", flush=True)
        with ThreadPoolExecutor(jobs) as pool:
            return all(list(pool.map(self.check_file, changed)))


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
