"""deploy/haproxy.cfg in front of two real servers."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack
from http.client import HTTPResponse, IncompleteRead

import pytest
from conftest import ROOT

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client, http_request, user, wait_until


@pytest.fixture
def cluster(start_tiny, tmp_path):
    program = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
    if not program:
        pytest.skip("haproxy is not installed")
    with ExitStack() as stack:
        replicas = {name: stack.enter_context(start_tiny()) for name in ("one", "two")}
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = (ROOT / "deploy/haproxy.cfg").read_text().replace("127.0.0.1:8000", f"fd@{listener.fileno()}")
        config = config.replace(":8001", f":{replicas['one'].port}").replace(":8002", f":{replicas['two'].port}")
        (tmp_path / "haproxy.cfg").write_text(config)
        log = stack.enter_context((tmp_path / "haproxy.log").open("w"))
        command = [program, "-db", "-f", tmp_path / "haproxy.cfg"]
        proxy = stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()], stdout=log))
        stack.callback(proxy.terminate)
        yield Client(listener.getsockname()[1]), replicas


def turns(path, topic):
    """The first two requests of a conversation."""
    system = [{"role": "system", "content": "Rules. " * 20}] if path == CHAT else []
    first = [*system, user([{"type": "text", "text": f"Tell me about {topic}. " * 8}])]
    second = [*first, {"role": "assistant", "content": "Gladly."}, user("More, please.")]
    name, limit = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return [{name: messages, limit: 1} for messages in (first, second)]


def test_a_conversation_stays_on_its_replica(cluster):
    proxy, replicas = cluster
    for path in (CHAT, MESSAGES, RESPONSES):
        responses = [[proxy.post(path, body) for body in turns(path, topic)] for topic in range(16)]
        assert all(first.headers["X-Replica"] == second.headers["X-Replica"] for first, second in responses)
        assert {first.headers["X-Replica"] for first, _ in responses} == replicas.keys()
    assert all(second.json()["usage"]["input_tokens_details"]["cached_tokens"] > 128 for _, second in responses)
    named = [proxy.post(CHAT, turns(CHAT, topic)[0], {"X-Session-Id": "mine"}) for topic in range(16)]
    assert len({response.headers["X-Replica"] for response in named}) == 1


def test_a_reply_cut_off_by_a_kill_is_repeated_exactly_by_the_other_replica(cluster, tmp_path):
    proxy, replicas = cluster
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    with proxy.connect(http_request(COMPLETIONS, {**body, "stream": True})) as connection:
        stream = HTTPResponse(connection)
        stream.begin()
        received = stream.read(20_000)
        lost = stream.headers["X-Replica"]
        replicas[lost].kill()
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            stream.read()
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in received.split(b"\n\n")[:-1]]
    ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    logprobs = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
    assert len(ids) > 20

    repeated = proxy.post(COMPLETIONS, {**body, "seed": chunks[0]["seed"]})
    assert repeated.headers["X-Replica"] != lost
    [choice] = repeated.json()["choices"]
    assert (choice["token_ids"][: len(ids)], choice["logprobs"]["token_logprobs"][: len(ids)]) == (ids, logprobs)
    wait_until(lambda: f"Server replicas/{lost} is DOWN" in (tmp_path / "haproxy.log").read_text())


def test_a_client_that_leaves_the_proxy_stops_the_replica(cluster):
    proxy, replicas = cluster
    with proxy.connect(http_request(COMPLETIONS, {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "n": 64})):
        wait_until(lambda: any(replica.metrics()["running_sequences"] for replica in replicas.values()))
    wait_until(lambda: any(f"{COMPLETIONS} 499" in replica.log() for replica in replicas.values()))
