"""Turns the images that a program holds into the data URLs that a request can carry."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# vLLM's and transformers' names for a part's image.
IMAGE_KEYS = ("image_pil", "image", "path")


def file_bytes(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, os.PathLike):
        return Path(image).read_bytes()
    if not hasattr(image, "getexif"):
        raise TypeError(f"an image is a Pillow image, a pathlib.Path, bytes or a data URL, not {type(image).__name__}")
    saved = io.BytesIO()
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(saved, "PNG", compress_level=1)
    return saved.getvalue()


def inline_part(part: Any) -> Any:
    """A string stays an address, so that the text of a data set never has a file read."""
    key = next((key for key in IMAGE_KEYS if key in part), None) if isinstance(part, Mapping) else None
    if key is None:
        return part
    image = part[key]
    url = image if isinstance(image, str) else "data:;base64," + base64.b64encode(file_bytes(image)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def inline_images(message: Any) -> Any:
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    return {**message, "content": [inline_part(part) for part in message["content"]]}
