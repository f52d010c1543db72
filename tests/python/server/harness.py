"""Starts servers and talks to them, with nothing between a test and the bytes on the wire."""

import http.client
import itertools
import json
import re
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from conftest import ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
AGENT_TEMPLATE = Path(__file__).with_name("agent.jinja")
REAL_TEMPLATES = ROOT.parent / "shared" / "templates"
# The scripted model takes 10 ms to read the first, in a prompt or in its own reply, and fails on the second.
PAUSE = "\a"
FAULT = "\x15"


def user(text):
    return {"role": "user", "content": text}


def wait_until(condition, seconds=20, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def http_request(path, body, headers=""):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data


def parse_events(text):
    assert text.endswith("\n\n")
    events = []
    for block in text.split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


def first_events(connection, count):
    with connection.makefile("rb") as lines:
        events = (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))
        return list(itertools.islice(events, count))


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @classmethod
    def read(cls, connection):
        raw = http.client.HTTPResponse(connection)
        raw.begin()
        return cls(raw.status, raw.headers, raw.read().decode())

    def json(self):
        return json.loads(self.text)

    def error(self, status):
        assert (self.status, self.headers["Content-Type"]) == (status, "application/json"), self.text
        return self.json()["error"]


class Client:
    def __init__(self, port):
        self.port = port

    def request(self, method, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request(method, path, data, headers or {})
            raw = connection.getresponse()
            return Response(raw.status, raw.headers, raw.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def ask(self, path, body, headers=None):
        """The JSON of a request that must succeed: an object, or the list of its events if it is streamed."""
        response = self.post(path, body, headers)
        assert response.status == 200, response.text
        return parse_events(response.text) if body.get("stream") else response.json()

    @contextmanager
    def connect(self, data=b""):
        with socket.create_connection(("127.0.0.1", self.port), timeout=60) as connection:
            connection.sendall(data)
            yield connection

    def metrics(self, headers=None):
        lines = (line for line in self.get("/metrics", headers).text.splitlines() if not line.startswith("#"))
        return {name.removeprefix("lockstep_"): float(value) for name, value in map(str.split, lines)}

    def wait_for(self, **values):
        wait_until(lambda: values.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(running_sequences=0, waiting_requests=0, cache_pages_used=0, state_slots_used=0)


class Server(Client):
    def __init__(self, command, folder):
        self.folder = folder
        self.log_path = folder / "log.txt"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://"), self.log()
        self.exit_code = 0
        super().__init__(int(self.url.rsplit(":", 1)[1]))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.ask_to_stop()
        try:
            assert self.process.wait(60) == self.exit_code, self.log()[-8000:]
        finally:
            self.process.kill()

    def ask_to_stop(self):
        self.process.terminate()

    def kill(self):
        self.exit_code = -signal.SIGKILL
        self.process.kill()

    def memory_kib(self, kind):
        """VmRSS is what is resident now, and VmHWM the most so far."""
        return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def log(self):
        return self.log_path.read_text()


def spell(text):
    """As a byte-level vocabulary has it."""
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def write_tokenizer(folder, more_pieces=(), controls=()):
    """Nearly every byte is a token, so that a reply is split wherever it can be. Only chance draws `more_pieces`."""
    merges = [("t", "h"), ("th", "e")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    specials = ["<|im_start|>", "<|im_end|>", *controls]
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    pieces += [piece for piece in map(spell, more_pieces) if piece not in pieces + specials + tags]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens(tags)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    return tokenizer


class ScriptedServer(Server):
    """See tests/server/scripted_model.h."""

    def __init__(self, program, folder, template, pieces=(), controls=(), **settings):
        self.tokenizer = write_tokenizer(folder, pieces, controls)
        (folder / "server.json").write_text(json.dumps({"template": template.read_text(), **settings}))
        self.seeds = itertools.count(1_000_000)
        super().__init__([program, folder], folder)

    def ask_to_stop(self):
        self.process.stdin.close()

    def nudge(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def script(self, reply):
        """The seed under which the model says `reply`."""
        seed = next(self.seeds)
        (self.folder / f"{seed}.reply").write_bytes(reply.encode())
        return seed

    def say(self, path, reply, **body):
        return self.ask(path, {**question(path), **body, "seed": self.script(reply)})

    def prompt(self, path, **body):
        """The text that the model reads for this request."""
        seed = self.say(path, "", **body)["seed"]
        return (self.folder / f"{seed}.prompt").read_bytes().decode()


def question(path, text="Hello"):
    """The least request to a route, with thinking on."""
    if path == COMPLETIONS:
        return {"prompt": text, "max_tokens": 30_000}
    if path == MESSAGES:
        return {"messages": [user(text)], "max_tokens": 32_000, "thinking": {"type": "adaptive"}}
    return {"input": text} if path == RESPONSES else {"messages": [user(text)]}
