"""How to sample a reply."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What a reply must be once its reasoning has ended. The names are vLLM's. Set one of the first five."""

    json: Mapping[str, Any] | str | None = None  # JSON of this schema
    json_object: bool | None = None  # any JSON object
    regex: str | None = None  # a match of this regular expression as a whole
    choice: Sequence[str] | None = None  # one of these
    grammar: str | None = None  # a text of this EBNF grammar
    disable_additional_properties: bool = False  # a list of properties is complete unless the schema says otherwise


class RequestOutputKind(Enum):
    """What each output of AsyncLLM.generate() holds."""

    CUMULATIVE = 0  # all so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # all, once


class UnsetLimit(int):
    """A max_tokens that was left out. None cannot say so, since to vLLM it means no limit."""


@dataclass(kw_only=True)
class SamplingParams:
    """The names are vLLM's. A sampling setting left at None comes from the model's generation config."""

    n: int = 1
    max_tokens: int | None = UnsetLimit(16)  # left out for a conversation, or None: the rest of the context
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = None  # None: a random one, which RequestOutput.seed reports
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    thinking_token_budget: int | None = None  # for conversations
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True  # False leaves the text empty
    logprobs: int | None = None  # report each token's logprob, and this many of the likeliest tokens
    prompt_logprobs: int | None = None  # likewise for a prompt's tokens
    routed_experts_prompt_start: int = 0
    json_schema: Mapping[str, Any] | None = None  # the reply must be JSON of this schema
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    # These change no result here.
    flat_logprobs: bool = False
    skip_clone: bool = False
    skip_reading_prefix_cache: bool | None = None
    spaces_between_special_tokens: bool = True
    stream_interval: int | None = None

    @classmethod
    def from_optional(cls, **settings: Any) -> "SamplingParams":
        """A None stands for the default, except in max_tokens."""
        return cls(**{name: value for name, value in settings.items() if value is not None or name == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


NOT_SENT = (
    "detokenize",
    "flat_logprobs",
    "output_kind",
    "skip_clone",
    "skip_reading_prefix_cache",
    "spaces_between_special_tokens",
    "stream_interval",
)


def request_fields(params: SamplingParams, *, chat: bool) -> dict[str, Any]:
    """The settings in the words of /v1/chat/completions or /v1/completions."""
    fields = {name: value for name, value in vars(params).items() if name not in NOT_SENT}
    if min(params.logprobs or 0, params.prompt_logprobs or 0) < 0:
        raise ValueError("logprobs and prompt_logprobs must not be negative")
    if chat and params.logprobs is not None:
        fields.update(logprobs=True, top_logprobs=params.logprobs)
    if isinstance(params.max_tokens, UnsetLimit):
        fields["max_tokens"] = None
    elif params.max_tokens is None and not chat:
        fields["max_tokens"] = -1
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if isinstance(params.structured_outputs, StructuredOutputsParams):
        fields["structured_outputs"] = vars(params.structured_outputs)
    if (schema := fields.pop("json_schema")) is not None:
        if params.structured_outputs:
            raise ValueError("json_schema cannot be combined with structured_outputs")
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return fields
