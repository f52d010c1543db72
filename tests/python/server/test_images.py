"""Images from a request's bytes to the model's pixels. A text with a digest stands in for the vision tower."""

import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import ExifTags, Image

from .harness import CHAT, MESSAGES, REAL_TEMPLATES, RESPONSES, question, user
from .pictures import SEES, address_part, described, image_part, noise, saved
from .replies import CHAT_ROUTES, call_and_result, history

FIRST, SECOND = saved(noise(seed=1)), saved(noise(seed=2))


@pytest.fixture(scope="module")
def seeing(start_scripted):
    with start_scripted(**SEES) as running:
        yield running


def text(words):
    return {"type": "text", "text": words}


def prompt_of(server, *parts, path=CHAT):
    return server.prompt(path, **history(path, user(list(parts))))


def refusal(server, *parts, path=CHAT):
    return server.post(path, {**question(path), **history(path, user(list(parts)))}).error(400)["message"]


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_images_stand_where_the_user_put_them(seeing, path):
    parts = [text("a"), image_part(path, FIRST), image_part(path, SECOND, "image/jpeg"), text("b <|image|> \ufdd2")]
    assert f"a{described(FIRST)}{described(SECOND)}b <|image|> \ufdd2" in prompt_of(seeing, *parts, path=path)


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_tools_result_may_have_images(seeing, path):
    gif = image_part(path, saved(noise(), "GIF"), "image/gif")
    result = call_and_result(path, [text("shot:"), image_part(path, SECOND), gif])
    prompt = seeing.prompt(path, **history(path, user([image_part(path, FIRST)]), *result))
    assert prompt.index(described(FIRST)) < prompt.index(f"<tool_response>\nshot:{described(SECOND)}\n[An image was")


def test_a_published_template_frames_each_image(start_scripted):
    controls = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    with start_scripted(REAL_TEMPLATES / "Qwen3.5-4B.jinja", controls=controls, image_token=controls[1]) as server:
        messages = [user([image_part(CHAT, FIRST), text("Look")]), *call_and_result(CHAT, [image_part(CHAT, SECOND)])]
        prompt = server.prompt(CHAT, messages=messages)
    assert f"user\n<|vision_start|>{described(FIRST)}<|vision_end|>Look<|im_end|>" in prompt
    assert f"<tool_response>\n<|vision_start|>{described(SECOND)}<|vision_end|>\n</tool_response>" in prompt


def test_templates_that_want_parts_or_drop_a_results_images(start_scripted, tmp_path):
    template = tmp_path / "parts.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
        "{% elif part.type == 'image' and m.role == 'user' %}<|image|>{% endif %}{% endfor %}\n{% endfor %}"
        "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}"
    )
    with start_scripted(template, **SEES) as server:
        prompt = server.prompt(CHAT, messages=[user("Go"), *call_and_result(CHAT, [image_part(CHAT, FIRST)])])
    assert prompt.startswith("user:Go") and f"tool:{described(FIRST)}" in prompt


