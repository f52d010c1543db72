"""A model from the hub is the model that its repository's folder or file holds, or is refused before it is fetched."""

import json
import re
import socket
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from conftest import ROOT, TINY_MODELS, error_message, run_lockstep
from mock_hub import REPOSITORY, checksum

MODEL = f"hf:{REPOSITORY}"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
QUANTS = ["mmproj-F16", "m-BF16", "m-F16", "m-Q4_K_M", "m-UD-Q4_K_M", "m_q4_0-it", "imatrix"]
GGUF = (TINY_MODELS / "qwen3.gguf").read_bytes()


def pull(model=MODEL):
    return Path(run_lockstep("pull", model).stdout.strip())


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def template_command(folder, **fields):
    (folder / "request.json").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields}))
    return ["template", MODEL, "--request", folder / "request.json"]


def prompt(folder, **fields):
    return run_lockstep(*template_command(folder, **fields)).stdout


def test_only_the_files_that_the_model_needs_are_fetched(hub):
    needed = files_of(TINY_MODELS / "llama")
    hub.files = {"README.md": b"6", "consolidated.safetensors": b"7", "onnx/model.onnx": b"8", **needed}
    assert files_of(pull()) == needed


def test_the_single_file_is_preferred_to_shards_as_in_a_folder(hub):
    needed = dict(hub.files)
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "stale.safetensors"}}'
    assert files_of(pull()) == needed


def test_every_file_that_the_readers_name_is_fetched(hub):
    source = "".join(
        path.read_text() for part in ("model/files", "text") for path in (ROOT / "src" / part).rglob("*.cc")
    )
    names = set(re.findall(r'folder / "([^"]+\.(?:json|jinja))"', source)) - {"vocab.json"}  # named only to refuse it
    assert "chat_template.json" in names
    hub.files = {name: json.dumps({"name": name}).encode() for name in names} | hub.files
    run_lockstep("tokenize", MODEL, "Hi")
    assert set(hub.downloads()) == hub.files.keys() - {"model.safetensors"}


def test_a_request_with_tools_gets_the_template_for_tools(hub, tmp_path):
    hub.files[TOOL_TEMPLATE] = b"With tools."
    assert prompt(tmp_path, tools=TOOLS) == "With tools."
    assert files_of(pull()) == hub.files


def cache_as_version_1(hub, left_out):
    """The cache that 4165fc5 wrote, which listed a commit's files in trees/."""
    folder = hub.cache / "models--owner--model"
    listing = {}
    for name, content in hub.files.items():
        listing[name] = {"size": len(content), "blob_id": checksum("", content)}
        if name.endswith(".safetensors"):
            listing[name] |= {"lfs_sha256": checksum(name, content), "lfs_size": len(content)}
    written = {f"blobs/{checksum(*file)}": file[1] for file in hub.files.items() if file[0] not in left_out}
    written["refs/main"] = hub.commit.encode()
    written[f"trees/{hub.commit}.json"] = json.dumps({"format_version": 1, "files": listing}).encode()
    for name, content in written.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)
    snapshot = folder / "snapshots" / hub.commit
    snapshot.mkdir(parents=True)
    for name in hub.files.keys() - set(left_out):
        (snapshot / name).symlink_to(f"../../blobs/{checksum(name, hub.files[name])}")
    return snapshot


def test_a_version_1_cache_opens_without_a_request_and_pull_mends_it_for_huggingface_hub(hub):
    hub.files["README.md"] = b"Never fetched."
    snapshot = cache_as_version_1(hub, left_out=["README.md"])
    run_lockstep("info", MODEL)
    assert hub.requests == []
    assert pull() == snapshot and hub.downloads() == []
    assert Path(huggingface_hub.snapshot_download(REPOSITORY, cache_dir=hub.cache, local_files_only=True)) == snapshot


