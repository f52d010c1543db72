"""Builds the examples against an installed copy that has been moved."""

import json
import os
import re
import subprocess

import pytest
from conftest import ROOT, TINY_MODELS, run_lockstep

MODEL = TINY_MODELS / "qwen3.5.gguf"


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), encoding="utf-8", **options)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_cpp_example_builds_with_the_cmake_package(prefix, tmp_path):
    source = prefix / "share/doc/Lockstep/examples/cpp"
    output_of("cmake", "-S", source, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    reply = json.loads(run_lockstep("run", MODEL, "Hello", "-n", 32, "--seed", 1, "--json").stdout)
    count = len(reply["ids"])
    printed = subprocess.check_output([tmp_path / "chat", MODEL, "Hello"]).decode()
    assert printed == f"{reply['text']}\n{count} of {count} logprobs are equal when scored\n"


def test_the_c_example_builds_with_pkg_config(prefix, tmp_path):
    environment = {**os.environ, "PKG_CONFIG_PATH": prefix / "lib/pkgconfig", "LD_LIBRARY_PATH": prefix / "lib"}
    flags = output_of("pkg-config", "--cflags", "--libs", "lockstep", env=environment).split()
    program = tmp_path / "stream"
    output_of("cc", "-std=c99", "-Wall", "-Wpedantic", "-Werror", ROOT / "examples/c/stream.c", "-o", program, *flags)

    def run(request):
        result = subprocess.run([program, MODEL, request], env=environment, capture_output=True)
        return result.returncode, result.stdout.decode(), result.stderr.decode()

    reply = json.loads(run_lockstep("run", MODEL, "Hello", "--raw", "-n", 9, "--seed", 1, "--json").stdout)
    assert run('{"prompt": "Hello", "max_tokens": 9, "seed": 1}')[:2] == (0, reply["text"])
    for request, cause in [("{", "line 1"), ("[]", "JSON object"), ('{"prompt": ["a", "b"]}', "one prompt")]:
        status, text, errors = run(request)
        assert (status, text) == (1, "") and cause in errors


@pytest.mark.parametrize("binary", ["bin/lockstep", "lib/liblockstep.so"])
def test_only_system_libraries_are_needed_to_start(prefix, binary):
    needed = set(re.findall(r"NEEDED.*\[(.+?)\.so", output_of("readelf", "--dynamic", prefix / binary)))
    system = {"libc", "libm", "libgcc_s", "libstdc++", "libpcre2-8", "ld-linux-x86-64"}
    # Only fmt 9, as in Debian 12 and Ubuntu 24.04, is linked statically.
    shared_fmt = set() if output_of("pkg-config", "--modversion", "fmt").startswith("9.") else {"libfmt"}
    assert "libc" in needed and needed <= system | shared_fmt


def test_the_library_exports_only_its_interfaces(prefix):
    lines = output_of("nm", "--dynamic", "--defined-only", "--demangle", "-j", prefix / "lib/liblockstep.so")
    assert "lockstep_open" in lines
    assert [
        name for name in lines.splitlines() if not re.match(r"lockstep(_|::(Llm|Job|version|set_quiet))", name)
    ] == []
