"""Reads where a tensor of PyTorch, NumPy, JAX or CuPy lies, through DLPack. Nothing is copied."""

import ctypes
from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
)
from typing import Any

CPU, CUDA, CUDA_HOST = 1, 2, 3
DEFAULT_STREAM = 1
# By DLPack's type code and bits, as safetensors files spell them.
DTYPES = {(2, 32): "F32", (2, 16): "F16", (4, 16): "BF16", (10, 8): "F8_E4M3", (1, 8): "U8"}
KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex", 6: "bool"}
# DLManagedTensorVersioned has a version, a context, a deleter and flags in front of its DLTensor.
OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class DLTensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]

    def is_contiguous(self) -> bool:
        step = 1
        for axis in reversed(range(self.ndim if self.strides else 0)):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True


class Tensor(Structure):
    """A lockstep_tensor."""

    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("data", c_void_p),
        ("gpu", c_int),
    ]


def export(name: str, tensor: Any) -> object:
    """A capsule that keeps the tensor's memory alive. Work that writes it on a GPU is put before the default stream."""
    if hasattr(tensor, "detach"):  # PyTorch exports no parameter that needs a gradient.
        tensor = tensor.detach().contiguous()
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"{name} is a {type(tensor).__name__}, not a tensor that supports DLPack")
    device = tensor.__dlpack_device__()[0]
    if device not in (CPU, CUDA, CUDA_HOST):
        raise ValueError(f"the tensor {name} is neither on the host nor on a CUDA GPU")
    stream = DEFAULT_STREAM if device == CUDA else None
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 0))  # Only this can export read-only memory.
    except TypeError:
        return tensor.__dlpack__(stream=stream)


def opened(capsule: object) -> DLTensor:
    kind = capsule_name(capsule)
    return DLTensor.from_address(capsule_pointer(capsule, kind) + OFFSETS[kind])


def describe(name: str, capsule: object) -> Tensor:
    """Valid while the capsule lives."""
    view = opened(capsule)
    if not view.is_contiguous():
        raise ValueError(f"the tensor {name} is not contiguous")
    dtype = DTYPES.get((view.code, view.bits)) or f"{KINDS.get(view.code, 'another float')}{view.bits}"
    gpu = view.device_id if view.device_type == CUDA else -1
    return Tensor(name.encode(), dtype.encode(), view.shape, view.ndim, (view.data or 0) + view.byte_offset, gpu)
