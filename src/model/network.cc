#include "model/network.h"

#include <algorithm>

namespace lockstep {
namespace {

// Starts and ends with the stream normalised: for this layer before, and by `next_norm` after.
void run_layer(Backend& backend, const Network& network, const Layer& layer, Rows& stream, const Norm& next_norm) {
  Rows& normalized = *network.normalized;
  backend.project(normalized, *layer.mixer_input, *layer.projected);
  if (const auto* attention = std::get_if<AttentionWeights>(&layer.mixer)) {
    backend.attend(*layer.projected, *attention, *network.cache, *layer.mixed);
  } else {
    backend.delta_rule(*layer.projected, std::get<DeltaWeights>(layer.mixer), *network.cache, *layer.mixed);
  }

  if (const auto* plain = std::get_if<PlainFeedForward>(&layer.feed_forward)) {
    backend.project_add_normalize(*layer.mixed, *layer.mixer_output, stream, layer.feed_forward_norm, normalized);
    backend.project_gated(normalized, *plain->gate_up, *plain->inner);
    backend.project_add_normalize(*plain->inner, *plain->down, stream, next_norm, normalized);
  } else {
    const auto& routed = std::get<ExpertFeedForward>(layer.feed_forward);
    backend.project_add_normalize(*layer.mixed, *layer.mixer_output, stream, layer.feed_forward_norm, *routed.input);
    backend.experts_add_normalize(*routed.input, *routed.experts, stream, next_norm, normalized);
  }
}

void run_stack(Backend& backend, const Network& network, const Stack& stack, int outputs) {
  const std::vector<Layer>& layers = stack.layers;
  backend.normalize(*stack.stream, layers.front().mixer_norm, *network.normalized);
  for (size_t index = 0; index < layers.size(); ++index) {
    const Norm& next_norm = index + 1 < layers.size() ? layers[index + 1].mixer_norm : stack.final_norm;
    run_layer(backend, network, layers[index], *stack.stream, next_norm);
  }
  const int tile = network.logits->capacity;
  for (int first = 0; first < outputs; first += tile) {
    backend.select_outputs(*network.normalized, first, std::min(tile, outputs - first), *network.selected);
    backend.project(*network.selected, *stack.head, *network.logits);
    backend.sample(*network.logits, first);
  }
}

}  // namespace

void run_trunk(Backend& backend, const Network& network, int outputs) {
  backend.embed(*network.trunk.embedding, *network.trunk.stream);
  run_stack(backend, network, network.trunk, outputs);
}

void run_draft(Backend& backend, const Network& network, const DraftHead& draft, DraftSource source, int outputs) {
  const Stack& earlier = source == DraftSource::kTrunk ? network.trunk : draft.stack;
  backend.embed(*draft.stack.embedding, *draft.embedded);
  backend.join_draft_input(*draft.embedded, draft.embedding_norm, *earlier.stream, earlier.final_norm,
                           draft.hidden_norm, *draft.joined);
  backend.project(*draft.joined, *draft.join, *draft.stack.stream);
  run_stack(backend, network, draft.stack, outputs);
}

}  // namespace lockstep
