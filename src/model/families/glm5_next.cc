#include <algorithm>
#include <array>
#include <vector>

#include "backend/step.h"
#include "model/families/latent_hybrid.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {"ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight"},
    {"ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight"},
    {"ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight"},
    {"hc_attn_fn", "", "hc_attn_fn.weight"},
    {"hc_attn_base", "", "hc_attn_base.weight"},
    {"hc_attn_scale", "", "hc_attn_scale.weight"},
    {"hc_ffn_fn", "", "hc_ffn_fn.weight"},
    {"hc_ffn_base", "", "hc_ffn_base.weight"},
    {"hc_ffn_scale", "", "hc_ffn_scale.weight"},
    {"indexer.pool_gate", "", "indexer_compressor_gate.weight"},
    {"indexer.pool_bias", "", "indexer_compressor_ape.weight"},
});

constexpr int kMaxMixingRounds = 1000;

IndexerShape describe_indexer(const Field& config) {
  const auto is_own = [](const std::string& type) { return type == "full"; };
  if (!std::ranges::all_of(config["indexer_types"].strings(), is_own) || config["index_topk_freq"].integer_or(1) > 1) {
    config.refuse("layers that share another's indexer are not supported");
  }
  // The offset counts only where layers share, no dimension turns, and drafts never change a result.
  config.ignore({"index_skip_topk_offset", "indexer_rope_interleave", "index_share_for_mtp_iteration"});
  if (!config["index_kpool_always_select_tail"].boolean_or(true) || !config["index_kpool_compress"].boolean_or(true)) {
    config.refuse("the indexer must pool its keys and always select the unfinished pool");
  }
  if (config["q_lora_rank"].integer_or(0) < 1) config.refuse("the indexer needs \"q_lora_rank\"");
  const int pool = config["index_kpool"].count(kPageTokens);
  const int tokens = config["index_topk"].count(kMaxContext);
  if (tokens % pool != 0) config.refuse("the indexer cannot choose {} tokens in pools of {}", tokens, pool);
  return {config["index_n_heads"].count(kMaxHeads), config["index_head_dim"].count(kMaxHeadSize), pool, tokens / pool};
}

HyperConnections describe_hyper_connections(const Field& config) {
  config["mhc"].expect("true");
  const int streams = config["hc_mult"].integer_or(kStreams);
  if (streams != kStreams) config.refuse("{} residual streams are not supported, only {}", streams, kStreams);
  return {static_cast<float>(config["hc_eps"].positive(1e-6)), config["hc_sinkhorn_iters"].count(kMaxMixingRounds, 20)};
}

ModelDescription describe(const Field& config) {
  LatentHybrid parts{.mla = describe_mla(config),
                     .moe = describe_sigmoid_moe(config, 2.5),
                     .residual = describe_hyper_connections(config),
                     .usual_decay_floor = -5};
  parts.mla.shape.indexer = describe_indexer(config);
  parts.mla.norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(kLatentHybridEpsilon));
  parts.moe.shape.gating.limit = static_cast<float>(config["swiglu_limit"].positive(10));
  ModelDescription model = describe_latent_hybrid(config, parts);
  if (config["num_nextn_predict_layers"].integer_or(0) > 0) {
    model.draft = {.prefix = fmt::format("model.layers.{}.", model.layers)};
    model.add_layer(parts.mla, parts.moe, PlainResidual{});
  }
  return model;
}

// GGUF has a limit for each layer's routed experts, and one for its other MLP.
void read_swiglu_limit(GgufKeyReader& header) {
  const auto routed = header.metadata.reals(header.use("swiglu_clamp_exp"));
  const auto others = header.metadata.reals(header.use("swiglu_clamp_shexp"));
  const auto is_first = [&](double limit) { return limit == routed.front(); };
  if (routed.empty() || !std::ranges::all_of(routed, is_first) || !std::ranges::all_of(others, is_first)) {
    header.refuse("swiglu_clamp_exp", "must be given, and the same for all MLPs");
  }
  header.config["swiglu_limit"] = routed.front();
}

void read(GgufKeyReader& header) {
  const GgufMetadata& metadata = header.metadata;
  Json& config = header.config;
  read_gguf_latent_hybrid(header);
  read_swiglu_limit(header);
  config["num_nextn_predict_layers"] = config.value("mtp_num_hidden_layers", int64_t{0});
  config["linear_lower_bound"] = metadata.get_real(header.use("kda.gate_lower_bound"));
  header.pass_integer("attention.indexer.head_count", "index_n_heads", true);
  header.pass_integer("attention.indexer.key_length", "index_head_dim", true);
  header.pass_integer("attention.indexer.top_k", "index_topk", true);
  header.pass_integer("attention.indexer.kpool", "index_kpool", true);
  config["index_kpool_always_select_tail"] =
      metadata.find_bool(header.use("attention.indexer.kpool_select_tail")).value_or(true);
  for (const int64_t is_own : metadata.integers(header.use("attention.indexer.types"))) {
    config["indexer_types"].push_back(is_own != 0 ? "full" : "shared");
  }
  header.use("attention.indexer.index_share_mtp");  // Drafts never change a result.
  header.pass_integer("hyper_connection.count", "hc_mult", true);
  header.pass_integer("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters", true);
  config["hc_eps"] = metadata.get_real(header.use("hyper_connection.epsilon"));
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  write_gguf_latent_hybrid(model, header);
  float limit = 0;
  for (const Sublayer& sublayer : model.sublayers) {
    if (const auto* kda = sublayer.branch.as<DeltaRule>()) {
      if (kda->shape.decay_floor == 0) GgufKeyWriter::refuse("gate_lower_bound");
      header.real("kda.gate_lower_bound", kda->shape.decay_floor);
    } else if (const auto* mla = sublayer.branch.as<Mla>()) {
      const IndexerShape& indexer = mla->shape.indexer;
      write_gguf_indexer(indexer, header);
      header.integer("attention.indexer.kpool", indexer.pool_tokens);
      header.real("attention.layer_norm_epsilon", kIndexEpsilon);
    } else if (const auto* moe = sublayer.branch.as<Moe>()) {
      limit = moe->shape.gating.limit;
      header.metadata.set_bool(header.name("expert_weights_norm"), moe->shape.renormalize);
    }
  }
  const std::vector<double> limits(model.branches<Mlp>(Place::kMlp).size(), limit);
  for (const char* key : {"swiglu_clamp_exp", "swiglu_clamp_shexp"})
    header.metadata.set_reals(header.name(key), limits);
  const auto* streams = model.sublayers.front().residual.as<HyperConnections>();
  header.integer("hyper_connection.count", kStreams);
  header.integer("hyper_connection.sinkhorn_iterations", streams->sinkhorn_rounds);
  header.real("hyper_connection.epsilon", streams->epsilon);
}

const RegisterFamily kGlm5Next({.name = "GLM-5.3-Flash",
                                .model_type = "glm5_next",
                                .transformers_class = "Glm5NextForConditionalGeneration",
                                .describe = describe,
                                .gguf_architecture = "glm5-next",
                                .other_gguf_architecture = "glm5next",
                                .read_gguf = read,
                                .write_gguf = write,
                                .names = kNames,
                                .cut_config = cut_layer_numbers});

}  // namespace
}  // namespace lockstep
