#include "model/programs.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "backend/vision.h"
#include "model/family.h"

namespace lockstep {
namespace {

constexpr TensorKind kFinalNorm{"output_norm.weight", "model.norm.weight", Use::kNorm, 2};
constexpr TensorKind kMixerNorm{"attn_norm.weight", "input_layernorm.weight", Use::kNorm, 3};
constexpr TensorKind kMlpNorm{"ffn_norm.weight", "post_attention_layernorm.weight", Use::kNorm, 23};
constexpr TensorKind kDraftEmbeddingNorm{"nextn.enorm.weight", "enorm.weight", Use::kNorm, 35};
constexpr TensorKind kDraftHiddenNorm{"nextn.hnorm.weight", "hnorm.weight", Use::kNorm, 36};
constexpr TensorKind kDraftFinalNorm{"nextn.shared_head_norm.weight", "shared_head.norm.weight", Use::kNorm, 38};
constexpr float kTwinLogitGain = 2;

// The trunk or the draft head: sublayers over one residual, and an LM head.
struct Stack {
  const Matrix* embedding = nullptr;
  Rows* residual = nullptr;
  std::vector<std::pair<Branch, Joint>> sublayers;
  size_t through_last_mixer = 0;  // so many sublayers fill the cache
  Entry head_entry;               // or that of the next stage's first sublayer
  std::vector<Rows*> lasting;     // all that later sublayers may read, beside their normalised input
  const Matrix* head = nullptr;
  float logit_cap = 0;
  Rows* selected = nullptr;
  Rows* logits = nullptr;
  Rows* held = nullptr;
  Rows* counts = nullptr;
  int first_layer = 0;

  void enter(Operations& ops) const {
    const Joint& first = sublayers.front().second;
    if (first.start) first.start(ops);
    if (first.entry.read) {
      first.entry.read(ops);
    } else {
      ops.normalize(*residual, first.entry.norm, *first.entry.normalized);
    }
  }

  // Deepstack: each further part of the step's embeddings is added after one of the model's first layers.
  void run_sublayers(Operations& ops, Cache& cache, size_t count, int embedding_parts = 1) const {
    const bool only_caches = count < sublayers.size();
    for (size_t index = 0; index < count; ++index) {
      const Entry& next = index + 1 < sublayers.size() ? sublayers[index + 1].second.entry : head_entry;
      sublayers[index].first.forward({ops, cache, *residual, sublayers[index].second, next, only_caches});
      if (const int part = first_layer + static_cast<int>(index + 1) / 2; index % 2 == 1 && part < embedding_parts) {
        ops.vision()->add_embeddings(part, *residual);
        ops.normalize(*residual, next.norm, *next.normalized);
      }
    }
  }

