"""Changes the bytes of a safetensors model in place."""

import json
import struct

BF16_NAN = b"\xc0\x7f"


def tensors_of(folder):
    """Each tensor's shape, and where its bytes begin and end in the file."""
    with open(folder / "model.safetensors", "rb") as file:
        [size] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {name: (entry["shape"], *(8 + size + at for at in entry["data_offsets"])) for name, entry in header.items()}


def overwrite(folder, at, data):
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(at)
        file.write(data)


def break_embedding(folder, token):
    [((_, width), begin, _)] = [
        place
        for name, place in tensors_of(folder).items()
        if "model.embed_tokens" in name or "language_model.embed_tokens" in name
    ]
    overwrite(folder, begin + 2 * width * token, BF16_NAN)
