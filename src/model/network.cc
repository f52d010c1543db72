#include "model/network.h"

#include <algorithm>

namespace lockstep {
namespace {

// One stack's operations. Every sublayer ends with the residual normalised for whatever reads it next.
class Pass {
 public:
  Pass(Operations& backend, const Network& network, const Stack& stack)
      : backend_(backend), network_(network), stack_(stack), stream_(*stack.stream) {}

  void run_layers() const {
    const std::vector<Layer>& layers = stack_.layers;
    enter(layers.front().mixer_entry);
    for (size_t index = 0; index < layers.size(); ++index) {
      run_layer(layers[index], index + 1 < layers.size() ? layers[index + 1].mixer_entry : stack_.head_entry);
    }
  }

  void run_head(int outputs) const {
    Rows& logits = *network_.logits;
    for (int first = 0; first < outputs; first += logits.capacity) {
      const int count = std::min(logits.capacity, outputs - first);
      backend_.select_outputs(*stack_.head_entry.normalized, first, count, *network_.selected);
      backend_.project(*network_.selected, *stack_.head, logits);
      if (network_.logit_cap > 0) backend_.soft_cap(logits, network_.logit_cap);
      backend_.sample(logits, first);
    }
  }

 private:
  void run_layer(const Layer& layer, const Entry& next) const {
    std::visit([&](const auto& mixer) { mix(mixer, *layer.mixer_entry.normalized, *layer.mixed); }, layer.mixer);
    project_and_join(*layer.mixed, *layer.mixer_output, layer.mixer_exit, layer.feed_forward_entry);
    const Rows& in = *layer.feed_forward_entry.normalized;
    std::visit([&](const auto& kind) { feed_forward(kind, in, layer.feed_forward_exit, next); }, layer.feed_forward);
  }

  void mix(const AttentionMixer& mixer, const Rows& in, Rows& out) const {
    backend_.project(in, *mixer.input, *mixer.projected);
    backend_.attend(*mixer.projected, mixer.weights, *network_.cache, out);
  }

  void mix(const DeltaMixer& mixer, const Rows& in, Rows& out) const {
    backend_.project(in, *mixer.input, *mixer.projected);
    if (mixer.gates == nullptr) return backend_.delta_rule(*mixer.projected, mixer.weights, *network_.cache, out);
    backend_.project_groups(*mixer.projected, *mixer.widen_gates, *mixer.gates);
    backend_.channel_delta_rule(*mixer.projected, *mixer.gates, mixer.weights, *network_.cache, out);
  }

  void mix(const LatentMixer& mixer, const Rows& in, Rows& out) const {
    backend_.project(in, *mixer.key_input, *mixer.keys);
    if (mixer.bottleneck) {
      backend_.project(in, *mixer.bottleneck->input, *mixer.bottleneck->low);
      backend_.normalize(*mixer.bottleneck->low, mixer.bottleneck->norm, *mixer.bottleneck->normalized);
    }
    backend_.project(mixer.bottleneck ? *mixer.bottleneck->normalized : in, *mixer.query_input, *mixer.queries);
    backend_.project_groups(*mixer.queries, *mixer.absorb, *mixer.absorbed);
    backend_.attend_latent(*mixer.queries, *mixer.absorbed, *mixer.keys, mixer.weights, *network_.cache,
                           *mixer.attended);
    backend_.project_groups(*mixer.attended, *mixer.expand, out);
  }

  void feed_forward(const PlainFeedForward& plain, const Rows& in, const Exit& exit, const Entry& next) const {
    backend_.project_gated(in, *plain.gate_up, *plain.inner);
    project_and_join(*plain.inner, *plain.down, exit, next);
  }

  void feed_forward(const ExpertFeedForward& routed, const Rows& in, const Exit& exit, const Entry& next) const {
    if (exit.residual == Residual::kPlain) {
      return backend_.experts_add_normalize(in, *routed.experts, stream_, next.norm, *next.normalized);
    }
    backend_.mix_experts(in, in, *routed.experts, *network_.branch);
    join_branch(exit, next);
  }

  void feed_forward(const TwoFeedForwards& both, const Rows& in, const Exit& exit, const Entry& next) const {
    backend_.project_gated(in, *both.plain.gate_up, *both.plain.inner);
    backend_.project(*both.plain.inner, *both.plain.down, *network_.branch);
    backend_.normalize(stream_, both.expert_norm, *both.expert_input);
    backend_.normalize(stream_, both.router_norm, *both.router_input);
    backend_.mix_experts(*both.expert_input, *both.router_input, *both.experts, *both.expert_branch);
    backend_.merge_branches(*network_.branch, both.plain_branch_norm, *both.expert_branch, both.expert_branch_norm);
    join_branch(exit, next);
  }

  void enter(const Entry& first) const {
    if (first.mixing_matrix == nullptr) return backend_.normalize(stream_, first.norm, *first.normalized);
    backend_.scatter_streams(stream_, nullptr, *network_.streams);
    gather(first);
  }

  void project_and_join(const Rows& in, const Matrix& matrix, const Exit& exit, const Entry& next) const {
    if (exit.residual == Residual::kPlain) {
      return backend_.project_add_normalize(in, matrix, stream_, next.norm, *next.normalized);
    }
    backend_.project(in, matrix, *network_.branch);
    join_branch(exit, next);
  }

  void join_branch(const Exit& exit, const Entry& next) const {
    if (exit.residual == Residual::kNormed) {
      return backend_.add_branch(*network_.branch, exit.branch_norm, stream_, exit.factor, next.norm, *next.normalized);
    }
    backend_.scatter_streams(*network_.branch, network_.mixing, *network_.streams);
    gather(next);
  }

  void gather(const Entry& entry) const {
    const bool is_mixed = entry.mixing_matrix != nullptr;
    if (is_mixed) backend_.project_floats(*network_.streams, *entry.mixing_matrix, *network_.mixing);
    backend_.gather_streams(*network_.streams, is_mixed ? &entry.mixing : nullptr, *network_.mixing, stream_,
                            entry.norm, *entry.normalized);
  }

  Operations& backend_;
  const Network& network_;
  const Stack& stack_;
  Rows& stream_;
};

}  // namespace

void run_program(Operations& backend, const Network& network, Program program, int outputs) {
  const Pass pass(backend, network, is_draft(program) ? network.draft->stack : network.trunk);
  if (is_draft(program)) {
    const DraftHead& draft = *network.draft;
    const Stack& earlier = program == Program::kFirstDraft ? network.trunk : draft.stack;
    backend.embed(*draft.stack.embedding, *draft.embedded);
    backend.join_draft_input(*draft.embedded, draft.embedding_norm, *earlier.stream, earlier.head_entry.norm,
                             draft.hidden_norm, *draft.joined);
    backend.project(*draft.joined, *draft.join, *draft.stack.stream);
  } else if (program != Program::kTrunkOutputs) {
    backend.embed(*network.trunk.embedding, *network.trunk.stream);
    if (network.embedding_scale != 1) backend.scale(*network.trunk.stream, network.embedding_scale);
  }
  if (program != Program::kTrunkOutputs) pass.run_layers();
  if (program != Program::kTrunkLayers) pass.run_head(outputs);
}

}  // namespace lockstep
