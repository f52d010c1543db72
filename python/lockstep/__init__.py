"""Lockstep: an LLM inference engine that gives the same bits always."""

from lockstep._native import library as _library
from lockstep.llm import LLM
from lockstep.outputs import CompletionOutput, Logprob, RequestOutput, Score, StreamOutput, ToolCall
from lockstep.sampling import SamplingParams, StructuredOutputsParams

__version__: str = _library.lockstep_version().decode()

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "Score",
    "StreamOutput",
    "StructuredOutputsParams",
    "ToolCall",
]
