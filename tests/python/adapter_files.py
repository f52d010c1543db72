"""Copies of the PEFT folders that tools/fixtures/make_adapters.py wrote, with changes."""

import json
import shutil

from conftest import TINY_MODELS
from tensor_edits import read_tensors, write_tensors

ADAPTERS = TINY_MODELS.parent / "adapters"
LLAMA = TINY_MODELS / "llama"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def copy_adapter(folder, family="llama", edit_tensors=None, **settings):
    shutil.copytree(ADAPTERS / family, folder, dirs_exist_ok=True)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if edit_tensors:
        tensors = read_tensors(folder / "adapter_model.safetensors")
        edit_tensors(tensors)
        write_tensors(folder / "adapter_model.safetensors", tensors)
    return folder
