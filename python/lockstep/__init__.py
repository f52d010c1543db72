"""Lockstep: an LLM inference engine that gives the same bits always."""

from lockstep._native import library as _library
from lockstep.async_llm import AsyncLLM, AsyncLLMEngine
from lockstep.llm import LLM
from lockstep.lora import LoRARequest
from lockstep.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    SamplingMask,
    Score,
    StreamOutput,
    ToolCall,
    WeightVersionSpan,
)
from lockstep.pooling import ClassificationOutput, EmbeddingOutput, PoolingParams, PoolingRequestOutput
from lockstep.prompts import TextPrompt, TokensPrompt
from lockstep.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams
from lockstep.tokenizer import Tokenizer
from lockstep.vllm_arguments import AsyncEngineArgs, EngineArgs

__version__: str = _library.lockstep_version().decode()

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingMask",
    "SamplingParams",
    "Score",
    "StreamOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
    "ToolCall",
    "WeightVersionSpan",
]
