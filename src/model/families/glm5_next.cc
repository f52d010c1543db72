#include <algorithm>
#include <array>

#include "backend/step.h"
#include "model/families/latent_hybrid.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {"ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight"},
    {"ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight"},
    {"ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight"},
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

const RegisterFamily kGlm5Next({.name = "GLM-5.3-Flash",
                                .model_type = "glm5_next",
                                .transformers_class = "Glm5NextForConditionalGeneration",
                                .describe = describe,
                                .names = kNames,
                                .cut_config = cut_layer_numbers});

}  // namespace
}  // namespace lockstep
