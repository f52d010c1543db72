"""Gemma's checkpoints as they are released, which differs from how transformers saves the tiny ones."""

import gguf
import numpy as np
import pytest
from conftest import error_message, run_lockstep
from model_files import FIXTURES, copy_folder, rewrite_gguf, score, update_json
from tensor_edits import read_tensors, write_tensors

TRUNK = "model.language_model.layers."


def logprobs(model):
    return score(model)["logprobs"]


def add_tensors(folder, names):
    path = folder / "model.safetensors"
    write_tensors(path, read_tensors(path) | dict.fromkeys(names, ("F32", [1], bytes(4))))
    return folder


def test_the_12b_is_gemma_4_under_another_model_type(tmp_path):
    folder = copy_folder("gemma4", tmp_path, model_type="gemma4_unified_text", use_bidirectional_attention="vision")
    names = {"model_type": "gemma4_unified", "architectures": ["Gemma4UnifiedForConditionalGeneration"]}
    update_json(folder / "config.json", names | {"eoa_token_index": 7})
    add_tensors(folder, ["model.vision_embedder.pos_embedding", "model.embed_audio.embedding_projection.weight"])
    assert logprobs(folder) == logprobs(FIXTURES / "gemma4")


def test_layers_that_share_keys_may_hold_their_own_in_a_folder(tmp_path):
    parts = ["k_proj.weight", "k_proj.weight_scale", "v_proj.weight", "k_norm.weight"]
    folder = add_tensors(copy_folder("gemma4-e2b", tmp_path), [f"{TRUNK}3.self_attn.{part}" for part in parts])
    assert logprobs(folder) == logprobs(FIXTURES / "gemma4-e2b")
    add_tensors(folder, [f"{TRUNK}3.self_attn.q_proj.bias"])
    assert "q_proj.bias has no place" in error_message("info", folder)


def test_layers_that_share_keys_may_hold_their_own_in_gguf(tmp_path):
    spare = {f"blk.4.attn_{part}.weight": np.ones(32, np.float32) for part in ("k", "v", "k_norm")}
    file = rewrite_gguf("gemma4-e2b.gguf", tmp_path / "m.gguf", added=spare)
    assert logprobs(file) == logprobs(FIXTURES / "gemma4-e2b.gguf")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma4-e2b", {"num_kv_shared_layers": 4}, 'no earlier layer of the type "full_attention"'),
        ("gemma4-e2b", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
        ("gemma4-e2b", {"per_layer_config": {"3": {"head_dim": 32}}}, "layer 0, whose heads differ"),
        ("gemma4-e2b", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ("gemma4-e2b", {"use_double_wide_mlp": False}, "layers.2.mlp.gate_proj.weight has the shape"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8, "novel": 1}}, "novel"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_named(tmp_path, name, settings, cause):
    assert cause in error_message("info", copy_folder(name, tmp_path, **settings))


def test_gemma_3_reads_both_spellings_of_rope(tmp_path):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 900},
    }
    saved = copy_folder("gemma3", tmp_path / "saved", rope_scaling=None, rope_parameters=rope)
    released = copy_folder("gemma3", tmp_path / "released", rope_theta=5e5, rope_local_base_freq=900)
    assert logprobs(saved) == logprobs(released) != logprobs(FIXTURES / "gemma3")


def test_gemma_3s_query_scalar_counts_and_gguf_cannot_hold_another(tmp_path):
    folder = copy_folder("gemma3", tmp_path, query_pre_attn_scalar=42)
    assert logprobs(folder) != logprobs(FIXTURES / "gemma3")
    assert "query_pre_attn_scalar" in error_message("quantize", folder, "--format", "q8_0", "-o", tmp_path / "m.gguf")


def test_a_gemma_3_of_62_layers_is_scaled_as_the_27b(tmp_path):
    folder = copy_folder("gemma3", tmp_path, num_hidden_layers=62, query_pre_attn_scalar=32)
    run_lockstep("twin", folder / "config.json", "--format", "q8_0", "-o", tmp_path / "m.gguf")
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["gemma3.block_count"].contents() == 62
    assert logprobs(tmp_path / "m.gguf") == score(folder / "config.json", "--format", "q8_0")["logprobs"]
