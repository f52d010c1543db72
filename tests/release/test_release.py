"""`make test-release` runs these on what `make package` left in dist/."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), encoding="utf-8", **options)


def answer_of(program, folder):
    return output_of(program, "run", REAL_MODEL, QUESTION, "--temperature", 0, "-n", 12, cwd=folder)


def test_the_archive_runs_a_real_model_wherever_it_is_unpacked(tmp_path):
    [archive] = (ROOT / "dist").glob("*.tar.gz")
    output_of("tar", "--extract", "--file", archive, "--strip-components=1", cwd=tmp_path)
    assert "Paris" in answer_of(tmp_path / "bin/lockstep", tmp_path)


def test_the_wheel_has_a_manylinux_tag_that_auditwheel_confirms():
    [wheel] = (ROOT / "dist").glob("*.whl")
    report = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", wheel).split())
    [tag] = re.findall(r'consistent with the following platform tag: "(.+?)"', report)
    assert tag.startswith("manylinux_") and wheel.name.endswith(f"-py3-none-{tag}.whl")
    # A bundled OpenSSL would be mixed with the one that the system's libcurl loads.
    assert [name for name in zipfile.ZipFile(wheel).namelist() if "libcrypto" in name] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_the_package_and_the_command(tmp_path, source):
    [wheel] = (ROOT / "dist").glob("*.whl")
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    tools = tmp_path / "venv/bin"
    # pip clones below TMPDIR, where these settings let ccache serve the build.
    ccache = {"CCACHE_BASEDIR": tmp_path, "CCACHE_NOHASHDIR": "true"}
    environment = {"CXX": "c++", **os.environ, "TMPDIR": tmp_path, **ccache}
    output_of(tools / "pip", "install", wheel if source == "wheel" else f"git+file://{ROOT}", env=environment)
    (tmp_path / "ask.py").write_text(f"""
from lockstep import LLM, SamplingParams
messages = [{{"role": "user", "content": {QUESTION!r}}}]
text: str = LLM({REAL_MODEL!r}).chat(messages, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
print(text)
""")
    answer = output_of(tools / "python", "ask.py", cwd=tmp_path)
    assert "Paris" in answer and answer == answer_of(tools / "lockstep", tmp_path)
    output_of(sys.executable, "-m", "mypy", "--strict", "--python-executable", tools / "python", "ask.py", cwd=tmp_path)


def test_ray_gives_the_same_output_however_it_shards(tmp_path, monkeypatch):
    # Otherwise clients swap 127.0.0.1 for the machine's outer address, where this cluster does not listen.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray.cluster_utils

    rows = [{"id": number, "prompt": f"Tell me about {number} " * (number % 5 + 1)} for number in range(24)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\r\n\r\n" for row in rows), encoding="utf-16")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build/python"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")

    def run(workers, shards, batch_size, seed=0):
        flags = ["--workers", workers, "--shards", shards, "--batch-size", batch_size, "--seed", seed]
        files = [ROOT / "tests/fixtures/models/qwen3.5", tmp_path / "in.jsonl", tmp_path / "out.jsonl"]
        limits = ["--max-tokens", 16, "--memory", 10**8]
        output_of(sys.executable, ROOT / "examples/ray/generate.py", *files, *flags, *limits)
        return (tmp_path / "out.jsonl").read_text()

    node = {"num_cpus": 4, "include_dashboard": False, "object_store_memory": 2**28, "node_ip_address": "127.0.0.1"}
    cluster = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=node)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    try:
        alone = run(workers=1, shards=1, batch_size=24)
        assert [json.loads(line)["id"] for line in alone.splitlines()] == list(range(24))
        assert run(workers=3, shards=7, batch_size=2) == alone
        assert run(workers=1, shards=1, batch_size=24, seed=1) != alone
    finally:
        cluster.shutdown()


def test_the_ray_example_names_a_bad_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build/python"))
    (tmp_path / "in.jsonl").write_text('{"id": 1, "prompt": "a"}\r\n\r\n{"id": 2}\r\n')
    command = [sys.executable, ROOT / "examples/ray/generate.py", "model", "in.jsonl", "out.jsonl"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "line 3 is not" in result.stderr


def test_the_kubernetes_manifests_fit_the_schemas():
    report = output_of(
        Path(sys.executable).with_name("kubernetes-validate"), "--strict", ROOT / "deploy/kubernetes.yaml"
    )
    assert report.count(" passed ") == 4


def test_the_dockerfile_is_clean():
    assert output_of(Path(sys.executable).with_name("hadolint"), ROOT / "deploy/Dockerfile") == ""


def test_the_systemd_unit_is_clean(tmp_path):
    if shutil.which("systemd-analyze") is None:
        pytest.skip("systemd is not installed")
    unit = (ROOT / "deploy/lockstep.service").read_text().replace("/usr/local/bin", str(ROOT / "build/bin"))
    (tmp_path / "lockstep.service").write_text(unit)
    assert output_of("systemd-analyze", "verify", tmp_path / "lockstep.service", stderr=subprocess.STDOUT) == ""
