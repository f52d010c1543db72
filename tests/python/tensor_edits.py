"""Reads and edits safetensors files by hand, because NumPy has neither BF16 nor FP8. The GPU tests use it, so it needs
the standard library alone."""

import json
import struct

BF16_NAN = b"\xc0\x7f"


def read_header(path):
    """Each tensor's type, its shape, and where its bytes begin and end in the file."""
    with open(path, "rb") as file:
        [size] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], *(8 + size + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }


def read_tensors(path):
    content = path.read_bytes()
    return {name: (dtype, shape, content[begin:end]) for name, (dtype, shape, begin, end) in read_header(path).items()}


def write_tensors(path, tensors):
    header, body = {}, bytearray()
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def overwrite(folder, at, data):
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(at)
        file.write(data)


def break_embedding(folder, token):
    [(_, (_, width), begin, _)] = [
        place
        for name, place in read_header(folder / "model.safetensors").items()
        if "model.embed_tokens" in name or "language_model.embed_tokens" in name
    ]
    overwrite(folder, begin + 2 * width * token, BF16_NAN)
