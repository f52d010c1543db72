"""How to sample a reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(kw_only=True)
class SamplingParams:
    """The names are vLLM's. A setting left at None comes from the model's generation config."""

    n: int = 1
    max_tokens: int | None = None  # None: 16 for a prompt, and the rest of the context for a conversation
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # None: a random one, which RequestOutput.seed reports
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's logprob, and this many of the likeliest tokens
    prompt_logprobs: int | None = None  # likewise for a prompt's tokens; not for conversations
    json_schema: Mapping[str, Any] | None = None  # the reply must be JSON of this schema
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None


def request_fields(params: SamplingParams, *, chat: bool) -> dict[str, Any]:
    """The settings in the words of /v1/chat/completions or /v1/completions."""
    fields = dict(vars(params))
    counts = [count for count in (fields.pop("logprobs"), fields.pop("prompt_logprobs")) if count is not None]
    if counts and min(counts) < 0:
        raise ValueError("logprobs and prompt_logprobs must not be negative")
    fields["top_logprobs" if chat else "logprobs"] = max(counts, default=0)
    if params.prompt_logprobs is not None:
        if chat:
            raise ValueError("prompt_logprobs does not apply to conversations; pass their prompt_token_ids to score()")
        fields["echo"] = True
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if isinstance(params.structured_outputs, StructuredOutputsParams):
        fields["structured_outputs"] = vars(params.structured_outputs)
    if (schema := fields.pop("json_schema")) is not None:
        if params.structured_outputs:
            raise ValueError("json_schema cannot be combined with structured_outputs")
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return fields
