"""The model's tokenizer, under the names that transformers gives its methods."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from lockstep.loaded import LoadedModel
from lockstep.prompts import Conversation, as_list, is_conversation


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    input_ids: list[Any]
    attention_mask: list[Any]

    def __init__(self, ids: list[Any], is_batch: bool) -> None:
        mask = [[1] * len(each) for each in ids]
        self.input_ids, self.attention_mask = (ids, mask) if is_batch else (ids[0], mask[0])
        super().__init__(input_ids=self.input_ids, attention_mask=self.attention_mask)


def as_ids(ids: Any) -> list[int]:
    plain = ids.tolist() if hasattr(ids, "tolist") else ids
    return [int(plain)] if isinstance(plain, Integral) else list(plain)


class Tokenizer:
    """The very tokenizer and chat template that the engine uses. It returns lists, and neither pads nor truncates."""

    def __init__(self, llm: LoadedModel) -> None:
        self._llm = llm
        model = llm._loaded()
        about = model.description
        self.name_or_path: str = about["name"]
        self.chat_template: str | None = about["chat_template"]
        self.all_special_ids: list[int] = about["special_ids"]
        self.bos_token_id: int | None = about["bos_id"]
        self.eos_token_id: int | None = about["eos_id"]
        self.pad_token_id: int | None = about["pad_id"]
        self.unk_token_id: int | None = about["unknown_id"]
        self.vocab_size: int = about["tokens"]  # the added tokens included
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = (
            None if token is None else model.token_text(token)
            for token in (self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id)
        )
        self._special = frozenset(self.all_special_ids)

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        texts = [text] if isinstance(text, str) else text
        return Encoding([self.encode(each, add_special_tokens) for each in texts], not isinstance(text, str))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._llm._loaded().tokenize(text, add_special_tokens)

    def decode(
        self, token_ids: int | Sequence[int] | Sequence[Sequence[int]], skip_special_tokens: bool = False
    ) -> Any:
        """A text, or for a batch a list of them."""
        ids = as_ids(token_ids)
        if ids and isinstance(ids[0], Iterable):
            return self.batch_decode(ids, skip_special_tokens)
        skipped = self._special if skip_special_tokens else ()
        return self._llm._loaded().detokenize([token for token in ids if token not in skipped])

    def batch_decode(self, sequences: Iterable[int | Sequence[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """The prompt that LLM.chat() would use. In its tokens, the text of a control token in a message stays text."""
        for name in ("chat_template", "documents", "max_length", "padding", "return_tensors", "truncation"):
            if variables.pop(name, None):
                raise ValueError(f"{name} is not supported by apply_chat_template")
        fields = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": variables,
        }
        prompts = [self._llm._loaded().render({"messages": each, **fields}) for each in as_list(conversation)]
        results = [prompt["tokens" if tokenize else "text"] for prompt in prompts]
        if tokenize and return_dict:
            return Encoding(results, not is_conversation(conversation))
        return results[0] if is_conversation(conversation) else results

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [self._spellings[token] for token in self.encode(text, add_special_tokens)]

    def convert_ids_to_tokens(self, ids: int | Sequence[int], skip_special_tokens: bool = False) -> Any:
        """None for an id that has no token."""
        skipped = self._special if skip_special_tokens and not isinstance(ids, Integral) else ()
        tokens = [
            self._spellings[each] if 0 <= each < len(self) else None for each in as_ids(ids) if each not in skipped
        ]
        return tokens[0] if isinstance(ids, Integral) else tokens

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if isinstance(tokens, str):
            return self._ids.get(tokens, self.unk_token_id)
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        return self.decode([self._ids[token] for token in tokens])

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    @property
    def all_special_tokens(self) -> list[str]:
        return [self._spellings[token] for token in self.all_special_ids]

    @property
    def _spellings(self) -> list[str]:
        return self._llm._loaded().spellings

    @property
    def _ids(self) -> dict[str, int]:
        return self._llm._loaded().ids
