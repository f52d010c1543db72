#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "model/description.h"
#include "model/executor.h"

namespace lockstep {

// A model on a back end: its weights, and the rows that each operation writes. It owns none of them.

struct AttentionMixer {
  const Matrix* input = nullptr;
  Rows* projected = nullptr;
  AttentionWeights weights;
};

struct DeltaMixer {
  const Matrix* input = nullptr;
  Rows* projected = nullptr;
  DeltaWeights weights;
  const GroupedMatrix* widen_gates = nullptr;  // this and the next for KDA
  Rows* gates = nullptr;
};

struct QueryBottleneck {
  const Matrix* input = nullptr;
  Rows* low = nullptr;
  Norm norm;
  Rows* normalized = nullptr;
};

struct LatentMixer {
  const Matrix* key_input = nullptr;
  Rows* keys = nullptr;
  std::optional<QueryBottleneck> bottleneck;
  const Matrix* query_input = nullptr;
  Rows* queries = nullptr;
  const GroupedMatrix* absorb = nullptr;
  Rows* absorbed = nullptr;
  LatentWeights weights;
  Rows* attended = nullptr;
  const GroupedMatrix* expand = nullptr;
};

struct PlainFeedForward {
  const Matrix* gate_up = nullptr;
  const Matrix* down = nullptr;
  Rows* inner = nullptr;
};

struct ExpertFeedForward {
  const Experts* experts = nullptr;
};

// The experts and their router read the stream through norms of their own.
struct TwoFeedForwards {
  PlainFeedForward plain;
  Norm plain_branch_norm;
  Norm expert_norm;
  Rows* expert_input = nullptr;
  Norm router_norm;
  Rows* router_input = nullptr;
  const Experts* experts = nullptr;
  Rows* expert_branch = nullptr;
  Norm expert_branch_norm;
};

// How a sublayer, or the head, reads the residual.
struct Entry {
  Norm norm;
  Rows* normalized = nullptr;
  const Vector* mixing_matrix = nullptr;  // this and the next for a sublayer with Residual::kMixed
  MixingWeights mixing;
};

// How a sublayer's branch joins it.
struct Exit {
  Residual residual = Residual::kPlain;
  Norm branch_norm;  // this and the next for Residual::kNormed
  float factor = 1;
};

struct Layer {
  Entry mixer_entry;
  std::variant<AttentionMixer, DeltaMixer, LatentMixer> mixer;
  Rows* mixed = nullptr;
  const Matrix* mixer_output = nullptr;
  Exit mixer_exit;
  Entry feed_forward_entry;
  std::variant<PlainFeedForward, ExpertFeedForward, TwoFeedForwards> feed_forward;
  Exit feed_forward_exit;
};

// The trunk or the draft head.
struct Stack {
  const Matrix* embedding = nullptr;
  Rows* stream = nullptr;
  std::vector<Layer> layers;
  Entry head_entry;
  const Matrix* head = nullptr;
};

struct DraftHead {
  Rows* embedded = nullptr;
  Norm embedding_norm;
  Norm hidden_norm;
  Rows* joined = nullptr;
  const Matrix* join = nullptr;
  Stack stack;
};

struct Network {
  Stack trunk;
  std::optional<DraftHead> draft;
  Cache* cache = nullptr;
  float embedding_scale = 1;
  float logit_cap = 0;
  // Each of these three is null where no layer needs it.
  Rows* branch = nullptr;
  Rows* streams = nullptr;
  Rows* mixing = nullptr;
  Rows* selected = nullptr;
  Rows* logits = nullptr;
};

// The forward pass: the operations of one step with `outputs` outputs.
void run_program(Operations& backend, const Network& network, Program program, int outputs);

}  // namespace lockstep
