"""Memory and time stay in proportion to the request."""

import re

import pytest

from .harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, question, user
from .replies import ROUTES

pytestmark = pytest.mark.resources

MEGABYTES = 16
SHAPES = {"word": "Z", "words": "a b ", "spaces": " ", "control": "<|im_start|>", "accents": "e\u0301"}


def text_of(shape):
    return "a" + SHAPES[shape] * (MEGABYTES * 10**6 // len(SHAPES[shape].encode("unicode_escape"))) + "a"


@pytest.fixture
def fresh(start_scripted):
    with start_scripted(context=8192) as running:
        running.at_start = running.memory_kib("VmHWM")
        yield running


def growth(server):
    return (server.memory_kib("VmHWM") - server.at_start) / 1000


def tokens_counted(path, response):
    """What a refusal says that the prompt has at least."""
    error = response.error(400)
    if path == MESSAGES:
        return int(re.match(r"prompt is too long: (\d+) tokens > 8192 maximum, and more", error["message"])[1])
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length is 8192 tokens" in error["message"]
    return int(re.search(r"at least (\d+) tokens", error["message"])[1])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("path", ROUTES)
def test_a_huge_prompt_is_refused_after_its_start_alone_is_tokenized(fresh, path, shape):
    assert 8192 < tokens_counted(path, fresh.post(path, question(path, text_of(shape)))) < 70_000
    assert growth(fresh) < 8 * MEGABYTES


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_so_is_a_huge_number_of_messages(fresh, path):
    messages = [user("x" * 100), {"role": "assistant", "content": "y" * 100}] * 40_000 + [user("z")]
    assert 8192 < tokens_counted(path, fresh.post(path, {"messages": messages, "max_tokens": 1})) < 70_000


@pytest.mark.parametrize("shape", ["word", "words", "control"])
def test_counting_takes_every_token_and_little_memory(fresh, shape):
    def count(text):
        return fresh.ask(f"{MESSAGES}/count_tokens", {"messages": [user(text)]})["input_tokens"]

    text = text_of(shape)
    assert count(text) - count("aa") == len(text) - 2
    assert growth(fresh) < 20 * MEGABYTES


def test_choices_share_their_stop_strings(fresh):
    stops = [f"{index:04}" * 256 for index in range(64)]
    answer = fresh.ask(COMPLETIONS, {"prompt": [[5]] * 2048, "max_tokens": 1, "stop": stops})
    assert len(answer["choices"]) == 2048
    assert growth(fresh) < 60


def test_prompts_share_their_logit_biases(fresh):
    # The vocabulary is small, so each id is spelt in several ways.
    biases = {"0" * (index // 256) + str(index % 256): 1 for index in range(4096)}
    answer = fresh.ask(COMPLETIONS, {"prompt": [[5]] * 2048, "max_tokens": 1, "logit_bias": biases})
    assert len(answer["choices"]) == 2048
    assert growth(fresh) < 50


def test_skipped_tools_do_not_flood_the_log(fresh):
    items = [{"type": "additional_tools", "tools": [{"type": "web_search"}] * 1000}] * 10
    fresh.say(RESPONSES, "", input=[*items, user("Hi")])
    assert fresh.log().count("skipping") == 16


def test_the_limit_on_a_list_holds_for_the_messages_inside_others(fresh):
    body = {"messages": [user([{"type": "tool_result"}] * 60_000)] * 2}
    assert "more than 100000 messages" in fresh.post(MESSAGES, body).error(400)["message"]