def test_a_version_1_cache_gets_the_template_that_it_lacks_and_keeps_its_commit(hub, tmp_path):
    hub.files[TOOL_TEMPLATE] = b"With tools."
    cache_as_version_1(hub, left_out=[TOOL_TEMPLATE])
    hub.files["model.safetensors"] += b" "
    run_lockstep("info", MODEL)
    assert len(hub.requests) == 1 and prompt(tmp_path, tools=TOOLS) == "With tools."


@pytest.mark.parametrize("network", ["forbidden", "silent"])
def test_without_a_network_it_opens_and_refuses_only_what_needs_that_template(hub, tmp_path, monkeypatch, network):
    hub.files[TOOL_TEMPLATE] = b"With tools."
    snapshot = cache_as_version_1(hub, left_out=[TOOL_TEMPLATE])
    with monkeypatch.context() as offline, socket.create_server(("127.0.0.1", 0)) as silent:
        offline.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        offline.setenv("HF_HUB_OFFLINE", str(network == "forbidden"))
        assert "trying again" not in run_lockstep("run", MODEL, "Hi", "-n", 1, "--device", "cpu", timeout=25).stderr
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert "Hi" in prompt(tmp_path)
        assert "never downloaded" in error_message(*template_command(tmp_path, tools=TOOLS))
    assert prompt(tmp_path, tools=TOOLS) == "With tools."
    assert files_of(snapshot) == hub.files


def test_what_another_program_left_out_is_fetched_once(hub, tmp_path):
    hub.files["chat_template.jinja"] = b"Our own."
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=hub.cache, endpoint=hub.url)
    hub.requests.clear()
    hub.failures = [(hub.commit, 503, {})]
    assert "as they are" in run_lockstep("info", MODEL).stderr and len(hub.requests) == 1
    assert prompt(tmp_path) == "Our own."
    hub.requests.clear()
    run_lockstep("info", MODEL)
    assert hub.requests == []


def offer_ggufs(hub, stems):
    hub.files = {f"{stem}.gguf": GGUF + stem.encode() for stem in stems}


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":f16", "m-F16.gguf"),
        (":Q4_0", "m_q4_0-it.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_quant_names_one_gguf_model(hub, suffix, expected):
    offer_ggufs(hub, QUANTS)
    assert pull(MODEL + suffix).read_bytes() == hub.files[expected]
    assert set(hub.downloads()) == {expected, "mmproj-F16.gguf"}
    assert [path.name for path in hub.cache.rglob("*.gguf")] == [expected]  # The other's header shows no tower.


def test_a_mistyped_quant_gets_a_suggestion(hub):
    offer_ggufs(hub, QUANTS)
    assert "(did you mean Q4_K_M?); it has BF16, F16, Q4_K_M, UD-Q4_K_M, q4_0" in error_message("pull", f"{MODEL}:Q4KM")


@pytest.mark.parametrize("drafter", ["dflash-m", "eagle3-m", "dspark-m", "mtp-m", "m-DFlash2", "MTP/m", "m-draft"])
def test_a_drafter_is_not_taken_for_the_model(hub, drafter):
    offer_ggufs(hub, ["m-Q8_0", f"{drafter}-Q8_0", f"{drafter}-Q4_0"])
    assert pull().name == pull(f"{MODEL}:Q8_0").name == "m-Q8_0.gguf"
    assert error_message("pull", f"{MODEL}:Q4_0").endswith("it has Q8_0")
    assert pull(f"{MODEL}:{drafter}-Q4_0.gguf").read_bytes() == hub.files[f"{drafter}-Q4_0.gguf"]


def test_a_drafter_of_an_unknown_method_is_told_by_its_size(hub):
    offer_ggufs(hub, ["m-Q8_0", "m-MTP-Q6_K"])
    hub.files["novel-m-Q4_0.gguf"] = b"small"
    assert pull().name == "m-Q8_0.gguf"
    assert pull(f"{MODEL}:Q6_K").name == "m-MTP-Q6_K.gguf"


def test_a_model_may_have_a_drafters_name(hub):
    offer_ggufs(hub, ["Eagle-7B-Q8_0", "mmproj-F16"])
    assert pull().name == "Eagle-7B-Q8_0.gguf"


def offer_in_parts(hub, folder, settings=(), last_type=None):
    """The tiny model as parts, of which the first holds no tensors. `last_type` is given to one of the last part's."""
    reader = gguf.GGUFReader(TINY_MODELS / "qwen3.gguf")
    settings = {"general.architecture": "qwen3", **dict(settings)}
    architecture = settings.pop("general.architecture")
    writer = gguf.GGUFWriter(folder / "m-Q8_0.gguf", architecture, split_max_tensors=20, small_first_shard=True)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, settings.get(key, field.contents()), *field.types)
    writer.add_string("general.description", "A header that takes several reads. " * 10_000)
    for tensor in reader.tensors[:-1]:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    last = reader.tensors[-1]
    data = np.zeros((1, gguf.GGML_QUANT_SIZES[last_type][1]), np.uint8) if last_type else last.data
    writer.add_tensor(last.name, data, raw_dtype=last_type or last.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.files = {f"Q8_0/{path.name}": path.read_bytes() + bytes(10_000_000) for path in sorted(folder.glob("*.gguf"))}


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_split_model_comes_with_all_its_parts(hub, tmp_path, honours_range):
    offer_in_parts(hub, tmp_path)
    hub.honours_range = honours_range
    run_lockstep("info", f"{MODEL}:q8_0")
    assert len(hub.files) > 2 and files_of(pull().parents[1]) == hub.files


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"settings": {"general.architecture": "mamba"}}, "mamba"),
        ({"settings": {"tokenizer.ggml.model": "rwkv"}}, "rwkv"),
        ({"settings": {"qwen3.block_count": 0}}, "num_hidden_layers"),
        ({"last_type": gguf.GGMLQuantizationType.TQ1_0}, "TQ1_0"),
    ],
)
def test_an_unsupported_gguf_is_refused_from_its_headers(hub, tmp_path, changes, cause):
    offer_in_parts(hub, tmp_path, **changes)
    assert cause in error_message("pull", MODEL)
    assert hub.served < 2_000_000 and not list(hub.cache.rglob("blobs/*"))


