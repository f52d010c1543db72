"""Edited copies of the tiny models."""

import json
import shutil

import gguf
from conftest import ROOT, run_lockstep

FIXTURES = ROOT / "tests" / "fixtures" / "models"
IDS = ["--ids", "5,300,17,42,99", "--device", "cpu"]


def score(model, *flags):
    return json.loads(run_lockstep("score", model, *IDS, "--json", *flags).stdout)


def update_json(path, settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def copy_folder(name, tmp_path, **settings):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def rewrite_gguf(name, path, architecture=None, changed=None, without=(), part_tensors=0, added=None):
    reader = gguf.GGUFReader(FIXTURES / name)
    architecture = architecture or reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_tensors)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in without:
            item_type = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(key, (changed or {}).get(key, field.contents()), field.types[0], item_type)
    for key, value in (changed or {}).items():
        if key not in reader.fields or key in without:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in without:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for tensor_name, values in (added or {}).items():
        writer.add_tensor(tensor_name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
