#include <algorithm>
#include <array>

#include "backend/step.h"
#include "model/families/latent_hybrid.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {Role::kIndexQuery, "self_attn.indexer.wq_b.weight"},
    {Role::kIndexKey, "self_attn.indexer.wk.weight"},
    {Role::kIndexNorm, "self_attn.indexer.k_norm.weight"},
    {Role::kIndexBias, "self_attn.indexer.k_norm.bias"},
    {Role::kIndexWeights, "self_attn.indexer.weights_proj.weight"},
    {Role::kPoolGate, "self_attn.indexer.index_kpool_compress_gate"},
    {Role::kPoolBias, "self_attn.indexer.index_kpool_compress_ape"},
    {Role::kMixerMixing, "hc_attn_fn"},
    {Role::kMixerMixingBase, "hc_attn_base"},
    {Role::kMixerMixingScales, "hc_attn_scale"},
    {Role::kFeedForwardMixing, "hc_ffn_fn"},
    {Role::kFeedForwardMixingBase, "hc_ffn_base"},
    {Role::kFeedForwardMixingScales, "hc_ffn_scale"},
    {Role::kSharedGate, "mlp.shared_experts.gate_proj.weight"},
    {Role::kSharedUp, "mlp.shared_experts.up_proj.weight"},
    {Role::kSharedDown, "mlp.shared_experts.down_proj.weight"},
    {Role::kDraftEmbeddingNorm, "enorm.weight"},
    {Role::kDraftHiddenNorm, "hnorm.weight"},
    {Role::kDraftJoin, "eh_proj.weight"},
    {Role::kDraftFinalNorm, "shared_head.norm.weight"},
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

ModelDescription describe(const Field& config) {
  const Gating gating{.limit = static_cast<float>(config["swiglu_limit"].positive(10))};
  const LatentHybridDefaults defaults{.decay_floor = -5, .routed_scale = 2.5, .gating = gating, .has_indexer = true};
  ModelDescription description = describe_latent_hybrid(config, defaults);
  config["mhc"].expect("true");
  const int streams = config["hc_mult"].integer_or(kStreams);
  if (streams != kStreams) config.refuse("{} residual streams are not supported, only {}", streams, kStreams);
  description.latent_epsilon = description.norm_epsilon;
  description.mixing_epsilon = static_cast<float>(config["hc_eps"].positive(1e-6));
  description.mixing_rounds = config["hc_sinkhorn_iters"].count(kMaxMixingRounds, 20);

  const IndexerShape indexer = describe_indexer(config);
  for (LayerDescription& layer : description.layers) {
    layer.residual = Residual::kMixed;
    if (auto* latent = std::get_if<LatentShape>(&layer.mixer)) latent->indexer = indexer;
  }
  if (config["num_nextn_predict_layers"].integer_or(0) > 0) {
    LayerDescription& draft = description.draft_layer.emplace(describe_sparse_latent_layer(config, defaults));
    std::get<LatentShape>(draft.mixer).indexer = indexer;
  }
  return description;
}

}  // namespace

const Family kGlm5Next{.name = "GLM-5.3-Flash",
                       .model_type = "glm5_next",
                       .transformers_class = "Glm5NextForConditionalGeneration",
                       .describe = describe,
                       .draft_among_layers = true,
                       .names = kNames};

}  // namespace lockstep
