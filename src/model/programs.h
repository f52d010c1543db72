// Puts a model's sublayers between its embedding and its LM head.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "model/executor.h"
#include "model/sublayers/builder.h"

namespace lockstep {

// Each runs the operations of a step. They may depend only on how many outputs, hidden rows and routed experts it
// wants, since a back end replays them for other steps.
using Programs = std::map<Program, std::function<void(Operations&, Cache&, const Step&)>>;

// The rows that a stage's layers start from, and those that they leave for the next stage or the heads. One stage's
// `leaving` and the next one's `entering` match, item by item.
struct StageRows {
  std::vector<Rows*> entering;
  std::vector<Rows*> leaving;
};

Blueprint make_blueprint(const ModelDescription& description, bool with_draft_head, Stage stage = {});
// `loaded` is made of the same blueprint.
Programs make_programs(const ModelDescription& description, bool with_draft_head, const Loaded& loaded, Stage stage,
                       StageRows& rows);

// Every tensor that a file of that layout holds for the model, under its family's names.
std::vector<TensorSpec> tensor_specs(ModelDescription description, Layout layout);

// A config does not say whether the files hold these.
inline constexpr TensorKind kEmbedding{"token_embd.weight", "model.embed_tokens.weight", Use::kEmbedding, 0};
inline constexpr TensorKind kHead{"output.weight", "lm_head.weight", Use::kHead, 1};
inline constexpr TensorKind kDraftJoin{"nextn.eh_proj.weight", "eh_proj.weight", Use::kSmall, 37};
inline constexpr TensorKind kDraftEmbedding{"nextn.embed_tokens.weight", "embed_tokens.weight", Use::kProjection, 39};
inline constexpr TensorKind kDraftHead{"nextn.shared_head_head.weight", "shared_head.head.weight", Use::kProjection,
                                       40};

}  // namespace lockstep
