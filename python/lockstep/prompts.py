"""Turns the many shapes in which prompts may be given into one request for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from lockstep.sampling import SamplingParams, request_fields

# Text, token ids, {"prompt": text} or {"prompt_token_ids": ids}.
Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
# Messages in the shape of OpenAI's chat API.
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
# One for all prompts, or one for each.
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    params: SamplingParams

    @property
    def text(self) -> str | None:
        prompt = self.body.get("prompt")
        return prompt if isinstance(prompt, str) else None


def is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping) and "role" in value[0]


def as_list(given: Any) -> list[Any]:
    """One prompt or conversation becomes a list of one."""
    if isinstance(given, str | Mapping):
        return [given]
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    return [items] if is_conversation(items) or (items and isinstance(items[0], Integral)) else items


def prompt_field(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
        ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        if all(isinstance(token, Integral) for token in ids):
            return ids
    raise TypeError('a prompt is text, token ids, {"prompt": ...} or {"prompt_token_ids": ...}; chat() takes messages')


def paired(items: list[Any], params: Params) -> list[tuple[Any, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        return [(item, params or SamplingParams()) for item in items]
    if len(params) != len(items):
        raise ValueError(f"there are {len(items)} prompts but {len(params)} SamplingParams")
    return list(zip(items, params, strict=True))


def completion_request(prompt: Any, params: SamplingParams) -> Request:
    return Request({"prompt": prompt_field(prompt), **request_fields(params, chat=False)}, params)


def chat_request(messages: Any, params: SamplingParams, options: Mapping[str, Any]) -> Request:
    if not is_conversation(messages):
        raise TypeError('a conversation is a list of messages, such as [{"role": "user", "content": "Hello"}]')
    return Request({"messages": messages, **request_fields(params, chat=True), **options}, params)
