"""Every setting and tensor of a model's files is obeyed, known to be harmless, or refused by name."""

import json
import math
import shutil

import gguf
import numpy as np
import pytest
from conftest import ROOT, error_message, run_lockstep
from model_files import FIXTURES, IDS, copy_folder, rewrite_gguf, score, update_json
from tensor_edits import read_tensors, write_tensors

SHARED = ROOT.parent / "shared"
PUBLISHED = sorted([*(ROOT / "bench/configs").glob("*.json"), *(SHARED / "models/configs").glob("*.json")])
KIMI_CODE = {
    "AutoConfig": "configuration_kimi.KimiLinearConfig",
    "AutoModel": "modeling_kimi.KimiLinearModel",
    "AutoModelForCausalLM": "moonshotai/Kimi-Linear-48B-A3B-Instruct--modeling_kimi.KimiLinearForCausalLM",
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192, "rope_theta": 1e6}
YARN_SCALE = 1 + 0.1 * math.log(4)
GEMMA_ROPE = json.loads((FIXTURES / "gemma4-moe/config.json").read_text())["rope_parameters"]


def logprobs(model):
    return score(model)["logprobs"][1:]


def info(model):
    return json.loads(run_lockstep("info", model, "--device", "cpu", "--json").stdout)


def quantized(model, weight_format="q8_0"):
    run_lockstep("quantize", model, "--format", weight_format, "-o", model / "m.gguf")
    return model / "m.gguf"


def change_tensors(folder, change):
    tensors = read_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", tensors | change(tensors))
    return folder


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen3", {"architectures": ["Qwen3ForTokenClassification"]}, "Qwen3ForTokenClassification"),
        ("qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ("llama", {"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ("qwen3", {"is_causal": False}, '"is_causal" is false'),
        ("gemma4", {"is_causal": False}, '"is_causal" is false'),
        ("llama", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("qwen2", {"auto_map": {"AutoModelForCausalLM": "modeling_qwen.Qwen2ForCausalLM"}}, "auto_map"),
        ("kimi-linear", {"auto_map": KIMI_CODE | {"AutoModel": "mine.Model"}}, "auto_map.AutoModel"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        (
            "qwen3",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding_window",
        ),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 28}, "sliding_window"),
        ("qwen3.5", {"sliding_window": 8}, "sliding_window"),
        ("qwen3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("qwen3", {"a_key_from_next_year": 0}, "a_key_from_next_year"),
        ("qwen3.5", {"a_key_from_next_year": False}, "a_key_from_next_year"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters.full_attention"),
        ("qwen3", {"rope_scaling": {"factor": 4}}, "rope_scaling.factor"),
        ("qwen2", {"rope_parameters": YARN | {"extrapolation_factor": 0}}, "rope_parameters.extrapolation_factor"),
        ("gemma4", {"rope_scaling": YARN}, "rope_scaling"),
        ("gemma4", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4-moe", {"per_layer_config": {"0": {"sliding_window": 8}}}, "per_layer_config.0.sliding_window"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-moe", {"num_experts": 4, "num_local_experts": 8}, "disagree"),
        ("kimi-linear", {"layer_types": ["linear_attention", "indexed_attention"]}, "indexed_attention"),
        ("glm5", {"mhc": False}, "mhc"),
        ("glm5", {"topk_method": "greedy"}, "topk_method"),
        ("glm5", {"index_topk_pattern": "FS"}, "index_topk_pattern"),
        ("qwen3", {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ("qwen3", {"quantization_config": {"weight_block_size": [64, 64]}}, "weight_block_size"),
        ("qwen3", {"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ("qwen3", {"quantization_config": {"transform_config": {"config_groups": {"u": 1}}}}, "transform_config"),
        ("qwen3", {"quantization_config": {"config_groups": {"g": {"weights": {"type": "log"}}}}}, "g.weights.type"),
    ],
)
def test_a_setting_that_is_not_obeyed_is_refused_by_name(tmp_path, name, settings, cause):
    assert cause in error_message("score", copy_folder(name, tmp_path, **settings), *IDS)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["Qwen3_5ForTokenClassification"]}, "Qwen3_5ForTokenClassification"),
        ({"model_type": "llava"}, '"llava" is not supported'),
        ({"rope_scaling": YARN}, "rope_scaling"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_the_settings_around_a_text_config_count_too(tmp_path, settings, cause):
    folder = copy_folder("qwen3.5", tmp_path)
    update_json(folder / "config.json", settings)
    assert cause in error_message("score", folder, *IDS)


def test_stop_tokens_come_from_both_levels_of_a_config(tmp_path):
    folder = copy_folder("gemma4", tmp_path)
    update_json(folder / "config.json", {"eos_token_id": [2, 106], "hidden_size": 64, "unsloth_fixed": True})
    assert info(folder)["generation"]["stop_tokens"] == [2, 106]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "models.Dense"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "pre_quant_scale": True}}, "pre_quant_scale"),
    ],
)
def test_files_beside_the_config_count_too(tmp_path, file, content, cause):
    folder = copy_folder("qwen3", tmp_path)
    (folder / file).write_text(json.dumps(content))
    assert cause in error_message("score", folder, *IDS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"], "_name_or_path": "x", "unsloth_version": "2026.3.3"}),
        (
            "llama",
            {"do_sample": False, "top_k": 50, "max_length": 20, "num_beams": 1, "pruned_heads": {}, "prefix": None},
        ),
        ("qwen2", {"sliding_window": 32768, "use_sliding_window": False, "use_mrope": False, "is_causal": True}),
        ("qwen2", {"rope_parameters": YARN | {"attn_factor": 0.8782488562869419}}),
        ("qwen2", {"rope_scaling": {}}),
        (
            "qwen2",
            {
                "rope_parameters": YARN | {"original_max_position_embeddings": 64},
                "original_max_position_embeddings": 8192,
            },
        ),
        ("qwen3", {"quantization_config": {"quant_algo": "NVFP4", "has_zero_point": False, "transform_config": {}}}),
        ("qwen3-moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("kimi-linear", {"auto_map": KIMI_CODE}),
        ("kimi-linear", {"routed_scaling_factor": None, "rms_norm_eps": None}),  # transformers' defaults
        ("glm5", {"layer_types": ["linear_attention", "indexed_attention"], "linear_lower_bound": -5.0}),
    ],
)
def test_what_publishers_and_tools_write_changes_nothing(tmp_path, name, settings):
    assert logprobs(copy_folder(name, tmp_path, **settings)) == logprobs(FIXTURES / name)