def test_a_template_for_text_alone_refuses_an_image(start_scripted, tmp_path):
    (tmp_path / "text.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with start_scripted(tmp_path / "text.jinja", **SEES) as server:
        assert "no place for an image" in refusal(server, image_part(CHAT, FIRST))


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "camera", orientation
    exif.endian = "<" if orientation % 2 else ">"
    return exif


FILES = {
    **{f"png {mode}": saved(noise(mode=mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    "png with a clear colour": saved(noise(mode="P"), transparency=bytes(range(256))),
    "png turned": saved(noise(), exif=turned(6)),
    **{f"jpeg {mode}": saved(noise(mode=mode), "JPEG") for mode in ("L", "RGB", "CMYK")},
    "jpeg progressive": saved(noise(), "JPEG", progressive=True),
    "jpeg with bytes after its end": saved(noise(), "JPEG") + b"a video follows",
    **{f"jpeg turned {way}": saved(noise(), "JPEG", exif=turned(way)) for way in range(1, 10)},
    "webp lossy": saved(noise(), "WEBP"),
    "webp with alpha": saved(noise(mode="RGBA"), "WEBP", lossless=True),
    "webp turned": saved(noise(), "WEBP", lossless=True, exif=turned(8)),
    "webp animated": saved(noise(), "WEBP", lossless=True, save_all=True, append_images=[noise(seed=1)]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_decoded_as_pillow_shows_it(seeing, name):
    assert described(FILES[name]) in prompt_of(seeing, image_part(CHAT, FILES[name]))


def test_sixteen_bits_keep_their_brightness(seeing):
    grey = noise(mode="L")
    deep = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert described(saved(grey)) in prompt_of(seeing, image_part(CHAT, deep))


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FIRST[24:29]
    return FIRST[:12] + header + struct.pack(">I", zlib.crc32(header)) + FIRST[33:]


@pytest.mark.parametrize("path", CHAT_ROUTES)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FIRST[:-40], "broken PNG"),
        (FILES["jpeg RGB"][:-200], "broken JPEG"),
        (FILES["webp lossy"][:-40], "broken WebP"),
        (saved(noise(), "GIF"), "not a PNG, JPEG or WebP"),
        (b"", "not a PNG, JPEG or WebP"),
        (png_that_claims(100_000, 100_000), "100000 x 100000 pixels"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_named(seeing, path, data, cause):
    message = refusal(seeing, image_part(path, FIRST), image_part(path, data), path=path)
    assert "[0].content[1]" in message and cause in message


def test_limits_hold_for_a_whole_request(seeing):
    dot = image_part(CHAT, saved(noise(1, 1)))
    assert prompt_of(seeing, *[dot] * 256).count("[1x1 ") == 256
    assert "content[256] is beyond the limit of 256 images" in refusal(seeing, *[dot] * 257)
    # Decoding would find that the rest of each file is missing.
    assert "broken PNG" in refusal(seeing, image_part(CHAT, png_that_claims(8000, 8000)))
    assert "the limit is 64 million" in refusal(seeing, image_part(CHAT, png_that_claims(8000, 8001)))


def test_only_users_and_tools_show_images(seeing):
    messages = [{"role": "system", "content": [image_part(CHAT, FIRST)]}, user("Hello")]
    assert "messages[0] has an image" in seeing.post(CHAT, {"messages": messages}).error(400)["message"]


def test_counts_include_images(seeing):
    for path, route in [(MESSAGES, "/count_tokens"), (RESPONSES, "/input_tokens")]:
        body = {**question(path), **history(path, user([image_part(path, FIRST)]))}
        assert seeing.ask(path + route, body)["input_tokens"] == len(
            seeing.tokenizer.encode(seeing.prompt(path, **body))
        )


def test_the_model_list_says_who_sees(seeing, server):
    modalities = [one.get("/v1/models").json()["data"][0]["input_modalities"] for one in (seeing, server)]
    assert modalities == [["text", "image"], ["text"]]


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append((self.path, self.headers["Authorization"]))
            self.send_response({"/a.png": 200, "/away": 302}.get(self.path, 404))
            if self.path == "/away":
                self.send_header("Location", f"http://localhost:{self.server.server_port}/a.png")
            self.end_headers()
            self.wfile.write(FIRST)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.host = [], f"127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_by_default_no_address_is_followed(seeing, site, tmp_path, path):
    (tmp_path / "a.png").write_bytes(FIRST)
    assert "--image-host" in refusal(seeing, address_part(path, f"http://{site.host}/a.png"), path=path)
    for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        assert "--image-folder" in refusal(seeing, address_part(path, url), path=path)
    assert site.seen == []


def test_only_the_operators_hosts_are_asked(start_scripted, site, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("HF_ENDPOINT", f"http://{site.host}")
    with start_scripted(**SEES, image_hosts=[site.host]) as server:
        assert described(FIRST) in prompt_of(server, address_part(CHAT, f"http://{site.host}/a.png"))
        assert "status 404" in refusal(server, address_part(CHAT, f"http://{site.host}/b.png"))
        for url in (f"http://{site.host}/away", f"http://{site.host}@localhost:{site.server_port}/a.png"):
            assert "--image-host" in refusal(server, address_part(CHAT, url))
    assert site.seen == [("/a.png", None), ("/b.png", None), ("/away", None)]


def test_only_the_operators_folder_is_read(start_scripted, tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    (folder / "my shot.png").write_bytes(FIRST)
    (tmp_path / "private.png").write_bytes(SECOND)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    with start_scripted(**SEES, image_folder=str(folder)) as server:
        for url in ("my shot.png", (folder / "my shot.png").as_uri()):
            assert described(FIRST) in prompt_of(server, address_part(CHAT, url))
        for url in ("../private.png", "link.png", str(tmp_path / "private.png"), "absent.png", "."):
            assert f"there is no file {json.dumps(url)}" in refusal(server, address_part(CHAT, url))
