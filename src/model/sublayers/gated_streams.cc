#include "model/sublayers/gated_streams.h"

#include <array>

#include "model/programs.h"
#include "model/sublayers/builder.h"

namespace lockstep {
namespace {

// The two halves of the gates' low-rank projection, and the rows that weigh the sublayer's output.
struct GateKinds {
  TensorKind down;
  TensorKind up;
  TensorKind weights;           // none for an LM head
  std::string_view gguf_stack;  // of the first and the last
};

constexpr GateKinds kMixerGates{
    {"hc_attn_down.weight", "attn_hyper_connection.input_mix_weight_down.weight", Use::kSmall, 150},
    {"hc_attn_up.weight", "attn_hyper_connection.input_mix_weight_up.weight", Use::kGrouped, 151},
    {"hc_attn_inject.weight", "attn_hyper_connection.block_inject_weight.weight", Use::kGate, 152},
    "hc_attn_down_inject.weight"};
constexpr GateKinds kMlpGates{
    {"hc_ffn_down.weight", "mlp_hyper_connection.input_mix_weight_down.weight", Use::kSmall, 153},
    {"hc_ffn_up.weight", "mlp_hyper_connection.input_mix_weight_up.weight", Use::kGrouped, 154},
    {"hc_ffn_inject.weight", "mlp_hyper_connection.block_inject_weight.weight", Use::kGate, 155},
    "hc_ffn_down_inject.weight"};
constexpr GateKinds kHeadGates{
    {"output_hc_down.weight", "model.hyper_connection_mixer.input_mix_weight_down.weight", Use::kSmall, 156},
    {"output_hc_up.weight", "model.hyper_connection_mixer.input_mix_weight_up.weight", Use::kGrouped, 157}};
constexpr GateKinds kDraftHeadGates{
    {"nextn.hc_head_down.weight", "/mtp.hyper_connection_mixer.input_mix_weight_down.weight", Use::kSmall, 156},
    {"nextn.hc_head_up.weight", "/mtp.hyper_connection_mixer.input_mix_weight_up.weight", Use::kGrouped, 157}};

// Safetensors hold the MTP head's projections of the embedding and of a stream apart. GGUF puts them side by side.
constexpr TensorKind kDraftOfEmbedding{kDraftJoin.name, "/mtp.fc_embedding.weight", Use::kSmall, kDraftJoin.twin_seed};
constexpr TensorKind kDraftOfStream{"nextn.h_proj.weight", "/mtp.fc_hidden.weight", Use::kSmall, 158};

// A twin's logits, once divided by the number of streams, have a deviation of 1.
constexpr float kTwinGateGain = kStreams;

Rows* streams_of(Builder& builder, bool is_draft) {
  return builder.rows(is_draft ? "draft streams" : "streams", kStreams * builder.model.hidden, RowsKind::kFloat);
}
Rows* normed_rows(Builder& builder) { return builder.rows("normed streams", kStreams * builder.model.hidden); }
Rows* low_rows(Builder& builder, int width) { return builder.rows("stream gates", width); }

// Makes an entry with a norm of the streams into one that blends them.
Entry gated_entry(Builder& builder, const GateKinds& kinds, int rank, const Entry& plain) {
  const int all_streams = kStreams * builder.model.hidden;
  const bool is_head = kinds.gguf_stack.empty();
  Builder::Tensors parts;
  const auto add_part = [&](const TensorKind& kind, int first, int rows) {
    TensorSpec& spec = builder.tensor(kind, rows, all_streams);
    spec.gguf_stack = {kinds.gguf_stack, first, rank + kStreams};
    spec.twin_gain = kTwinGateGain;
    parts.push_back(&spec);
  };
  add_part(kinds.down, 0, rank);
  if (!is_head) add_part(kinds.weights, rank, kStreams);
  const Matrix* down = builder.matrix(parts);
  const GroupedMatrix* up =
      builder.grouped({1, all_streams, rank}, values_of({&builder.tensor(kinds.up, all_streams, rank)}));
  Rows* normed = normed_rows(builder);
  Rows* low = low_rows(builder, is_head ? rank : rank + kStreams);
  Rows* hidden_states = is_head ? builder.residual : nullptr;
  return {.normalized = plain.normalized,
          .read =
              [=, input = plain.normalized](Operations& ops) {
                ops.project(*normed, *down, *low);
                ops.blend_streams(*normed, *low, *up, hidden_states, *input);
              },
          .stream_norm = plain.norm};
}

// Of two square matrices that lie side by side; `half` 0 is the left one.
std::vector<float> half_of_each_row(const std::vector<float>& both, int64_t width, int half) {
  std::vector<float> values;
  for (int64_t row = 0; row < width; ++row) {
    const auto first = both.begin() + (2 * row + half) * width;
    values.insert(values.end(), first, first + width);
  }
  return values;
}

std::vector<float> side_by_side(const std::vector<float>& left, const std::vector<float>& right, int64_t width) {
  std::vector<float> both;
  for (int64_t first = 0; first < std::ssize(left); first += width) {
    for (const auto* half : {&left, &right})
      both.insert(both.end(), half->begin() + first, half->begin() + first + width);
  }
  return both;
}

// Each stream starts from a projection of the next token's embedding and of the same stream one depth before.
DraftInput build_draft_input(Builder& builder, const Norm& embedding_norm, const Norm& hidden_norm,
                             const Entry& first) {
  const int hidden = builder.model.hidden;
  const int layer = builder.layer;
  const bool is_joined = builder.model.layout == Layout::kGguf;
  const auto half = [&](const TensorKind& kind, int which) {
    TensorSpec& spec = builder.tensor(kind, hidden, hidden);
    spec.derived_from = kDraftJoin.name;
    spec.derive = [=](const ModelWeights& weights) {
      return half_of_each_row(weights.floats({{kDraftJoin.name, layer}}), hidden, which);
    };
    return builder.matrix({&spec});
  };
  const auto whole = [&] {
    TensorSpec& spec = builder.tensor(kDraftJoin, hidden, 2 * hidden);
    spec.derive = [=](const ModelWeights& weights) {
      return side_by_side(weights.floats({{kDraftOfEmbedding.name, layer}}),
                          weights.floats({{kDraftOfStream.name, layer}}), hidden);
    };
    return builder.matrix({&spec});
  };
  const Matrix* of_embedding = is_joined ? nullptr : half(kDraftOfEmbedding, 0);
  const Matrix* of_stream = is_joined ? whole() : half(kDraftOfStream, 1);
  Rows* right = builder.rows("draft joined", is_joined ? 2 * hidden : hidden);
  Rows* left = is_joined ? right : builder.rows("draft embedding", hidden);
  Rows* common = is_joined ? nullptr : builder.residual;
  constexpr std::array<std::string_view, kStreams> kPartNames = {"part 0", "part 1", "part 2", "part 3"};
  std::array<Rows*, kStreams> parts{};
  for (int stream = 0; stream < kStreams; ++stream) {
    parts[stream] = builder.rows(kPartNames[stream], hidden, RowsKind::kFloat);
  }
  const Rows* trunk_streams = streams_of(builder, false);
  Rows* streams = streams_of(builder, true);
  Rows* normed = normed_rows(builder);
  return [=, norm = first.stream_norm](Operations& ops, const Rows& embedded, bool is_deeper) {
    for (int stream = 0; stream < kStreams; ++stream) {
      ops.join_draft_stream(embedded, embedding_norm, is_deeper ? *streams : *trunk_streams, hidden_norm, stream, *left,
                            *right);
      ops.project(*right, *of_stream, *parts[stream]);
    }
    if (!is_joined) ops.project(*left, *of_embedding, *common);
    ops.start_streams({parts[0], parts[1], parts[2], parts[3]}, common, *streams, norm, *normed);
  };
}

}  // namespace

Joint GatedStreams::build(Builder& builder) const {
  builder.blueprint.hyper_connections = true;
  const bool is_draft = builder.layer == builder.model.draft_index();
  Entry entry = gated_entry(builder, builder.place == Place::kMixer ? kMixerGates : kMlpGates, rank, builder.entry);
  Rows* streams = streams_of(builder, is_draft);
  Rows* normed = normed_rows(builder);
  const Rows* low = low_rows(builder, rank + kStreams);
  Rows* branch = builder.rows("branch", builder.model.hidden, RowsKind::kFloat);
  if (ngrams) {
    const Ngrams::Built built = ngrams->build(builder, streams, entry.stream_norm, normed);
    entry.stream_norm = built.query_norm;
    entry.read = [add = built.add, blend = entry.read](Operations& ops) {
      add(ops);
      blend(ops);
    };
  }
  Joint joint{.entry = entry,
              .branch = branch,
              .join =
                  [=](Operations& ops, const Entry& next) {
                    ops.add_to_streams(*branch, *low, *streams, next.stream_norm, *normed);
                    next.read(ops);
                  },
              .head_entry =
                  [is_draft, rank = rank](Builder& ending, const Entry& plain) {
                    return gated_entry(ending, is_draft ? kDraftHeadGates : kHeadGates, rank, plain);
                  }};
  if (is_draft) {
    joint.draft_input = [entry](Builder& starting, const Norm& embedding_norm, const Norm& hidden_norm) {
      return build_draft_input(starting, embedding_norm, hidden_norm, entry);
    };
  } else {
    joint.start = [=, embedded = builder.residual](Operations& ops) {
      ops.start_streams({embedded, embedded, embedded, embedded}, nullptr, *streams, entry.stream_norm, *normed);
    };
  }
  return joint;
}

void GatedStreams::fit_to_gguf(TensorReader& file, int /*layer*/) {
  if (ngrams) ngrams->fit_to_gguf(file);
}

}  // namespace lockstep
