"""Starts `lockstep serve`, and times streamed completions from it."""

import json
import random
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

Figures = dict[str, Any]
END_OF_RESPONSE = b"\r\n0\r\n\r\n"


@dataclass
class Stream:
    """While the clock runs it only keeps bytes and times, so that parsing cannot hold the server back."""

    sent: float
    reads: list[tuple[float, bytes]] = field(default_factory=list)

    def is_complete(self) -> bool:
        return b"".join(data for _, data in self.reads[-len(END_OF_RESPONSE) :]).endswith(END_OF_RESPONSE)

    def tokens(self) -> list[tuple[float, int]]:
        """Each token with its time of arrival."""
        tokens: list[tuple[float, int]] = []
        pending = b""
        for arrived, data in self.reads:
            *lines, pending = (pending + data).split(b"\n")
            for event in (json.loads(line[len("data: ") :]) for line in lines if line.startswith(b"data: {")):
                if "error" in event:
                    sys.exit(f"error: {event['error']['message']}")
                tokens += [(arrived, token) for token in event["choices"][0]["token_ids"]]
        return tokens


def completion_request(index: int, prompt_tokens: int, tokens: int, **fields: Any) -> bytes:
    body = {
        "prompt": random.Random(index).choices(range(256), k=prompt_tokens),
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
        "cache_salt": str(time.monotonic_ns()),  # Every prompt is computed.
        **fields,
    }
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}\r\n"
    return head.encode() + b"\r\n" + data


def run_together(port: int, requests: list[bytes]) -> list[Stream]:
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in requests]
    streams = []
    with selectors.DefaultSelector() as selector:
        for connection, request in zip(connections, requests, strict=True):
            streams.append(Stream(time.perf_counter()))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, streams[-1]))
        while selector.get_map():
            for key, _ in selector.select():
                connection, stream = key.data
                if data := connection.recv(65536):
                    stream.reads.append((time.perf_counter(), data))
                else:
                    selector.unregister(connection)
                    connection.close()
    for stream in streams:
        if not stream.is_complete():
            sys.exit(f"error: a request failed: {b''.join(data for _, data in stream.reads)[-300:]!r}")
    return streams


def decode_rate(arrivals: list[list[float]]) -> float:
    """Tokens a second while every stream is decoding, which is what `lockstep bench -b` times."""
    start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    if end <= start:
        sys.exit("error: a stream ended before the last one began; raise --tokens")
    return sum(start < arrived <= end for times in arrivals for arrived in times) / (end - start)


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    with subprocess.Popen([*command, "--port", "0", "--quiet"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline() if server.stdout else ""
            if not url:
                sys.exit(server.wait())
            yield int(url.rsplit(":", 1)[1])
        finally:
            server.terminate()
