#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "model/executor.h"

namespace lockstep {

// A model on a back end: its weights, and the rows that each operation writes. It owns none of them.

struct PlainFeedForward {
  const Matrix* gate_up = nullptr;
  const Matrix* down = nullptr;
  Rows* inner = nullptr;
};

struct ExpertFeedForward {
  const Experts* experts = nullptr;
  Rows* input = nullptr;
};

struct Layer {
  Norm mixer_norm;
  const Matrix* mixer_input = nullptr;
  Rows* projected = nullptr;
  std::variant<AttentionWeights, DeltaWeights> mixer;
  Rows* mixed = nullptr;
  const Matrix* mixer_output = nullptr;
  Norm feed_forward_norm;
  std::variant<PlainFeedForward, ExpertFeedForward> feed_forward;
};

// The trunk or the draft head.
struct Stack {
  const Matrix* embedding = nullptr;
  Rows* stream = nullptr;
  std::vector<Layer> layers;
  Norm final_norm;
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
  Rows* normalized = nullptr;
  Rows* selected = nullptr;
  Rows* logits = nullptr;
};

// The forward pass: the operations of one step with `outputs` outputs.
void run_trunk(Backend& backend, const Network& network, int outputs);
void run_draft(Backend& backend, const Network& network, const DraftHead& draft, DraftSource source, int outputs);

}  // namespace lockstep
