"""Content parts other than plain strings: what the model reads of them."""

import base64

import pytest

from .harness import CHAT, MESSAGES, question, user
from .replies import CHAT_ROUTES, call_and_result, history

PNG = b"\x89PNG\r\n\x1a\n\0\0"
PDF = b"%PDF-1.4 all of it ASCII"


def file(path, data, media_type):
    encoded = base64.encodebytes(data).decode()
    if path == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return {"type": "document", "title": "notes", "source": source}
    fields = {"filename": "notes", "file_data": f"data:{media_type};base64,{encoded}" if media_type else encoded}
    return {"type": "file", "file": fields} if path == CHAT else {"type": "input_file", **fields}


def image(path):
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    url = "data:image/png;base64,AAAA"
    return (
        {"type": "image_url", "image_url": {"url": url}} if path == CHAT else {"type": "input_image", "image_url": url}
    )


def prompt_with_result(server, path, content, *later, **flags):
    return server.prompt(path, **history(path, user("Look"), *call_and_result(path, content, **flags), *later))


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_the_model_is_told_of_media_in_a_tool_result(server, path):
    parts = [image(path), {"type": "text", "text": "between"}, file(path, PDF, "application/pdf"), file(path, PNG, "")]
    notes = [
        f"[{what} was left out here, because you can read text only.]" for what in ("An image", "A PDF file", "A file")
    ]
    assert "\n".join([notes[0], "between", *notes[1:]]) in prompt_with_result(server, path, parts, user("Go on"))


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_result_may_have_its_image_in_the_next_message(server, path):
    assert "An image was left out" in prompt_with_result(server, path, "Attached.", user([image(path)]))


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_users_own_media_is_refused(server, path):
    for part in (image(path), file(path, PDF, "application/pdf"), file(path, PDF, ""), file(path, PNG, "text/plain")):
        message = server.post(path, {**question(path), **history(path, user([part]))}).error(400)["message"]
        assert "[0].content[0].type" in message
        assert "text only" in message


@pytest.mark.parametrize("path", CHAT_ROUTES)
@pytest.mark.parametrize(
    ("encoding", "media_type"), [("utf-8", "text/plain"), ("utf-8-sig", "application/json"), ("utf-16", "")]
)
def test_a_file_of_text_reaches_the_model(server, path, encoding, media_type):
    text = "Café щ🦊 " * 20
    part = file(path, text.encode(encoding), media_type)
    document = f'<document title="notes">\n{text}\n</document>\n'
    assert document in server.prompt(path, **history(path, user([part])))
    assert document in prompt_with_result(server, path, [part])


def test_anthropics_blocks_of_text_reach_the_model(server):
    words = [{"type": "text", "text": "The words."}]
    for block, tag in [
        ({"type": "document", "source": {"type": "text", "data": "The words."}, "context": "old"}, ' context="old"'),
        ({"type": "document", "source": {"type": "content", "content": words}}, ""),
        ({"type": "search_result", "source": "wiki", "title": "T", "content": words}, ' title="T" source="wiki"'),
    ]:
        document = f"<document{tag}>\nThe words.\n</document>\n"
        assert document in server.prompt(MESSAGES, messages=[user([block])])
        assert document in prompt_with_result(server, MESSAGES, [block])
        cited = {**question(MESSAGES), "messages": [user([{**block, "citations": {"enabled": True}}])]}
        assert "citations.enabled is not supported" in server.post(MESSAGES, cited).error(400)["message"]


def test_the_model_is_told_that_a_tool_failed(server):
    failed = prompt_with_result(server, MESSAGES, "Error: 2")
    assert prompt_with_result(server, MESSAGES, "2", is_error=True) == failed
    assert prompt_with_result(server, MESSAGES, "2", status="failed") == failed
    assert "Error" not in prompt_with_result(server, MESSAGES, "2", is_error=False)


def test_a_history_may_hold_the_work_of_hosted_tools(server):
    hit = {"type": "web_search_result", "title": "Rain", "encrypted_content": "opaque"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
        {"type": "text", "text": "It is wet."},
    ]
    prompt = server.prompt(MESSAGES, messages=[user("Oslo?"), {"role": "assistant", "content": blocks}, user("Thanks")])
    assert prompt.index("<function=web_search>") < prompt.index('"title":"Rain"') < prompt.index("It is wet.")
    assert "opaque" not in prompt


def test_thoughts_and_refusals_in_a_chat_history(server):
    def prompt(**fields):
        return server.prompt(CHAT, messages=[user("Go"), {"role": "assistant", **fields}])

    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]
    assert prompt(content=parts) == prompt(reasoning="Hm.", refusal="No.") == prompt(reasoning="Hm.", content="No.")
