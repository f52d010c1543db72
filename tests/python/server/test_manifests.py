"""What can be tried of deploy/'s manifests without a cluster, a container or systemd."""

import re

import yaml
from conftest import ROOT, TINY_MODELS

from .harness import COMPLETIONS, Server, wait_until

POD = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]


def test_the_pods_command_answers_its_probes_and_its_scrape_but_wants_a_key(pytestconfig, tmp_path):
    (tmp_path / "keys.txt").write_text("secret\n")
    port = POD["metadata"]["annotations"]["prometheus.io/port"]
    here = {
        "hf:Qwen/Qwen3-8B": TINY_MODELS / "qwen3",
        "--device=cuda": "--device=cpu",
        "--host=0.0.0.0": "--host=127.0.0.1",
        f"--port={port}": "--port=0",
        "--api-key-file=/keys/keys.txt": f"--api-key-file={tmp_path}/keys.txt",
    }
    assert here.keys() <= set(CONTAINER["args"])
    arguments = [here.get(argument, argument) for argument in CONTAINER["args"]]
    with Server([pytestconfig.getoption("server_bin") / "lockstep", *arguments], tmp_path) as server:
        by_address = {"Host": f"10.0.0.7:{port}"}
        wait_until(lambda: server.get(CONTAINER["readinessProbe"]["httpGet"]["path"], by_address).status == 200)
        assert server.get(CONTAINER["livenessProbe"]["httpGet"]["path"], by_address).status == 200
        assert server.metrics(by_address)["ready"] == 1
        assert server.post(COMPLETIONS, {"prompt": "a"}).status == server.get("/v1/models").status == 401


def test_the_cache_and_scratch_files_have_a_writable_disk():
    pod = {entry["name"]: entry.get("value") for entry in CONTAINER["env"]}
    writable = {mount["mountPath"] for mount in CONTAINER["volumeMounts"] if not mount.get("readOnly")}
    assert {pod["HF_HOME"], pod["TMPDIR"]} <= writable
    for name, keyword, disk in [("Dockerfile", "VOLUME ", "{}"), ("lockstep.service", "CacheDirectory=", "%C/{}")]:
        text = (ROOT / "deploy" / name).read_text()
        [folder] = re.findall(rf"^{keyword}(\S+)", text, re.MULTILINE)
        assert re.findall(r"(?:HF_HOME|TMPDIR)=(\S+)", text) == [disk.format(folder)] * 2