def test_dual_chunk_attention_limits_the_context_to_where_it_is_plain_attention(tmp_path):
    chunks = {"chunk_size": 1024, "local_size": 128, "original_max_position_embeddings": 1024}
    assert info(copy_folder("qwen2", tmp_path, dual_chunk_attention_config=chunks))["trained_context"] == 896


@pytest.mark.parametrize("config", PUBLISHED, ids=lambda path: f"{path.parent.parent.name}/{path.stem}")
def test_a_published_config_is_accepted_whole_and_cut_short(tmp_path, config):
    shutil.copy(config, tmp_path / "config.json")
    assert "has neither model.safetensors" in error_message("info", tmp_path)
    twin = run_lockstep("info", config, "--format", "q4_0", "--layers", 1, "--device", "cpu", check=False)
    assert "Layers       1 of width" in twin.stdout, twin.stderr


@pytest.mark.parametrize("file", sorted((SHARED / "models/configs/quant").glob("*.json")), ids=lambda path: path.stem)
def test_a_published_quantization_config_is_accepted(tmp_path, file):
    shutil.copy(FIXTURES / "qwen3/config.json", tmp_path)
    kind = file.name.split(".")[-2]
    if kind == "quantization_config":
        update_json(tmp_path / "config.json", {kind: json.loads(file.read_text())})
    else:
        shutil.copy(file, tmp_path / f"{kind}.json")
    assert "has neither model.safetensors" in error_message("info", tmp_path)


@pytest.mark.parametrize("tensor", ["score.weight", "v_head.summary.weight", "lm_head.bias", "model.embed_norm.weight"])
def test_a_tensor_outside_the_layers_is_never_dropped(tmp_path, tensor):
    folder = copy_folder("qwen3", tmp_path, architectures=None)
    change_tensors(folder, lambda tensors: {tensor: tensors["model.norm.weight"]})
    assert f"{tensor} has no place" in error_message("score", folder, *IDS)


