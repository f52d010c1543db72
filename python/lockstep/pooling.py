"""LLM's embeddings, classes and relevance."""

from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_float, c_int, c_size_t, c_void_p
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from lockstep import _native
from lockstep.loaded import LoadedModel
from lockstep.prompts import Conversation, Prompt, Request, as_list, is_conversation, prompt_field
from lockstep.sampling import SamplingParams

_native.declare({"pooled": (c_int, c_void_p, c_size_t, c_void_p, c_void_p)})

T = TypeVar("T")
DOCUMENTS_PER_REQUEST = 32


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # an embedding is cut to these before it is normalised
    use_activation: bool | None = None  # False gives an embedding that is not normalised, or logits
    truncate_prompt_tokens: int | None = None  # -1 cuts each prompt to the context


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]  # in the order of the model's labels

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class PoolingRequestOutput(Generic[T]):
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int


def read_pooled(job: _native.Job) -> list[list[float]]:
    job.wait()
    rows: list[list[float]] = []
    values, count, read = POINTER(c_float)(), c_size_t(), _native.library.lockstep_pooled
    while _native.checked(read(job.handle, len(rows), byref(values), byref(count))) == _native.OK:
        rows.append(values[: count.value])
    return rows


def read_output(job: _native.Job, outputs: T) -> PoolingRequestOutput[T]:
    result = job.wait()
    return PoolingRequestOutput(
        outputs, [token.id for token in result.prompt[: result.prompt_count]], result.cached_tokens
    )


def pooling_requests(
    task: str,
    prompts: Any,
    params: PoolingParams | Sequence[PoolingParams] | None,
    tokenization_kwargs: Mapping[str, Any] | None,
) -> list[Request]:
    items = as_list(prompts)
    each = list(params) if isinstance(params, Sequence) else [params or PoolingParams()] * len(items)
    if len(each) != len(items):
        raise ValueError(f"there are {len(items)} prompts but {len(each)} PoolingParams")
    tokenization = dict(tokenization_kwargs or {})
    if unknown := tokenization.keys() - {"truncate_prompt_tokens", "truncation_side", "add_special_tokens"}:
        raise ValueError(f"tokenization_kwargs does not support {', '.join(sorted(unknown))}")
    bodies = [{"messages": item} if is_conversation(item) else {"input": prompt_field(item)} for item in items]
    return [
        Request(body | asdict(own) | tokenization, SamplingParams(), task=task)
        for body, own in zip(bodies, each, strict=True)
    ]


class PoolingMethods(LoadedModel):
    def embed(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An embedding model's vector for each prompt."""
        requests = self._with_adapters(
            pooling_requests("embed", prompts, pooling_params, tokenization_kwargs), lora_request
        )
        return self._run(requests, lambda job, _: read_output(job, EmbeddingOutput(*read_pooled(job))), use_tqdm)

    def classify(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """A classifier's value for each label. A reward is the one value that `use_activation=False` gives."""
        requests = self._with_adapters(
            pooling_requests("classify", prompts, pooling_params, tokenization_kwargs), lora_request
        )
        return self._run(requests, lambda job, _: read_output(job, ClassificationOutput(*read_pooled(job))), use_tqdm)

    def rerank(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
    ) -> list[float]:
        """Each document's relevance to the query, in the documents' order."""
        fields = {"query": query, "instruction": instruction, **asdict(pooling_params or PoolingParams())}
        texts = [documents] if isinstance(documents, str) else list(documents)
        # An embedding model reads the query once for each request.
        groups = [texts[first : first + DOCUMENTS_PER_REQUEST] for first in range(0, len(texts), DOCUMENTS_PER_REQUEST)]
        requests = [Request(fields | {"documents": group}, SamplingParams(), task="rerank") for group in groups]
        scores = self._run(self._with_adapters(requests, lora_request), lambda job, _: read_pooled(job), use_tqdm)
        return [score for group in scores for (score,) in group]
