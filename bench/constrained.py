"""What schemas and penalties cost a server's other streams."""

import argparse
import json
import random
import socket
import statistics
import string
import sys
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streams import Figures, completion_request, decode_rate, run_together

# A twin is apt to repeat one token, and so one mask. A high temperature makes it wander, and costs no time.
SAMPLED = {"temperature": 100, "top_k": 20}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.5}
SHORTEST_ORDER = 16  # tokens, whatever the vocabulary


def record(**properties: Figures) -> Figures:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def endless(items: Figures, count: int) -> Figures:
    return {"type": "array", "items": items, "minItems": count}


def orders(tokens: int) -> Figures:
    """What an extraction pipeline asks for. Its values are short, so the mask changes every few tokens."""
    order = record(
        id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{6}$"},
        status={"enum": ["pending", "paid", "shipped", "returned"]},
        customer=record(name={"type": "string", "maxLength": 20}, is_member={"type": "boolean"}),
        quantity={"type": "integer", "minimum": 1, "maximum": 500},
        tags={"type": "array", "items": {"type": "string", "maxLength": 8}, "maxItems": 3},
    )
    return record(orders=endless(order, tokens // SHORTEST_ORDER + 1))


def slowest_schemas() -> dict[str, Figures]:
    """Each is repeated in an array, which brings the reply back to its slowest mask again and again."""
    letters = random.Random(0)
    values = [{"a": number, "b": "".join(letters.choices(string.ascii_lowercase, k=3))} for number in range(5000)]
    objects = [{"type": "object", "properties": {f"p{number}": {"type": "integer"}}} for number in range(1000)]
    return {
        "enum of 5,000 objects": endless({"enum": values}, 100),
        "anyOf of 1,000 objects": endless({"anyOf": objects}, 100),
        "long bounded pattern": endless({"type": "string", "pattern": "^[^/]{1,500}$"}, 100),
    }


def with_schema(schema: Figures) -> Figures:
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"response_format": response_format, "ignore_eos": False}


def late_masks(port: int) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as page:
        return next(int(line.split()[1]) for line in page if line.startswith(b"lockstep_late_masks_total "))


def timed_rate(port: int, fields: list[Figures], options: argparse.Namespace) -> float:
    """The decode rate of one stream for each set of fields."""
    requests = [
        completion_request(index, options.prompt_tokens, options.tokens, seed=index, **SAMPLED, **own)
        for index, own in enumerate(fields)
    ]
    replies = [stream.tokens() for stream in run_together(port, requests)]
    if any(len(reply) < options.tokens for reply in replies):
        sys.exit("error: a reply completed its schema early")
    return decode_rate([[arrived for arrived, _ in reply] for reply in replies])


def mixed_load(port: int, streams: int, options: argparse.Namespace) -> Figures:
    """An eighth of the streams have a schema, and another eighth have penalties. The loads take turns."""
    each = max(1, streams // 8)
    plain: list[Figures] = [{}] * streams
    mixed = ([with_schema(orders(options.tokens))] * each + [PENALTIES] * each + plain)[:streams]
    rounds = [(timed_rate(port, plain, options), timed_rate(port, mixed, options)) for _ in range(1 + options.rounds)]
    plain_rate, mixed_rate = (statistics.median(rates) for rates in zip(*rounds[1:], strict=True))
    return {
        "streams": streams,
        "with_schema": each,
        "with_penalties": min(each, streams - each),
        "plain_decode_tok_s": round(plain_rate, 1),
        "mixed_decode_tok_s": round(mixed_rate, 1),
        "mixed_share_of_plain": round(mixed_rate / plain_rate, 3),
        "late_share_of_masks": round(late_masks(port) / (len(rounds) * each * options.tokens), 4),
    }


@contextmanager
def neighbour(port: int, fields: Figures, options: argparse.Namespace) -> Iterator[None]:
    """Keeps one request running, from the compiling of its schema on, and drops it at the end."""
    connections: list[socket.socket] = []
    refusals: list[bytes] = []
    stopping = threading.Event()

    def keep_asking() -> None:
        while not stopping.is_set() and not refusals:
            with socket.create_connection(("127.0.0.1", port)) as connection, suppress(OSError):
                connections.append(connection)
                connection.sendall(completion_request(0, 1, options.tokens, seed=len(connections), **SAMPLED, **fields))
                while not stopping.is_set() and (data := connection.recv(65536)):
                    if b'{"error"' in data:
                        refusals.append(data)

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        thread.join()
    if refusals:
        sys.exit(f"error: the schema was refused: {refusals[0][-300:]!r}")


def isolation(port: int, options: argparse.Namespace) -> Figures:
    """One plain stream, alone and then beside each schema. On the CPU, leave a core free with --threads."""
    schemas = {path.name: json.loads(path.read_bytes()) for path in options.beside} or slowest_schemas()
    timed_rate(port, [{}], options)
    alone = [timed_rate(port, [{}], options) for _ in range(options.rounds)]
    beside = {}
    # Any neighbour costs its row in the batch, which the plain one shows.
    neighbours: dict[str, Figures] = {"no schema": {}}
    neighbours |= {name: with_schema(schema) for name, schema in schemas.items()}
    for name, fields in neighbours.items():
        with neighbour(port, fields, options):
            beside[name] = statistics.median(timed_rate(port, [{}], options) for _ in range(options.rounds))
    rate = statistics.median(alone)
    return {
        "alone_decode_tok_s": round(rate, 1),
        "share_of_alone": {name: round(slowed / rate, 3) for name, slowed in beside.items()},
        "late_masks": late_masks(port),
    }
