"""A Hugging Face hub on loopback, with switches for the ways that real ones misbehave."""

import hashlib
import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "owner/model"
PAGE_SIZE = 3
Request = namedtuple("Request", "path range authorization")


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def checksum(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, files, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.requests = []
        self.token = None  # required, if set
        self.storage = None  # another hub that files redirect to
        self.honours_range = True
        self.corrupts = False
        self.stall_at = None  # a large file pauses at this byte until `proceed` is set
        self.drop_after = None  # every answer breaks off after this many bytes
        self.failures = []  # (path's end, status, headers) for the next such requests; status None hangs up
        self.max_answer = None  # the real hub refuses to send more than 50 GB at once
        self.gathering = None  # a threading.Barrier at which answers for large files wait for each other
        self.served = 0  # bytes of large files
        self.proceed = threading.Event()
        self.edit_entry = lambda entry: entry
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.proceed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients on purpose."""

    @property
    def commit(self):
        return hashlib.sha1(repr([checksum(*file) for file in self.files.items()]).encode()).hexdigest()

    def downloads(self):
        return [request.path.split("/", 5)[5] for request in self.requests if "/resolve/" in request.path]

    def entry(self, name):
        content = self.files[name]
        entry = {"type": "file", "path": name, "size": len(content), "oid": checksum("", content)}
        if is_large(name):
            entry["lfs"] = {"oid": checksum(name, content), "size": len(content), "pointerSize": 130}
        return self.edit_entry(entry)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def start(self, status, size=0, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": size, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_json(self, value, headers=()):
        body = json.dumps(value).encode()
        self.start(200, len(body), headers)
        self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        address = urlsplit(self.path)
        path = unquote(address.path)
        hub.requests.append(Request(path, self.headers["Range"], self.headers["Authorization"]))
        if failure := next((failure for failure in hub.failures if path.endswith(failure[0])), None):
            hub.failures.remove(failure)
            if failure[1]:
                self.start(failure[1], headers=failure[2])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.start(401, headers={"X-Error-Code": "GatedRepo"})
        elif path in [f"/api/models/{REPOSITORY}/revision/{revision}" for revision in ("main", hub.commit)]:
            self.send_json({"id": REPOSITORY, "sha": hub.commit})
        elif path.startswith(f"/api/models/{REPOSITORY}/revision/"):
            self.start(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            self.send_listing(path, int(parse_qs(address.query).get("cursor", [0])[0]))
        elif path.startswith(f"/{REPOSITORY}/resolve/") and hub.storage:
            self.start(302, headers={"Location": hub.storage.url + address.path})
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            self.send_file(path.split("/", 5)[5])
        else:
            self.start(401, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_listing(self, path, first):
        hub = self.server
        end = first + PAGE_SIZE
        link = {"Link": f'<{hub.url}{path}?cursor={end}>; rel="next"'} if end < len(hub.files) else {}
        self.send_json([hub.entry(name) for name in list(hub.files)[first:end]], link)

    def send_file(self, name):
        hub = self.server
        content = hub.files[name]
        headers = {"ETag": f'"{checksum(name, content)}"', "X-Repo-Commit": hub.commit}
        if hub.corrupts and is_large(name):
            content = content[:-1] + bytes([content[-1] ^ 1])
        offset, end = 0, len(content)
        is_partial = self.headers["Range"] and hub.honours_range
        if is_partial:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            offset, end = int(first), min(int(last or end) + 1, end)
            headers["Content-Range"] = f"bytes {offset}-{end - 1}/{len(content)}"
        if hub.max_answer and end - offset > hub.max_answer:
            return self.start(400)
        if hub.gathering and is_large(name):
            hub.gathering.wait()
        self.start(206 if is_partial else 200, end - offset, headers)
        if self.command == "HEAD":
            return
        hub.served += is_large(name) * (end - offset)
        if hub.stall_at and is_large(name) and offset <= hub.stall_at < end:
            self.wfile.write(content[offset : hub.stall_at])
            offset = hub.stall_at
            hub.proceed.wait()
        self.wfile.write(content[offset:end][: hub.drop_after])
