"""The choices of a question, sent in each way that eval tools have."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import TINY_MODELS

from .harness import COMPLETIONS

CONTEXT, CHOICE = 700, 12
LM_EVAL = {"max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": True, "seed": 1234}
CHANCE = random.Random(0)
SHARED = CHANCE.choices(range(320), k=CONTEXT)
PROMPTS = [[*SHARED, first, *CHANCE.choices(range(320), k=CHOICE - 1)] for first in range(4)]
KEYS = [{"Authorization": f"Bearer {name}-0123456789abcdef"} for name in ("first", "second")]


@pytest.fixture(scope="module", params=["llama", "mistral", "qwen3.5"], ids=["attention", "window", "recurrent"])
def served(request, start_lockstep):
    keys = [word for key in KEYS for word in ("--api-key", key["Authorization"].split()[1])]
    with start_lockstep(TINY_MODELS / request.param, "--context", 1024, *keys) as running:
        yield running


def scores(server, prompts, salt, key=KEYS[0]):
    """Their logprobs, and how many of their tokens did not come from the cache."""
    response = server.ask(COMPLETIONS, LM_EVAL | {"prompt": prompts, "cache_salt": salt}, key)
    computed = response["usage"]["prompt_tokens"] - response["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [choice["logprobs"] for choice in response["choices"]], computed


@pytest.fixture(scope="module")
def alone(served):
    results = [scores(served, [prompt], f"alone {index}") for index, prompt in enumerate(PROMPTS)]
    assert [computed for _, computed in results] == [CONTEXT + CHOICE] * 4
    return [logprobs for [logprobs], _ in results]


@pytest.mark.parametrize("way", ["in one call", "concurrently", "in turn"])
def test_four_choices_cost_about_one_prompt(served, alone, way):
    calls = [PROMPTS] if way == "in one call" else [[prompt] for prompt in PROMPTS]
    with ThreadPoolExecutor(4 if way == "concurrently" else 1) as pool:
        results = list(pool.map(lambda prompts: scores(served, prompts, way), calls))
    assert [each for logprobs, _ in results for each in logprobs] == alone
    assert sum(computed for _, computed in results) <= CONTEXT + CHOICE + 3 * 65


def test_another_key_reads_none_of_the_scores(served, alone):
    assert scores(served, PROMPTS[:1], "shared") == (alone[:1], CONTEXT + CHOICE)
    assert scores(served, PROMPTS[:1], "shared") == (alone[:1], 1)
    assert scores(served, PROMPTS[:1], "shared", KEYS[1]) == (alone[:1], CONTEXT + CHOICE)
