"""What the methods of LLM return."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lockstep import _native
from lockstep.sampling import SamplingParams


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the likeliest that were asked for
    decoded_token: str


@dataclass(frozen=True)
class ToolCall:
    index: int
    name: str  # in a stream, only a call's first piece has it
    arguments: str  # JSON text


@dataclass
class CompletionOutput:
    index: int  # of the choice
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    token_logprobs: list[float]
    logprobs: list[dict[int, Logprob]] | None  # with SamplingParams.logprobs
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None while a stream goes on
    stop_reason: str | None  # the stop string that ended the reply

    @property
    def cumulative_logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass
class StreamOutput(CompletionOutput):
    """What one choice has added since its previous piece."""

    prompt_index: int


@dataclass
class RequestOutput:
    prompt: str | None  # None for token ids and conversations
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # with SamplingParams.prompt_logprobs
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    seed: int


@dataclass
class Score:
    token_ids: list[int]
    logprobs: list[float | None]  # the first is None

    @property
    def perplexity(self) -> float:
        """NaN for a single token."""
        scored = [logprob for logprob in self.logprobs if logprob is not None]
        return math.exp(-math.fsum(scored) / len(scored)) if scored else math.nan


Decode = Callable[[int], str]


def read_logprobs(token: _native.Token, count: int, decode: Decode) -> dict[int, Logprob]:
    best = token.top[: min(count, token.top_count)]
    entries = {token.id: Logprob(token.logprob, None, decode(token.id))}
    entries.update({entry.id: Logprob(entry.logprob, rank, decode(entry.id)) for rank, entry in enumerate(best, 1)})
    return entries


def read_output(output: _native.Output, params: SamplingParams, decode: Decode) -> CompletionOutput:
    tokens = output.tokens[: output.token_count]
    calls = output.tool_calls[: output.tool_call_count]
    count = params.logprobs
    return CompletionOutput(
        index=output.choice,
        text=str(output.text),
        reasoning=str(output.reasoning),
        tool_calls=[ToolCall(call.index, str(call.name), str(call.arguments)) for call in calls],
        token_ids=[token.id for token in tokens],
        token_logprobs=[token.logprob for token in tokens],
        logprobs=None if count is None else [read_logprobs(token, count, decode) for token in tokens],
        finish_reason=str(output.finish_reason) or None,
        stop_reason=str(output.stop_string) or None,
    )


def read_result(result: _native.Result, prompt: str | None, params: SamplingParams, decode: Decode) -> RequestOutput:
    tokens = result.prompt[: result.prompt_count]
    count = params.prompt_logprobs
    return RequestOutput(
        prompt=prompt,
        prompt_token_ids=[token.id for token in tokens],
        prompt_logprobs=None if count is None else [None, *(read_logprobs(each, count, decode) for each in tokens[1:])],
        outputs=[read_output(output, params, decode) for output in result.outputs[: result.output_count]],
        num_cached_tokens=result.cached_tokens,
        seed=result.seed,
    )


def read_score(result: _native.Result) -> Score:
    tokens = result.prompt[: result.prompt_count]
    return Score([token.id for token in tokens], [None, *(token.logprob for token in tokens[1:])])