def test_the_towers_for_images_and_sound_are_skipped(tmp_path):
    towers = ["model.vision_tower.a", "model.embed_vision.a", "model.audio_tower.a", "model.visual.a"]
    folder = change_tensors(copy_folder("gemma4", tmp_path), lambda _: dict.fromkeys(towers, ("F32", [1], bytes(4))))
    assert logprobs(folder) == logprobs(FIXTURES / "gemma4")


def test_an_mlx_conversion_is_refused(tmp_path):
    def move_taps(tensors):
        return {
            name: (kind, [shape[0], 4, 1], data) for name, (kind, shape, data) in tensors.items() if "conv1d" in name
        }

    message = error_message("score", change_tensors(copy_folder("qwen3.5", tmp_path), move_taps), *IDS)
    assert "conv1d.weight" in message and "MLX" in message


def add_head(folder, change):
    return change_tensors(folder, lambda tensors: {"lm_head.weight": change(*tensors["model.embed_tokens.weight"])})


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path):
    def last_row_zero(kind, shape, data):
        return kind, shape, data[:-128] + bytes(128)

    tied = add_head(copy_folder("qwen3", tmp_path / "tied"), last_row_zero)
    untied = add_head(copy_folder("qwen3", tmp_path / "untied", tie_word_embeddings=False), last_row_zero)
    assert logprobs(tied) == logprobs(untied) != logprobs(FIXTURES / "qwen3")
    assert logprobs(quantized(tied)) == logprobs(quantized(untied))


@pytest.mark.parametrize("widened", [False, True])
def test_a_stored_copy_of_the_embedding_takes_no_memory(tmp_path, widened):
    def copy(kind, shape, data):
        return ("F32", shape, np.frombuffer(data, "<f2").astype("<f4").tobytes()) if widened else (kind, shape, data)

    with_copy, plain = info(add_head(copy_folder("qwen3", tmp_path), copy)), info(FIXTURES / "qwen3")
    assert with_copy["tied_embeddings"] and with_copy["memory"]["weight_bytes"] == plain["memory"]["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "qwen3.pooling_type", 1),
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.classifier.output_labels", ["yes", "no"]),
        ("qwen3", "general.type", "adapter"),
        ("qwen3", "qwen3.attention.scale", 0.5),
        ("qwen3", "qwen3.final_logit_softcapping", 30.0),
        ("qwen3", "qwen3.attention.sliding_window_pattern", [True, False]),
        ("qwen3", "qwen3.rope.scaling.attn_factor", 1.2),
        ("qwen3", "prism.hadamard.version", 1),
        ("qwen3", "another.tool.rotation", 1),
        ("llama", "llama.expert_count", 8),
        ("qwen2", "qwen2.rope.scaling.yarn_ext_factor", 0.5),
        ("qwen2", "qwen2.rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen2", "qwen2.rope.scaling.yarn_attn_factor", 1.5),
        ("qwen3-moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3-moe", "qwen3moe.expert_weights_scale", 2.5),
        ("qwen3.5-moe", "qwen35moe.attention.sliding_window", 8),
        ("gemma4", "gemma4.attn_logit_softcapping", 50.0),
    ],
)
def test_a_gguf_key_that_is_not_obeyed_is_refused_by_name(tmp_path, name, key, value):
    assert key in error_message("score", rewrite_gguf(f"{name}.gguf", tmp_path / "m.gguf", changed={key: value}), *IDS)


def test_what_llama_cpps_tools_and_their_users_write_changes_nothing(tmp_path):
    keys = {
        "general.base_model.0.name": "Qwen3",
        "general.tags": ["text-generation"],
        "quantize.imatrix.chunks_count": 100,
        "mradermacher.quantize_version": "2",
        "qwen3moe.attention.causal": True,
        "qwen3moe.pooling_type": 0,
        "qwen3moe.expert_shared_feed_forward_length": 0,
        "qwen3moe.rope.scaling.type": "none",
        "qwen3moe.rope.scaling.factor": 4.0,
    }
    edited = rewrite_gguf("qwen3-moe.gguf", tmp_path / "m.gguf", changed=keys)
    assert logprobs(edited) == logprobs(FIXTURES / "qwen3-moe.gguf")


