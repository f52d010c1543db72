"""Image files as Pillow writes them, and the content parts that carry them."""

import base64
import hashlib
import io

import numpy as np
from PIL import Image, ImageOps

from .harness import CHAT, MESSAGES

# See describe_images in tests/server/scripted_server.cc.
SEES = {"controls": ["<|image|>"], "image_token": "<|image|>"}


def noise(width=37, height=23, mode="RGB", seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def described(data):
    """What the scripted model reads if the file is decoded as Pillow shows it, over white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image, mask=image)
    return f"[{shown.width}x{shown.height} {hashlib.sha256(shown.tobytes()).hexdigest()[:12]}]"


def address_part(path, url):
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "url", "url": url}}
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url}


def image_part(path, data, media_type="image/png"):
    encoded = base64.b64encode(data).decode()
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": encoded}}
    return address_part(path, f"data:{media_type};base64,{encoded}")