@pytest.mark.parametrize("command", [["pull"], ["run"], ["quantize", "--format", "q8_0"]], ids=lambda words: words[0])
@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("generation_config.json", {"temperature": "hot"}, "temperature"),
        ("tokenizer.json", {"model": {"type": "WordPiece"}}, "WordPiece"),
    ],
)
def test_an_unsupported_folder_is_refused_before_its_weights(hub, command, name, changes, cause):
    hub.files[name] = json.dumps(json.loads(hub.files[name]) | changes).encode()
    assert cause in error_message(*command, MODEL)
    assert hub.served == 0


@pytest.mark.parametrize(
    "model", sorted(set(TINY_MODELS.iterdir()) - {TINY_MODELS / "expected"}), ids=lambda path: path.name
)
def test_no_supported_model_is_refused(hub, model):
    hub.files = files_of(model) if model.is_dir() else {model.name: model.read_bytes()}
    assert pull().exists()


def test_a_repository_needs_no_prefix_unless_its_name_could_be_a_path(hub, tmp_path):
    hub.files = files_of(TINY_MODELS / "qwen3")
    folder = tmp_path / "here"
    (folder / "models").mkdir(parents=True)
    for path in ["models/typo", "nowhere/m.gguf", "./owner", "/owner", "a/b/c", "owner/"]:
        assert path in error_message("info", path, cwd=folder)
    assert hub.requests == []
    for name in [REPOSITORY, f"{REPOSITORY}@main"]:
        assert json.loads(run_lockstep("info", name, "--json", cwd=folder).stdout)["name"] == REPOSITORY
    assert "owner/other was not found" in error_message("info", "owner/other", cwd=folder)
    (folder / REPOSITORY).parent.mkdir()
    (folder / REPOSITORY).symlink_to(TINY_MODELS / "llama")
    assert json.loads(run_lockstep("info", REPOSITORY, "--json", cwd=folder).stdout)["name"] == "llama"