@pytest.mark.parametrize("stated", [0.878, 1 / YARN_SCALE, YARN_SCALE])
def test_the_converters_yarn_attn_factor_gives_the_folders_scale(tmp_path, stated):
    keys = {
        "qwen2.rope.scaling.yarn_attn_factor": stated,
        "qwen2.rope.scaling.yarn_beta_fast": 32.0,
        "qwen2.rope.scaling.yarn_beta_slow": 1.0,
    }
    assert logprobs(rewrite_gguf("qwen2.gguf", tmp_path / "m.gguf", changed=keys)) == logprobs(FIXTURES / "qwen2.gguf")


@pytest.mark.parametrize("scale", [0.878, 1.5])
def test_our_own_files_keep_their_yarn_scale_for_both_programs(tmp_path, scale):
    folder = copy_folder("qwen2", tmp_path, rope_parameters=YARN | {"attention_factor": scale})
    ours = quantized(folder, "f32")
    assert logprobs(ours) == logprobs(folder) != logprobs(FIXTURES / "qwen2")
    assert gguf.GGUFReader(ours).fields["qwen2.rope.scaling.attn_factor"].contents() == pytest.approx(
        scale / YARN_SCALE
    )
    first_format = rewrite_gguf(ours, tmp_path / "first.gguf", without=["qwen2.rope.scaling.attn_factor"])
    assert logprobs(first_format) == logprobs(folder)
    llama_cpps = rewrite_gguf(ours, tmp_path / "theirs.gguf", without=["qwen2.rope.scaling.yarn_attn_factor"])
    assert logprobs(llama_cpps) == pytest.approx(logprobs(folder), abs=1e-2)


@pytest.mark.skipif(not (SHARED / "released").exists(), reason="needs the files that the first release wrote")
@pytest.mark.parametrize(
    ("file", "source", "weight_format"),
    [("qwen2-yarn.q8_0.gguf", "qwen2", "q8_0"), ("qwen3.5.nvfp4.gguf", "qwen3.5-trained", "nvfp4")],
)
def test_a_file_from_the_first_release_means_the_same_model(tmp_path, file, source, weight_format):
    assert logprobs(SHARED / "released" / file) == logprobs(quantized(copy_folder(source, tmp_path), weight_format))


def test_mistral_without_a_window_is_converted_as_llama(tmp_path):
    folder = copy_folder("mistral", tmp_path, sliding_window=None)
    converted = quantized(folder, "f32")
    assert info(converted)["family"] == "Llama"
    assert logprobs(converted) == pytest.approx(logprobs(folder), abs=1e-2)


def test_the_old_key_for_linear_scaling_is_obeyed(tmp_path):
    old = rewrite_gguf("qwen3.gguf", tmp_path / "old.gguf", changed={"qwen3.rope.scale_linear": 4.0})
    new = rewrite_gguf("qwen3.gguf", tmp_path / "new.gguf", changed={"qwen3.rope.scaling.factor": 4.0})
    assert logprobs(old) == logprobs(new) != logprobs(FIXTURES / "qwen3.gguf")


@pytest.mark.parametrize(
    ("kind", "setting"), [("full_attention", {"factor": 8.0}), ("sliding_attention", {"partial_rotary_factor": 0.5})]
)
def test_gemmas_rope_settings_survive_a_conversion(tmp_path, kind, setting):
    folder = copy_folder("gemma4-moe", tmp_path, rope_parameters=GEMMA_ROPE | {kind: GEMMA_ROPE[kind] | setting})
    plain = copy_folder("gemma4-moe", tmp_path / "plain")
    converted = np.array(logprobs(quantized(folder, "f32")))
    assert max(abs(converted - logprobs(folder))) < max(abs(converted - logprobs(plain))) / 3


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ("mistral", {}, "sliding_window"),
        ("kimi-linear", {"linear_lower_bound": -5}, "gate_lower_bound"),
        ("gemma4-moe", {"rope_parameters": GEMMA_ROPE | {"sliding_attention": YARN}}, "sliding_attention"),
    ],
)
def test_quantize_refuses_a_setting_that_gguf_cannot_hold(tmp_path, name, settings, cause):
    folder = copy_folder(name, tmp_path, **settings)
    assert cause in error_message("quantize", folder, "--format", "q8_0", "-o", tmp_path / "m.gguf")
