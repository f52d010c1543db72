"""Request bodies with a Content-Encoding."""

import gzip
import json
import zlib

import pytest

from .harness import MESSAGES, Response, http_request, question

GZIP = {"Content-Encoding": "gzip"}
BODY = json.dumps({"prompt": "héllo " * 40_000}).encode()


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("gzip", gzip.compress(BODY)),
        ("X-GZip", gzip.compress(BODY[:99]) + gzip.compress(BODY[99:])),
        ("deflate", zlib.compress(BODY)),
        ("identity", BODY),
    ],
    ids=["gzip", "members", "deflate", "identity"],
)
def test_a_compressed_body_reads_like_a_plain_one(server, encoding, data):
    assert (
        server.post("/tokenize", data, {"Content-Encoding": encoding}).json() == server.post("/tokenize", BODY).json()
    )


def test_a_compressed_body_may_come_in_chunks(server):
    data = gzip.compress(BODY)
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (data[:5], data[5:], b""))
    head = b"POST /tokenize HTTP/1.1\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
    with server.connect(head + chunks) as connection:
        assert Response.read(connection).json() == server.post("/tokenize", BODY).json()


@pytest.mark.parametrize(
    "data",
    [b"", BODY, gzip.compress(BODY)[:-1], gzip.compress(BODY)[:-8] + bytes(8), gzip.compress(BODY) + b"more"],
    ids=["empty", "plain", "cut", "checksum", "trailing"],
)
def test_a_damaged_body_is_refused(server, data):
    assert "Content-Encoding" in server.post("/tokenize", data, GZIP).error(400)["message"]


@pytest.mark.parametrize("header", ["Content-Encoding: br", "Content-Encoding: zstd", "Content-Encoding: gzip, gzip"])
def test_another_encoding_is_refused_before_its_body_is_read(server, header):
    with server.connect(http_request(MESSAGES, question(MESSAGES), header + "\r\n")[:-1]) as connection:
        response = Response.read(connection)
    assert "Content-Encoding" in response.error(415)["message"]
    assert response.headers["Accept-Encoding"] == "gzip, deflate"


def test_the_limits_apply_to_the_inflated_body(start_scripted):
    def post(server, size):
        return server.post("/tokenize", gzip.compress(b'{"prompt":"a"}'.ljust(size)), GZIP)

    with start_scripted(body_bytes=100_000) as server:
        assert post(server, 100_000).status == 200
        assert "100000 bytes" in post(server, 100_001).error(413)["message"]
    with start_scripted(all_bodies_bytes=50_000) as server:
        assert "50000 bytes" in post(server, 60_000).error(429)["message"]