  // A tile of outputs at a time, which bounds the memory for logits.
  void run_head(Operations& ops, const Step& step) const {
    const int outputs = static_cast<int>(step.outputs.size());
    for (int first = 0; first < outputs; first += logits->capacity) {
      ops.select_outputs(*head_entry.normalized, held, first, std::min(logits->capacity, outputs - first), *selected);
      ops.project(*selected, *head, *logits);
      if (logit_cap > 0) ops.soft_cap(*logits, logit_cap);
      ops.sample(*logits, counts, first);
    }
  }
};

int norm_width(const ModelDescription& model) { return model.normed_streams * model.hidden; }

Entry make_entry(Builder& builder, const Norm& norm, std::string_view rows = Branch{}.input) {
  return {norm, builder.rows(rows, builder.model.hidden, RowsKind::kNormalized)};
}

Branch build_branch(Builder& builder, const Sublayer& sublayer, bool is_here) {
  const bool entry_is_here = std::exchange(builder.is_here, is_here);
  builder.in_branch = true;
  Branch branch = sublayer.branch.build(builder);
  builder.in_branch = false;
  builder.is_here = entry_is_here;
  return branch;
}

std::shared_ptr<Stack> build_stack(Builder& builder, bool is_draft) {
  const ModelDescription& model = builder.model;
  builder.is_here = builder.stage.is_last();
  builder.residual = builder.rows(is_draft ? "draft residual" : "residual", model.hidden, RowsKind::kFloat);
  auto stack = std::make_shared<Stack>(
      Stack{.residual = builder.residual,
            .logit_cap = model.logit_cap,
            .selected = builder.rows({"selected", RowsKind::kNormalized, model.hidden, RowsFor::kOutputs}),
            .logits = builder.rows({"logits", RowsKind::kFloat, model.vocabulary, RowsFor::kOutputs}),
            .held = builder.rows({"held", RowsKind::kNormalized, model.hidden, RowsFor::kSequences}),
            .counts = builder.rows({"token counts", RowsKind::kFloat, model.vocabulary, RowsFor::kSequences})});
  for (const Sublayer& sublayer : model.sublayers) {
    if ((sublayer.layer == model.draft_index()) != is_draft) continue;
    builder.layer = sublayer.layer;
    builder.place = sublayer.place;
    const bool is_own = builder.stage.holds(sublayer.layer);
    // A sublayer ends by entering the next, so a stage also holds the entry that follows its own sublayers.
    const bool follows = sublayer.layer == builder.stage.end_layer && sublayer.place == Place::kMixer;
    builder.is_here = is_own || follows;
    const Norm norm = builder.norm(sublayer.place == Place::kMixer ? kMixerNorm : kMlpNorm, norm_width(model));
    const Branch branch = build_branch(builder, sublayer, is_own);
    builder.entry = make_entry(builder, norm, branch.input);
    const Joint joint = sublayer.residual.build(builder);
    std::erase(builder.lasting_rows, joint.entry.normalized);
    std::erase(builder.lasting_rows, joint.branch);
    if (follows) stack->head_entry = joint.entry;
    if (!is_own) continue;
    stack->sublayers.emplace_back(branch, joint);
    if (sublayer.place == Place::kMixer && !branch.only_reads_cache)
      stack->through_last_mixer = stack->sublayers.size();
    ++builder.blueprint.summaries[sublayer.place][branch.summary];
  }
  stack->lasting = builder.lasting_rows;
  builder.is_here = builder.stage.is_last();
  return stack;
}

std::shared_ptr<const Stack> build_trunk(Builder& builder, bool feeds_draft, Programs& programs) {
  const ModelDescription& model = builder.model;
  TensorSpec& table = builder.tensor(kEmbedding, model.vocabulary, model.hidden);
  TensorSpec& head = model.tied_embeddings ? table : builder.tensor(kHead, model.vocabulary, model.hidden);
  table.twin_gain = std::sqrt(static_cast<float>(model.hidden));
  head.twin_gain = kTwinLogitGain;
  const Stage stage = builder.stage;
  const bool heads_read_table = model.tied_embeddings || (feeds_draft && !model.draft->has_embedding);
  builder.is_here = stage.is_first() || (stage.is_last() && heads_read_table);
  const Matrix* embedding = builder.matrix({&table});
  builder.is_here = stage.is_last();
  const Norm final_norm = builder.norm(kFinalNorm, norm_width(model));
  builder.is_here = stage.is_first();
  const std::shared_ptr<Stack> trunk = build_stack(builder, false);
  builder.layer = kNoLayer;
  trunk->embedding = embedding;
  trunk->first_layer = stage.first_layer;
  if (stage.is_last()) {
    trunk->head_entry = trunk->sublayers.back().second.head_entry(builder, make_entry(builder, final_norm));
  }
  trunk->head = model.tied_embeddings ? embedding : builder.matrix({&head});

  const auto layers = [trunk, stage, scale = model.embedding_scale](Operations& ops, Cache& cache, const Step& step,
                                                                    bool only_caches) {
    if (stage.is_last()) ops.count_tokens(*trunk->counts);
    if (stage.is_first()) {
      ops.embed(*trunk->embedding, *trunk->residual);
      if (scale != 1) ops.scale(*trunk->residual, scale);
      ops.place_embeddings(*trunk->residual);
      trunk->enter(ops);
    }
    trunk->run_sublayers(ops, cache, only_caches ? trunk->through_last_mixer : trunk->sublayers.size(),
                         step.embedding_parts);
    if (stage.is_last()) ops.keep_hidden(*trunk->residual, trunk->head_entry.norm);
  };
  programs[Program::kTrunkLayers] = [layers](Operations& ops, Cache& cache, const Step& step) {
    layers(ops, cache, step, false);
  };
  if (!stage.is_last()) return trunk;
  programs[Program::kTrunkOutputs] = [trunk](Operations& ops, Cache& /*cache*/, const Step& step) {
    ops.hold_rows(*trunk->head_entry.normalized, *trunk->held);
    trunk->run_head(ops, step);
  };
  programs[Program::kTrunk] = [=](Operations& ops, Cache& cache, const Step& step) {
    // Nothing reads the last MLP of a chunk in the middle of a prompt, unless a draft head does.
    layers(ops, cache, step,
           !feeds_draft && step.outputs.empty() && step.hidden_rows.empty() && step.routed_experts == 0);
    trunk->run_head(ops, step);
  };
  return trunk;
}

DraftInput plain_draft_input(Builder& builder, const Norm& embedding_norm, const Norm& hidden_norm,
                             const std::shared_ptr<const Stack>& trunk, const std::shared_ptr<const Stack>& draft) {
  const int hidden = builder.model.hidden;
  const Matrix* join = builder.matrix({&builder.tensor(kDraftJoin, hidden, 2 * hidden)});
  Rows* joined = builder.rows("draft joined", 2 * hidden);
  return [=](Operations& ops, const Rows& embedded, bool is_deeper) {
    const Stack& earlier = is_deeper ? *draft : *trunk;
    ops.join_draft_input(embedded, embedding_norm, *earlier.residual, earlier.head_entry.norm, hidden_norm, *joined);
    ops.project(*joined, *join, *draft->residual);
  };
}

// The MTP head joins a hidden state with the next token's embedding, and passes them through one more layer.
void build_draft(Builder& builder, const DraftHead& own, const std::shared_ptr<const Stack>& trunk,
                 Programs& programs) {
  const int hidden = builder.model.hidden;
  const auto table = [&](const TensorKind& kind) {
    return builder.matrix({&builder.tensor(kind, builder.model.vocabulary, hidden)});
  };
  const std::shared_ptr<Stack> draft = build_stack(builder, true);
  const Norm embedding_norm = builder.norm(kDraftEmbeddingNorm, hidden);
  const Norm hidden_norm = builder.norm(kDraftHiddenNorm, norm_width(builder.model));
  const Joint& joint = draft->sublayers.front().second;
  const DraftInput input = joint.draft_input ? joint.draft_input(builder, embedding_norm, hidden_norm)
                                             : plain_draft_input(builder, embedding_norm, hidden_norm, trunk, draft);
  draft->head_entry =
      joint.head_entry(builder, make_entry(builder, builder.norm(kDraftFinalNorm, norm_width(builder.model))));
  draft->embedding = own.has_embedding ? table(kDraftEmbedding) : trunk->embedding;
  draft->head = own.has_head ? table(kDraftHead) : trunk->head;
  Rows* embedded = builder.rows("draft embedded", hidden, RowsKind::kFloat);

  const auto at_depth = [=](bool is_deeper) {
    return [=](Operations& ops, Cache& cache, const Step& step) {
      ops.embed(*draft->embedding, *embedded);
      input(ops, *embedded, is_deeper);
      draft->enter(ops);
      draft->run_sublayers(ops, cache, draft->sublayers.size());
      draft->run_head(ops, step);
    };
  };
  programs[Program::kFirstDraft] = at_depth(false);
  programs[Program::kDeeperDraft] = at_depth(true);
}

Programs build(Builder& builder, bool with_draft_head, StageRows& rows) {
  Programs programs;
  const bool has_draft = with_draft_head && builder.model.draft && builder.stage.is_last();
  const auto trunk = build_trunk(builder, has_draft, programs);
  rows = {trunk->lasting, trunk->lasting};
  rows.entering.push_back(trunk->sublayers.front().second.entry.normalized);
  rows.leaving.push_back(trunk->head_entry.normalized);
  if (has_draft) build_draft(builder, *builder.model.draft, trunk, programs);
  return programs;
}

}  // namespace

Blueprint make_blueprint(const ModelDescription& description, bool with_draft_head, Stage stage) {
  Builder builder(description, nullptr, stage);
  StageRows unused;
  build(builder, with_draft_head, unused);
  return std::move(builder.blueprint);
}

Programs make_programs(const ModelDescription& description, bool with_draft_head, const Loaded& loaded, Stage stage,
                       StageRows& rows) {
  Builder builder(description, &loaded, stage);
  return build(builder, with_draft_head, rows);
}

std::vector<TensorSpec> tensor_specs(ModelDescription description, Layout layout) {
  description.layout = layout;
  const Family& family = *description.family;
  std::vector<TensorSpec> specs;
  for (TensorSpec& spec : make_blueprint(description, true).tensors) {
    for (const TensorName& own : family.names) {
      if (own.name != spec.name) continue;
      if (!own.safetensors.empty()) spec.safetensors = own.safetensors;
      if (!own.gguf.empty()) spec.gguf = own.gguf;
    }
    if (family.adjust != nullptr) family.adjust(spec);
    specs.push_back(std::move(spec));
  }
  return specs;
}

}  // namespace lockstep
