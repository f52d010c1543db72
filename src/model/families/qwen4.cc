// Qwen3.5's layers over gated residual streams, with an indexer on its attention and a table of n-grams.
#include <algorithm>
#include <array>

#include "backend/step.h"
#include "model/families/qwen4_ngrams.h"
#include "model/families/qwen_hybrid.h"
#include "model/sublayers/gated_streams.h"
#include "model/sublayers/indexed_attention.h"

namespace lockstep {
namespace {

constexpr std::array kNames = std::to_array<TensorName>({
    {"attn_norm.weight", "attn_hyper_connection.hc_norm.weight", "hc_attn_norm.weight"},
    {"ffn_norm.weight", "mlp_hyper_connection.hc_norm.weight", "hc_ffn_norm.weight"},
    {"output_norm.weight", "model.hyper_connection_mixer.hc_norm.weight", "output_hc_norm.weight"},
    {"nextn.enorm.weight", "/mtp.pre_fc_norm_embedding.weight"},
    {"nextn.hnorm.weight", "/mtp.pre_fc_norm_hidden.weight"},
    {"nextn.shared_head_norm.weight", "/mtp.hyper_connection_mixer.hc_norm.weight", "nextn.hc_head_norm.weight"},
});

void adjust(TensorSpec& spec) {
  centre_norms(spec);
  // Random gates let half of the streams through to the head.
  if (spec.use == Use::kHead) spec.twin_gain *= 2;
}

// `usual_heads` is transformers' default, which differs between the families.
IndexedAttention describe_indexed_attention(const Field& config, ModelDescription& model, int usual_heads) {
  const Attention attention = describe_gated_attention(config, model);
  if (attention.input_bias) config.refuse("\"attention_bias\" is not supported in this family");
  config["indexer_kv_heads"].expect("1");
  const int pool = config["indexer_compress_ratio"].count(kPageTokens, 4);
  const int tokens = config["indexer_budget"].count(kMaxContext, 2048);
  if (tokens % pool != 0) config.refuse("the indexer cannot choose {} tokens in pools of {}", tokens, pool);
  const IndexerShape indexer{config["indexer_n_heads"].count(kMaxHeads, usual_heads),
                             config["indexer_head_dim"].count(kMaxHeadSize, 256), pool, tokens / pool};
  if (indexer.head_size < attention.shape.rotary_size) {
    config.refuse("RoPE cannot turn {} of the indexer's {} dimensions", attention.shape.rotary_size, indexer.head_size);
  }
  return {{attention.shape, indexer}, attention.rope};
}

ModelDescription describe(const Field& config, const AnyBranch& mlp, int usual_index_heads) {
  ModelDescription model = describe_stack(config);
  model.normed_streams = config["hc_count"].integer_or(kStreams);
  if (model.normed_streams != kStreams) {
    config.refuse("{} residual streams are not supported, only {}", model.normed_streams, kStreams);
  }
  const GatedStreams streams{.rank = config["hc_lowrank"].count(kMaxWidth, 320)};
  const IndexedAttention attention = describe_indexed_attention(config, model, usual_index_heads);
  DeltaRule delta_rule = describe_gated_deltanet(config);
  const Field gate = config["output_gate_type"].otherwise(config["hidden_act"]);
  delta_rule.shape.sigmoid_gate = gate && gate.one_of({"silu", "sigmoid"}) == "sigmoid";
  for (const bool attends : attending_layers(config, model, "indexed_attention")) {
    model.add_layer(attends ? AnyBranch(attention) : delta_rule, mlp, streams);
  }
  for (const auto& [layer, ngrams] : describe_ngrams(config, model)) {
    model.sublayers[size_t{2} * layer].residual = GatedStreams{streams.rank, ngrams};
  }
  // transformers' own count of its caches, and settings of the MTP head, whose drafts never change a result.
  config.ignore({"number_of_conv_states", "mtp"});
  if (config.first_of({"mtp_num_hidden_layers", "num_mtp_layers"}).integer_or(0) > 0) {
    model.draft = {.prefix = kQwenDraftPrefix};
    model.add_layer(attention, mlp, streams);
  }
  return model;
}

ModelDescription describe_dense(const Field& config) { return describe(config, describe_mlp(config), 16); }

ModelDescription describe_sparse(const Field& config) {
  Moe moe = describe_moe_with_shared_expert(config);
  moe.shape.renormalize = config["norm_topk_prob"].boolean_or(true);
  return describe(config, moe, 4);
}

void read(GgufKeyReader& header) {
  read_qwen_hybrid_moe(header);
  header.config["output_gate_type"] = "sigmoid";
  header.pass_integer("hyper_connection.count", "hc_count", true);
  header.pass_integer("hyper_connection.low_rank", "hc_lowrank", true);
  header.pass_integer("attention.indexer.head_count", "indexer_n_heads", true);
  header.pass_integer("attention.indexer.key_length", "indexer_head_dim", true);
  header.pass_integer("attention.indexer.top_k", "indexer_budget", true);
  header.pass_integer("attention.compress_ratios", "indexer_compress_ratio", true);
  if (header.config["indexer_compress_ratio"] == 0) {
    fail(
        "attention.compress_ratios is 0 in every layer, so the file has lost the size of the indexer's pools; use the "
        "model's folder, or convert that with `lockstep quantize`");
  }
  read_gguf_ngrams(header);
}

void write(const ModelDescription& model, GgufKeyWriter& header) {
  if (!model.branches<Moe>(Place::kMlp).front()->shape.renormalize) GgufKeyWriter::refuse("norm_topk_prob");
  for (const DeltaRule* delta_rule : model.branches<DeltaRule>(Place::kMixer)) {
    if (delta_rule != nullptr && !delta_rule->shape.sigmoid_gate) GgufKeyWriter::refuse("output_gate_type");
  }
  write_qwen_hybrid(model, header);
  header.integer("hyper_connection.count", kStreams);
  header.integer("hyper_connection.low_rank", model.sublayers.front().residual.as<GatedStreams>()->rank);
  std::vector<int64_t> pools;
  for (const IndexedAttention* attention : model.branches<IndexedAttention>(Place::kMixer)) {
    pools.push_back(attention != nullptr ? attention->shape.indexer.pool_tokens : 0);
    if (attention == nullptr) continue;
    write_gguf_attention({.shape = attention->shape.attention, .rope = attention->rope}, header);
    write_rope_sections(attention->shape.attention, header);
    write_gguf_indexer(attention->shape.indexer, header);
  }
  header.integers("attention.compress_ratios", pools);
  write_gguf_ngrams(model, header);
}

const RegisterFamily kQwen4Exp({.name = "Qwen4-Exp",
                                .model_type = "qwen4_exp",
                                .transformers_class = "Qwen4ExpForCausalLM",
                                .describe = describe_sparse,
                                .gguf_architecture = "qwen4exp",
                                .read_gguf = read,
                                .write_gguf = write,
                                .names = kNames,
                                .adjust = adjust,
                                .cut_config = cut_ngram_layers,
                                .fit_to_folder = fit_ngrams_to_folder});

// The same architecture under its final name. GGUF knows it by the first alone.
const RegisterFamily kQwen4Moe({.name = "Qwen4-MoE",
                                .model_type = "qwen4_moe",
                                .transformers_class = "Qwen4MoeForCausalLM",
                                .describe = describe_sparse,
                                .gguf_architecture = "qwen4exp",
                                .write_gguf = write,
                                .names = kNames,
                                .adjust = adjust,
                                .cut_config = cut_ngram_layers,
                                .fit_to_folder = fit_ngrams_to_folder});

const RegisterFamily kQwen4({.name = "Qwen4",
                             .model_type = "qwen4",
                             .transformers_class = "Qwen4ForCausalLM",
                             .describe = describe_dense,
                             .names = kNames,
                             .adjust = adjust});

}  // namespace
}  // namespace lockstep
