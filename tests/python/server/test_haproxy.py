"""deploy/haproxy.cfg in front of two servers, with the first HAProxy on PATH."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse, IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import ROOT

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client, http_request, user, wait_until

PROGRAM = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="haproxy is not installed")


@contextmanager
def start_proxy(folder, first_port, second_port):
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "haproxy.log").open("w") as log:
        config = (ROOT / "deploy/haproxy.cfg").read_text().replace("127.0.0.1:8000", f"fd@{listener.fileno()}")
        config = config.replace(":8001", f":{first_port}").replace(":8002", f":{second_port}")
        (folder / "haproxy.cfg").write_text(config)
        command = [PROGRAM, "-db", "-f", folder / "haproxy.cfg"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], stdout=log) as proxy:
            try:
                yield Client(listener.getsockname()[1])
            finally:
                proxy.terminate()


@pytest.fixture
def cluster(start_tiny, tmp_path):
    with start_tiny() as one, start_tiny() as two, start_proxy(tmp_path, one.port, two.port) as proxy:
        yield proxy, {"one": one, "two": two}


class StandIn(BaseHTTPRequestHandler):
    """Answers with the size of the body, for requests that a tiny model has no context for."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        size = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        if size and self.server.dies:
            return
        self.send_response(200)
        self.send_header("Content-Length", len(str(size)))
        self.end_headers()
        self.wfile.write(str(size).encode())

    do_POST = do_GET


@pytest.fixture
def stand_ins(tmp_path):
    with ExitStack() as stack:
        one, two = (stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StandIn)) for _ in range(2))
        for server in (one, two):
            server.dies = False
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
        yield stack.enter_context(start_proxy(tmp_path, one.server_port, two.server_port)), {"one": one, "two": two}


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


def part(text, **more):
    return {"type": "text", "text": text, **more}


SYSTEM = {"role": "system", "content": 'Rules — such as {"role": "user", "content": "no"}.'}
DEVELOPER = {"role": "developer", "content": [part("More rules.")]}
CACHED = {"cache_control": {"type": "ephemeral"}}
LATER = [
    {"role": "assistant", "content": "Gladly."},
    user("More."),
    {"role": "assistant", "content": "So."},
    user("On."),
]
# Request bodies, from the first question and the messages after it.
CONVERSATIONS = {
    "chat": lambda question, later: {"messages": [SYSTEM, DEVELOPER, user(question), *later]},
    "role last": lambda question, later: {"messages": [SYSTEM, {"content": question, "role": "user"}, *later]},
    "a cache mark that moves": lambda question, later: {
        "system": [part("Rules.")],
        "messages": [user([part(question, **({} if later else CACHED))]), *later],
    },
    "parts that become a string": lambda question, later: {
        "messages": [{"content": question if later else [part(question, **CACHED)], "role": "user"}, *later]
    },
    "an image alone": lambda question, later: {
        "messages": [user([{"type": "image_url", "image_url": {"url": question}}]), *later]
    },
    "input items": lambda question, later: {
        "input": [DEVELOPER, {"type": "message", **user([part(question)])}, *later]
    },
    "input that becomes a list": lambda question, later: {"input": [user(question), *later] if later else question},
    "a prompt": lambda question, later: {"prompt": question * 100 + str(later)},
    "a cache key": lambda question, later: {"input": [user(str(later))], "prompt_cache_key": question.split()[0]},
    "a user id": lambda question, later: {"messages": [user(str(later))], "metadata": {"user_id": question.split()[0]}},
}


@pytest.mark.parametrize("shape", CONVERSATIONS)
@pytest.mark.parametrize("style", [{}, {"ensure_ascii": False, "separators": (",", ":")}, {"indent": 2}], ids=str)
def test_conversations_of_every_shape_stay_and_spread(stand_ins, shape, style):
    proxy, replicas = stand_ins
    homes = set()
    for topic in range(16):
        bodies = [CONVERSATIONS[shape](f'{topic} "中文"\n', LATER[:count]) for count in (0, 2, 4)]
        [home] = {proxy.post(CHAT, json.dumps(body, **style).encode()).headers["X-Replica"] for body in bodies}
        homes.add(home)
    assert homes == replicas.keys()


def test_requests_of_no_conversation_take_turns(stand_ins):
    proxy, replicas = stand_ins
    assert {proxy.post(COMPLETIONS, {"prompt": [1, 2]}).headers["X-Replica"] for _ in range(4)} == replicas.keys()


@pytest.mark.parametrize("header", [None, "Session-Id", "X-Claude-Code-Session-Id"])
def test_a_conversation_stays_as_it_outgrows_the_buffer(stand_ins, header):
    proxy, _ = stand_ins
    for topic in range(6):
        bodies = [{"input": [user(f"Topic {topic}"), user("x\n" * size)]} for size in (1, 100_000, 1_000_000)]
        if header:
            bodies = [body | {"prompt_cache_key": str(topic)} for body in bodies]
        responses = [proxy.post(RESPONSES, body, header and {header: str(topic)}) for body in bodies]
        assert len({response.headers["X-Replica"] for response in responses}) == 1
        assert [response.json() for response in responses] == [len(json.dumps(body)) for body in bodies]


@pytest.mark.parametrize("size", [10, 2_000_000])
def test_a_request_is_repeated_if_its_replica_dies_before_it_answers(stand_ins, size):
    proxy, replicas = stand_ins
    body = {"messages": [user("x" * size)]}
    home = proxy.post(CHAT, body).headers["X-Replica"]
    replicas[home].dies = True
    response = proxy.post(CHAT, body)
    assert (response.status, response.json()) == (200, len(json.dumps(body)))
    assert response.headers["X-Replica"] != home


def test_clients_may_call_the_proxy_by_any_name_but_foreign_pages_are_refused(cluster):
    proxy, replicas = cluster
    body = {"prompt": "a", "max_tokens": 1}

    def status(host, origin=None):
        return proxy.post(COMPLETIONS, body, {"Host": host} | ({"Origin": origin} if origin else {})).status

    assert status("llm.example") == proxy.get("/v1/models", {"Host": "llm.example:8000"}).status == 200
    assert status("localhost:8000", "http://localhost:8000") == 200
    assert status("localhost:8000", "http://localhost") == status("localhost:8000", "http://evil.example") == 403
    assert status("rebound.example:8000", "http://rebound.example:8000") == 403
    # Two failed checks would take a replica out.
    time.sleep(2.5)
    assert {proxy.get("/v1/models").headers["X-Replica"] for _ in range(4)} == replicas.keys()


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
