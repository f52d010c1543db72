"""What the methods of LLM return."""

import ctypes
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from lockstep import _native
from lockstep.prompts import Request


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # from 1
    decoded_token: str


@dataclass(frozen=True)
class ToolCall:
    index: int
    name: str  # in a stream, only a call's first piece has it
    arguments: str  # JSON text


@dataclass(frozen=True)
class SamplingMask:
    token_ids: list[list[int]]  # for each token, those that it was drawn from


@dataclass(frozen=True)
class WeightVersionSpan:
    """The tokens of a reply from `start` up to `end`, and the weights that wrote them."""

    version: str
    start: int
    end: int
    fingerprint: str


@dataclass
class CompletionOutput:
    index: int  # of the choice
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    token_logprobs: list[float]
    logprobs: list[dict[int, Logprob]] | None  # with SamplingParams.logprobs
    finish_reason: str | None  # "stop", "length", "tool_calls" or "abort"; None while a stream goes on
    stop_reason: str | int | None  # the stop string or the one of stop_token_ids that ended the reply
    # With enable_return_routed_experts, once the choice has ended: a NumPy array of [tokens - 1, layers, experts used].
    routed_experts: Any = field(default=None, kw_only=True, compare=False)
    sampling_mask: SamplingMask | None = field(default=None, kw_only=True)  # with return_sampling_mask
    # Once the choice has ended.
    weight_versions: list[WeightVersionSpan] | None = field(default=None, kw_only=True, compare=False)
    lora_request: Any = field(default=None, kw_only=True, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def cumulative_logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass
class StreamOutput(CompletionOutput):
    """What one choice has added since its previous piece."""

    prompt_index: int


@dataclass
class RequestOutput:
    prompt: str | None  # None for token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # with SamplingParams.prompt_logprobs
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    seed: int
    request_id: str = field(default="", compare=False)
    finished: bool = True
    lora_request: Any = field(default=None, compare=False)
    metrics: None = None


@dataclass
class Score:
    token_ids: list[int]
    logprobs: list[float | None]  # the first is None

    @property
    def perplexity(self) -> float:
        """NaN for a single token."""
        scored = [logprob for logprob in self.logprobs if logprob is not None]
        return math.exp(-math.fsum(scored) / len(scored)) if scored else math.nan


def read_logprobs(token: _native.Token, rank: int, model: _native.Model) -> dict[int, Logprob]:
    """The chosen token comes first."""
    entries = {token.id: Logprob(token.logprob, rank, model.token_text(token.id))}
    for place, entry in enumerate(token.top[: token.top_count], 1):
        entries[entry.id] = Logprob(entry.logprob, place, model.token_text(entry.id))
    return entries


def read_routed_experts(details: _native.Details) -> Any:
    if details.routed_layers == 0:
        return None
    import numpy  # only this output needs it

    shape = (details.routed_tokens, details.routed_layers, details.routed_per_layer)
    experts = numpy.frombuffer(ctypes.string_at(details.routed_experts, 2 * math.prod(shape)), numpy.uint16)
    return experts.reshape(shape).astype(numpy.uint8 if details.experts <= 256 else numpy.uint16)


def read_weight_versions(details: _native.Details) -> list[WeightVersionSpan]:
    spans = details.weight_versions[: details.weight_version_count]
    return [WeightVersionSpan(str(span.version), span.start, span.end, str(span.fingerprint)) for span in spans]


def read_output(job: _native.Job, place: int, output: _native.Output, request: Request) -> CompletionOutput:
    """`output` is at `place` among those that the job has just returned."""
    tokens = output.tokens[: output.token_count]
    calls = output.tool_calls[: output.tool_call_count]
    details = job.details(place)
    masks = [mask.data[: mask.count] for mask in details.sampling_masks[: len(tokens)]]
    params = request.params
    logprobs = (read_logprobs(token, details.ranks[index], job.model) for index, token in enumerate(tokens))
    return CompletionOutput(
        index=output.choice,
        text=str(output.text) if params.detokenize else "",
        reasoning=str(output.reasoning) if params.detokenize else "",
        tool_calls=[ToolCall(call.index, str(call.name), str(call.arguments)) for call in calls],
        token_ids=[token.id for token in tokens],
        token_logprobs=[token.logprob for token in tokens],
        logprobs=None if params.logprobs is None else list(logprobs),
        finish_reason=str(output.finish_reason) or None,
        stop_reason=details.stop_token if details.stop_token >= 0 else str(output.stop_string) or None,
        routed_experts=read_routed_experts(details),
        sampling_mask=SamplingMask(masks) if any(masks) else None,
        weight_versions=read_weight_versions(details) if output.finish_reason.size else None,
        lora_request=request.lora_request,
    )


def no_output(index: int, request: Request) -> CompletionOutput:
    logprobs: list[dict[int, Logprob]] | None = None if request.params.logprobs is None else []
    return CompletionOutput(index, "", "", [], [], [], logprobs, None, None, lora_request=request.lora_request)


def joined(pieces: Iterable[CompletionOutput]) -> dict[int, CompletionOutput]:
    """Each choice's pieces as one, by the choice's index."""
    by_choice: dict[int, list[CompletionOutput]] = {}
    for piece in pieces:
        by_choice.setdefault(piece.index, []).append(piece)
    return {index: join_choice(by_choice[index]) for index in sorted(by_choice)}


def join_choice(pieces: list[CompletionOutput]) -> CompletionOutput:
    calls: dict[int, ToolCall] = {}
    for call in chain.from_iterable(piece.tool_calls for piece in pieces):
        earlier = calls.get(call.index, replace(call, arguments=""))
        calls[call.index] = replace(earlier, arguments=earlier.arguments + call.arguments)
    masks = list(chain.from_iterable(piece.sampling_mask.token_ids for piece in pieces if piece.sampling_mask))
    logprobs = list(chain.from_iterable(piece.logprobs or () for piece in pieces))
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=list(calls.values()),
        token_ids=list(chain.from_iterable(piece.token_ids for piece in pieces)),
        token_logprobs=list(chain.from_iterable(piece.token_logprobs for piece in pieces)),
        logprobs=None if pieces[-1].logprobs is None else logprobs,
        sampling_mask=SamplingMask(masks) if masks else None,
    )


def read_start(job: _native.Job, request: Request, request_id: str) -> RequestOutput:
    """What is known before the first token."""
    ids, seed = job.prompt()
    text = job.model.detokenize(ids) if "messages" in request.body else request.text
    return RequestOutput(text, ids, None, [], 0, seed, request_id, False, request.lora_request)


def read_result(job: _native.Job, request: Request, request_id: str) -> RequestOutput:
    whole = read_start(job, request, request_id)
    result = job.wait()
    if request.params.prompt_logprobs is not None:
        ranks = job.details(_native.PROMPT).ranks
        scored = enumerate(result.prompt[: result.prompt_count])
        whole.prompt_logprobs = [
            read_logprobs(token, ranks[index], job.model) if index else None for index, token in scored
        ]
    outputs = enumerate(result.outputs[: result.output_count])
    whole.outputs = [read_output(job, place, output, request) for place, output in outputs]
    return replace(whole, num_cached_tokens=result.cached_tokens, finished=True)


def read_score(result: _native.Result) -> Score:
    tokens = result.prompt[: result.prompt_count]
    return Score([token.id for token in tokens], [None, *(token.logprob for token in tokens[1:])])
