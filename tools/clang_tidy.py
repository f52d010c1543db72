"""Runs clang-tidy quickly. Most of its time goes on the standard headers, so it reads a folder as one unit."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

INCLUDE_ROOTS = [Path("src"), Path("tests"), Path("include")]
CLEAN_STAMPS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep" / "clang-tidy"


@cache
def included_files(path: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*["<]([^">]+)', path.read_text(), re.MULTILINE)
    return [root / name for name in names for root in [path.parent, *INCLUDE_ROOTS] if (root / name).is_file()]


def with_project_headers(source: Path) -> list[Path]:
    found = [source]
    for path in found:
        found.extend(header for header in included_files(path) if header not in found)
    return found


def parsing_flags(command: str) -> tuple[str, ...]:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return tuple(word for word in words if word.startswith(("-D", "-I", "-isystem", "-m", "-W", "-std=")))


def private_names(source: Path) -> set[str]:
    """The types, functions and constants of a file's unnamed namespaces, as clang-format lays them out."""
    text = source.read_text()
    blocks = "".join(re.findall(r"^namespace \{$(.*?)^\}  // namespace$", text, re.MULTILINE | re.DOTALL))
    types = re.findall(r"^(?:class|struct|enum class|using) (\w+) [{:=]", blocks, re.MULTILINE)
    others = re.findall(r"^(?!TEST|namespace)\w[^=(\n]* (\w+)(?:\(|\{| =)", blocks, re.MULTILINE)
    # A macro would rename a member of the same name too.
    return {*types, *others} - {"operator", *re.findall(r"(?:::|\.|->)(\w+)", text)}


def joined(sources: list[Path]) -> str:
    """One unit, in which a private name that several of the files use is renamed in each."""
    names = [private_names(source) for source in sources]
    uses = Counter(name for own in names for name in own)
    lines = []
    for number, (source, own) in enumerate(zip(sources, names, strict=True)):
        shared = sorted(name for name in own if uses[name] > 1)
        if shared:  # Its headers come first, to be spared the renaming.
            lines += [f'#include "{header.resolve()}"' for header in included_files(source)]
            lines += re.findall(r"^#include <.*>", source.read_text(), re.MULTILINE)
        lines += [f"#define {name} {name}_{number}" for name in shared]
        lines += [f'#include "{source.resolve()}"', *(f"#undef {name}" for name in shared)]
    return "\n".join(lines) + "\n"


class ClangTidy:
    """Skips a file that was clean before, in any checkout, with the same content, headers, flags and checks."""

    def __init__(self, build: Path) -> None:
        entries = json.loads((build / "compile_commands.json").read_text())
        self.flags = {Path(entry["file"]).resolve(): parsing_flags(entry["command"]) for entry in entries}
        version = subprocess.check_output(["clang-tidy", "--version"]).split(b"Host CPU")[0]
        self.setup = version + Path(".clang-tidy").read_bytes()

    def stamp(self, source: Path) -> Path:
        flags = "".join(self.flags[source.resolve()]).replace(str(Path.cwd()), "")
        key = hashlib.sha256(self.setup + flags.encode())
        for path in with_project_headers(source):
            key.update(bytes(path) + hashlib.sha256(path.read_bytes()).digest())
        return CLEAN_STAMPS / key.hexdigest()

    def findings(self, sources: list[Path]) -> str:
        with tempfile.NamedTemporaryFile("w", suffix=".cc") as unit:
            unit.write(joined(sources))
            unit.flush()
            command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", unit.name, "--"]
            command += [*self.flags[sources[0].resolve()], "-Wno-unknown-warning-option", "-ferror-limit=0"]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
        return "" if result.returncode == 0 else result.stdout or result.stderr or "clang-tidy crashed"

    def check_together(self, sources: list[Path]) -> bool:
        findings = self.findings(sources)
        if not findings:
            for source in sources:
                self.stamp(source).touch()
            return True
        if len(sources) == 1 or "[clang-diagnostic-error]" not in findings:
            print(findings, flush=True)
            return False
        # Names may still clash. The files that did not compile here try again without the others.
        blamed = set(re.findall(r"^(\S+):\d+:\d+: error: .*\[clang-diagnostic-error\]", findings, re.MULTILINE))
        apart = [source for source in sources if str(source.resolve()) in blamed]
        if len(apart) in (0, len(sources)):
            apart = sources[len(sources) // 2 :]
        return self.check_together(apart) & self.check_together([source for source in sources if source not in apart])

    def check(self, sources: list[Path], jobs: int) -> bool:
        CLEAN_STAMPS.mkdir(parents=True, exist_ok=True)
        units: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
        for source in sources:
            if source.resolve() not in self.flags:
                print(f"clang-tidy: SKIPPED {source}, which this configuration does not build")
            elif not self.stamp(source).exists():
                units[source.parent, self.flags[source.resolve()]].append(source)
        print(f"clang-tidy: {sum(map(len, units.values()))} of {len(sources)} files are not yet known to be clean")
        with ThreadPoolExecutor(jobs) as pool:
            return all(list(pool.map(self.check_together, sorted(units.values(), key=len, reverse=True))))
