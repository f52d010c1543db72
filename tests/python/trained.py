"""Stands in for a trainer: other weights for the tiny models, as folders and as tensors."""

import shutil

import numpy
from conftest import TINY_MODELS
from tensor_edits import read_tensors, write_tensors

WORDS = {"BF16": numpy.uint16, "F16": numpy.uint16, "F32": numpy.uint32, "F8_E4M3": numpy.uint8, "U8": numpy.uint8}


def stored_tensors(folder):
    return {
        name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in read_tensors(path).items()
    }


def nudged(tensor, step):
    """Floats get other low bits, and quantised codes move along."""
    dtype, shape, data = tensor
    words = numpy.frombuffer(data, WORDS[dtype])
    if words.itemsize == 1:
        return dtype, shape, numpy.roll(words, step).tobytes()
    noise = (numpy.arange(step, step + words.size) % 13).astype(words.dtype) << (16 if dtype == "F32" else 0)
    return dtype, shape, (words ^ noise).tobytes()


def save(model, folder, tensors):
    shutil.copytree(TINY_MODELS / model, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def train(model, folder, step=1, changes=lambda name: True):
    tensors = stored_tensors(TINY_MODELS / model)
    return save(model, folder, {name: nudged(old, step) if changes(name) else old for name, old in tensors.items()})
