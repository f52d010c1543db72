"""Turns the many shapes in which prompts may be given into one request for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias, TypedDict

from lockstep import _native
from lockstep.images import inline_images
from lockstep.sampling import SamplingParams, request_fields


class TextPrompt(TypedDict, total=False):
    prompt: str
    cache_salt: str


class TokensPrompt(TypedDict, total=False):
    prompt_token_ids: Sequence[int]
    prompt: str  # only repeated in the output
    cache_salt: str


# Text, token ids, a TextPrompt or a TokensPrompt.
Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
# Messages in the shape of OpenAI's chat API.
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
# One for all prompts, or one for each.
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    params: SamplingParams
    text: str | None = None  # of the prompt, if it was given
    lora_request: Any = None
    task: str | None = None  # embed, classify or rerank, for a request that generates nothing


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
        for key in prompt.keys() - TokensPrompt.__annotations__.keys() - {"type", "role", "content"}:
            if prompt[key] is not None and prompt[key] != {}:
                raise ValueError(f"{key} is not supported in a prompt")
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


def completion_request(
    prompt: Any, params: SamplingParams, model: _native.Model, tokenization: Mapping[str, Any] | None = None
) -> Request:
    given = prompt_field(prompt)
    extras = prompt if isinstance(prompt, Mapping) else {}
    body = {"prompt": given, "cache_salt": extras.get("cache_salt"), **request_fields(params, chat=False)}
    rules = dict(tokenization or {})
    body["add_special_tokens"] = add_special = rules.pop("add_special_tokens", True)
    if (kept := rules.pop("truncate_prompt_tokens", None)) is not None:
        if kept < 1:
            raise ValueError(f"truncate_prompt_tokens must be at least 1, not {kept}")
        body["prompt"] = (model.tokenize(given, add_special) if isinstance(given, str) else given)[-kept:]
    if rules:
        raise ValueError(f"{next(iter(rules))} is not supported in tokenization_kwargs")
    return Request(body, params, given if isinstance(given, str) else extras.get("prompt"))


CHAT_OPTIONS = ("add_generation_prompt", "chat_template_kwargs", "continue_final_message", "tool_choice", "tools")


def chat_request(
    messages: Any, params: SamplingParams, options: Mapping[str, Any], tokenization: Mapping[str, Any] | None = None
) -> Request:
    if not is_conversation(messages):
        raise TypeError('a conversation is a list of messages, such as [{"role": "user", "content": "Hello"}]')
    if unknown := options.keys() - CHAT_OPTIONS:
        raise TypeError(f"a conversation has no option {min(unknown)!r}")
    for name, value in (tokenization or {}).items():
        if value:
            raise ValueError(f"{name} is not supported in tokenization_kwargs for a conversation")
    body = {
        "messages": [inline_images(message) for message in messages],
        **request_fields(params, chat=True),
        **options,
    }
    return Request(body, params)
