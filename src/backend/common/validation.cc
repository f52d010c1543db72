#include "backend/common/validation.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/error.h"

namespace lockstep {
namespace {

void validate_sequences(const Step& step) {
  int row = 0;
  for (const StepSequence& sequence : step.sequences) {
    const bool drafts_fit = sequence.tentative >= 0 &&
                            sequence.tentative <= std::min(sequence.rows - 1, kMaxTentative) && sequence.kept >= 0 &&
                            sequence.kept <= std::min(sequence.position, kMaxTentative);
    if (sequence.first_row != row || !drafts_fit || sequence.adapter < 0) {
      fail("the sequence at row {} of a step is malformed", row);
    }
    row += sequence.rows;
  }
  if (row != 0 && row != std::ssize(step.tokens)) {
    fail("a step's sequences cover {} of its {} tokens", row, step.tokens.size());
  }
}

void validate_two_way(const Step& step) {
  int end = 0;
  for (const TwoWayRows& run : step.two_way) {
    const auto holds_it = [&](const StepSequence& sequence) {
      return run.first_row >= sequence.first_row &&
             int64_t{run.first_row} + run.rows <= sequence.first_row + sequence.rows;
    };
    if (run.first_row < end || run.rows < 1 || std::ranges::none_of(step.sequences, holds_it)) {
      fail("the two-way rows from row {} of a step are malformed", run.first_row);
    }
    end = run.first_row + run.rows;
  }
}

void validate_rows(std::span<const int32_t> rows, int64_t count) {
  for (const int32_t row : rows) {
    if (row < 0 || row >= count) fail("a step names row {} of {}", row, count);
  }
}

// Returns the number of rows once those places have been written.
template <class Item>
int validate_places(const std::vector<Item>& items, const Rows& rows) {
  std::vector<bool> named(items.empty() ? 0 : rows.capacity);
  int count = rows.count;
  for (const Item& item : items) {
    if (item.place < 0 || item.place >= rows.capacity) fail("a step names place {} of {}", item.place, rows.capacity);
    if (named[item.place]) fail("a step writes place {} twice", item.place);
    named[item.place] = true;
    count = std::max(count, item.place + 1);
  }
  return count;
}

void require_place(int place, const Rows* rows) {
  if (rows == nullptr || place >= rows->count) fail("a step reads place {}, which nothing has written", place);
}

const char* name_of(RowsKind kind) {
  return std::array{"FP32 rows", "activations", "normalised rows"}.at(static_cast<size_t>(kind));
}

void validate_matrix(const MatrixView& matrix, int rows, int cols) {
  if (matrix.rows < 1 || matrix.cols < 1 || matrix.cols % block_values(matrix.type) != 0) {
    fail("a {} matrix cannot have {} rows of {} values", dtype_name(matrix.type), matrix.rows, matrix.cols);
  }
  if (matrix.rows != rows || matrix.cols != cols) {
    fail("a layer has a matrix of {} x {} where {} x {} is needed", matrix.rows, matrix.cols, rows, cols);
  }
}

void validate_expert(const ExpertSource& expert, int width, int hidden) {
  validate_matrix(expert.gate, width, hidden);
  validate_matrix(expert.up, width, hidden);
  validate_matrix(expert.down, hidden, width);
}

void validate_layer(const AttentionShape& layer) {
  if (layer.kv_heads < 1 || layer.heads < 1 || layer.heads % layer.kv_heads != 0 || layer.head_size < 1 ||
      layer.rotary_size < 0 || layer.rotary_size > layer.head_size || layer.rotary_size % 2 != 0) {
    fail("attention cannot have {} query heads over {} key heads of {} values, {} of them rotary", layer.heads,
         layer.kv_heads, layer.head_size, layer.rotary_size);
  }
  if (layer.window < 0) fail("attention cannot have a window of {} tokens", layer.window);
  if (layer.spatial_pairs < 0 || layer.spatial_pairs > layer.rotary_size / 2) {
    fail("M-RoPE cannot take {} of {} rotary pairs", layer.spatial_pairs, layer.rotary_size / 2);
  }
}

void validate_layer(const DeltaShape& layer) {
  if (layer.key_heads < 1 || layer.value_heads < 1 || layer.value_heads % layer.key_heads != 0 || layer.head_size < 1 ||
      (layer.has_channel_decay() && layer.value_heads != layer.key_heads)) {
    fail("the delta rule cannot have {} value heads over {} key heads of {} values", layer.value_heads, layer.key_heads,
         layer.head_size);
  }
  if (layer.gate_rank < 0) fail("the delta rule cannot have gates of rank {}", layer.gate_rank);
}

void validate_layer(const LatentShape& layer) {
  if (layer.heads < 1 || layer.latent_size < 1 || layer.key_size < 0 || layer.shared_size < 0) {
    fail("attention cannot have {} heads over a latent of {} values and a shared key of {}", layer.heads,
         layer.latent_size, layer.shared_size);
  }
  const IndexerShape& indexer = layer.indexer;
  if (indexer.heads == 0 && indexer.head_size == 0) return;
  if (indexer.heads < 1 || indexer.head_size < 1 || indexer.chosen < 1 || indexer.pool_tokens < 1) {
    fail("an indexer cannot choose {} pools of {} tokens with {} heads of {} values", indexer.chosen,
         indexer.pool_tokens, indexer.heads, indexer.head_size);
  }
}

void validate_layer(const IndexedShape& layer) {
  validate_layer(layer.attention);
  const IndexerShape& indexer = layer.indexer;
  if (indexer.heads < 1 || indexer.head_size < std::max(layer.attention.rotary_size, 1) || indexer.chosen < 1 ||
      indexer.pool_tokens < 1 || layer.attention.window != 0) {
    fail(
        "an indexer cannot choose {} pools of {} tokens with {} heads of {} values, {} of them rotary, in a window of "
        "{}",
        indexer.chosen, indexer.pool_tokens, indexer.heads, indexer.head_size, layer.attention.rotary_size,
        layer.attention.window);
  }
}

void validate_layer(const NgramShape& layer) {
  if (layer.width < 1 || layer.order() < 2 || layer.heads() < 1 || layer.heads() % (layer.order() - 1) != 0 ||
      layer.first_rows.size() != layer.head_rows.size() || std::ranges::count(layer.head_rows, 0U) > 0) {
    fail("n-grams of up to {} tokens cannot have {} heads, each with rows of its own, for streams of {} values",
         layer.order(), layer.heads(), layer.width);
  }
}

void validate_same_layouts(std::span<const MatrixView> held, std::span<const MatrixView> given) {
  if (held.size() != given.size()) fail("{} matrices cannot refill {}", given.size(), held.size());
  for (size_t i = 0; i < held.size(); ++i) {
    if (have_same_layout(held[i], given[i])) continue;
    fail("a {} matrix of {} x {} cannot refill a {} one of {} x {}: the type, shape and layout of scales must stay",
         dtype_name(given[i].type), given[i].rows, given[i].cols, dtype_name(held[i].type), held[i].rows, held[i].cols);
  }
}

}  // namespace

void validate(const Step& step, int program_id) {
  const int64_t tokens = std::ssize(step.tokens);
  if (tokens == 0 && program_id != 0) fail("a step with no tokens cannot be recorded");
  validate_sequences(step);
  validate_two_way(step);
  if (step.routed_experts < 0) fail("a step cannot keep {} routed experts", step.routed_experts);
  if (!step.rope_positions.empty() && std::ssize(step.rope_positions) != tokens) {
    fail("a step has {} RoPE positions for its {} tokens", step.rope_positions.size(), tokens);
  }
  validate_rows(step.hidden_rows, tokens);
  validate_rows(step.embedded_rows, tokens);
  if (std::ranges::adjacent_find(step.embedded_rows, std::greater_equal()) != step.embedded_rows.end()) {
    fail("a step's embedded rows do not ascend");
  }
}

void validate_routed_experts(const Step& step, int rows, int columns) {
  if (rows == std::ssize(step.tokens) && columns <= step.routed_experts) return;
  fail("{} routed experts of {} rows do not fit a step that keeps {} of {}", columns, rows, step.routed_experts,
       step.tokens.size());
}

std::span<const int32_t> pages_of(const Step& step, const StepSequence& sequence) {
  const int end = sequence.position + sequence.rows;
  const int64_t count = ceil_div(end, kPageTokens);
  if (sequence.first_page < 0 || sequence.first_page + count > std::ssize(step.pages)) {
    fail("a step lists too few pages for a sequence of {} tokens", end);
  }
  return std::span(step.pages).subspan(sequence.first_page, count);
}

std::span<const StepOutput> outputs_of(const Step& step, int first, int64_t count) {
  if (first < 0 || count < 0 || first + count > std::ssize(step.outputs)) {
    fail("a step with {} outputs has no {} from number {} on", step.outputs.size(), count, first);
  }
  return std::span(step.outputs).subspan(first, count);
}

void validate_embeddings(const Step& step, const Rows& residual) {
  require_kind(residual, RowsKind::kFloat);
  validate_rows(step.embedded_rows, residual.count);
  if (step.embeddings.size() != step.embedded_rows.size() * step.embedding_parts * residual.width) {
    fail("{} values cannot be {} embeddings of {}", step.embeddings.size(), step.embedded_rows.size(),
         step.embedding_parts * residual.width);
  }
}

void validate_hidden_rows(const Step& step, const Rows& residual) {
  require_kind(residual, RowsKind::kFloat);
  validate_rows(step.hidden_rows, residual.count);
}

void validate_parts(const Rows& context, const Rows& embedded, int part, const Rows& gate) {
  require_kind(context, RowsKind::kActivation);
  require_kind(embedded, RowsKind::kFloat);
  require_kind(gate, RowsKind::kActivation);
  require_distinct(context, gate);
  for (const Rows* whole : {&context, &embedded}) {
    if (whole->count == gate.count && part >= 0 && part < whole->width / gate.width) continue;
    fail("{} rows of {} values have no part {} for {} rows of {}", whole->count, whole->width, part, gate.count,
         gate.width);
  }
}

int validate_holds(const Step& step, const Rows& normalized, const Rows& held) {
  require_kind(normalized, RowsKind::kNormalized);
  require_room(held, RowsKind::kNormalized, 0, normalized.width);
  require_distinct(normalized, held);
  for (const RowHold& hold : step.holds) validate_rows({&hold.row, 1}, normalized.count);
  return validate_places(step.holds, held);
}

int validate_count_updates(const Step& step, const Rows& counts) {
  require_kind(counts, RowsKind::kFloat);
  for (const CountUpdate& update : step.count_updates) {
    const int64_t end = int64_t{update.first_token} + update.prompt_tokens + update.reply_tokens;
    if (std::min({update.first_token, update.prompt_tokens, update.reply_tokens}) < 0 ||
        end > std::ssize(step.counted_tokens) || (update.prompt_tokens > 0 && update.restarts == 0)) {
      fail("the update of the token counts in place {} is malformed", update.place);
    }
  }
  for (const TokenId token : step.counted_tokens) {
    if (token >= counts.width) fail("counted token {} is outside the vocabulary of {}", token, counts.width);
  }
  return validate_places(step.count_updates, counts);
}

void validate_selection(std::span<const StepOutput> outputs, const Rows& normalized, const Rows* held) {
  require_kind(normalized, RowsKind::kNormalized);
  if (held != nullptr) require_room(*held, RowsKind::kNormalized, 0, normalized.width);
  for (const StepOutput& output : outputs) {
    if (output.row < 0) require_place(held_row(output.row), held);
    if (output.row >= normalized.count) fail("a step names row {} of {}", output.row, normalized.count);
  }
}

void validate_counts(std::span<const StepOutput> outputs, const Rows& logits, const Rows* counts) {
  if (counts != nullptr) require_room(*counts, RowsKind::kFloat, 0, logits.width);
  for (const StepOutput& output : outputs) {
    if (output.counts >= 0) require_place(output.counts, counts);
  }
}

void validate_blend(const Rows& normed, const Rows& low, const GroupShape& up, const Rows* blended, const Rows& input) {
  require_room(normed, RowsKind::kActivation, 0, int64_t{kStreams} * input.width);
  require_kind(low, RowsKind::kActivation);
  if (up.groups != 1 || up.first_input != 0 || up.outputs != normed.width || up.inputs > low.width ||
      low.count != normed.count) {
    fail("{} groups of {} by {} cannot take {} rows of {} values to the gates of {} rows of {}", up.groups, up.outputs,
         up.inputs, low.count, low.width, normed.count, normed.width);
  }
  require_room(input, RowsKind::kNormalized, normed.count, input.width);
  if (blended != nullptr) require_room(*blended, RowsKind::kFloat, normed.count, input.width);
}

void validate_draft_stream(const Step& step, const Rows& embedded, const Rows& source, int stream, const Rows& left,
                           const Rows& right) {
  if (std::ssize(step.source_rows) != embedded.count) fail("a draft step needs one source row for each token");
  if (stream < 0 || stream >= kStreams) fail("there is no stream {} among {}", stream, kStreams);
  require_kind(embedded, RowsKind::kFloat);
  require_room(source, RowsKind::kFloat, 0, int64_t{kStreams} * embedded.width);
  for (const Rows* out : {&left, &right}) {
    require_room(*out, RowsKind::kActivation, embedded.count, int64_t{&left == &right ? 2 : 1} * embedded.width);
  }
}

void require_kind(const Rows& rows, RowsKind kind) {
  if (rows.kind != kind) fail("an operation needs {} and was given {}", name_of(kind), name_of(rows.kind));
}

void refuse_kind(const Rows& rows, RowsKind kind) {
  if (rows.kind == kind) fail("an operation was given {} where it cannot use them", name_of(kind));
}

void require_room(const Rows& rows, RowsKind kind, int64_t count, int64_t width) {
  require_kind(rows, kind);
  if (rows.width != width || count > rows.capacity) {
    fail("{} rows of {} values do not fit {} rows of {}", count, width, rows.capacity, rows.width);
  }
}

void require_distinct(const Rows& in, const Rows& out) {
  if (&in == &out) fail("an operation cannot write the rows that it reads");
}

void validate(const MatrixSource& source) {
  const std::vector<MatrixView>& parts = source.parts;
  if (parts.empty()) fail("a matrix needs at least one part");
  if (source.gated && parts.size() != 2) fail("a gated matrix needs two parts of one size");
  int64_t rows = 0;
  for (const MatrixView& part : parts) {
    validate_matrix(part, source.gated ? parts[0].rows : part.rows, parts[0].cols);
    rows += part.rows;
  }
  if (!source.bias.empty() && std::ssize(source.bias) != rows) {
    fail("a matrix of {} rows has {} biases", rows, source.bias.size());
  }
}

void validate(const ExpertsSource& source) {
  const ExpertShape& shape = source.shape;
  if (shape.active < 1 || shape.active > shape.experts || std::ssize(source.routed) != shape.experts) {
    fail("cannot choose {} of {} experts, {} of which have weights", shape.active, shape.experts, source.routed.size());
  }
  const int hidden = source.router.cols;
  validate_matrix(source.router, shape.experts, hidden);
  for (const ExpertSource& expert : source.routed) validate_expert(expert, shape.width, hidden);
  if (shape.shared_width == 0) return;
  if (shape.biased) fail("an MoE layer cannot have both biases and a shared expert");
  validate_expert(source.shared, shape.shared_width, hidden);
  if (shape.shared_gated) validate_matrix(source.shared_router, 1, hidden);
}

void validate(const GroupShape& shape) {
  if (shape.groups < 1 || shape.outputs < 1 || shape.inputs < 1 || shape.first_input < 0 || shape.input_stride < 0) {
    fail("a GEMM cannot have {} groups of {} by {} that read from column {} in strides of {}", shape.groups,
         shape.outputs, shape.inputs, shape.first_input, shape.input_stride);
  }
}

void validate(const CacheShape& shape) {
  for (const AttentionShape& layer : shape.attention_layers) validate_layer(layer);
  for (const DeltaShape& layer : shape.delta_layers) validate_layer(layer);
  for (const LatentShape& layer : shape.latent_layers) validate_layer(layer);
  for (const IndexedShape& layer : shape.indexed_layers) validate_layer(layer);
  for (const NgramShape& layer : shape.ngram_layers) validate_layer(layer);
}

void validate_weights(const ExpertsSource& source) {
  validate(source);
  if (source.shape.scoring == Scoring::kSigmoid && std::ssize(source.selection_bias) != source.shape.experts) {
    fail("{} experts cannot have {} selection biases", source.shape.experts, source.selection_bias.size());
  }
  const auto has_biases = [&](const std::vector<float>& biases, int rows) {
    return std::ssize(biases) == (source.shape.biased ? rows : 0);
  };
  const auto is_whole = [&](const ExpertSource& expert) {
    return has_biases(expert.gate_up_bias, 2 * expert.gate.rows) && has_biases(expert.down_bias, expert.down.rows);
  };
  if (!has_biases(source.router_bias, source.shape.experts) || !std::ranges::all_of(source.routed, is_whole)) {
    fail("an MoE layer's biases do not match its shape");
  }
}

void validate_weights(const GroupShape& shape, std::span<const float> values) {
  validate(shape);
  if (std::ssize(values) != int64_t{shape.groups} * shape.outputs * shape.inputs) {
    fail("{} weights cannot fill {} groups of {} by {}", values.size(), shape.groups, shape.outputs, shape.inputs);
  }
}

void validate_refill(const MatrixSource& held, const MatrixSource& source) {
  validate_same_layouts(held.parts, source.parts);
  if (source.bias.size() != held.bias.size() || source.gated != held.gated || source.gating != held.gating) {
    fail("a refill cannot change a matrix's gating or its number of biases");
  }
}

void validate_refill(const ExpertsSource& held, const ExpertsSource& source) {
  validate_weights(source);
  if (source.shape != held.shape) fail("a refill cannot change the shape of an MoE layer");
  validate_same_layouts(matrices_of(held), matrices_of(source));
}

void validate_refill(int64_t held_values, std::span<const float> values) {
  if (std::ssize(values) != held_values) fail("{} values cannot refill {}", values.size(), held_values);
}

Support support_by_sizes(const Capabilities& backend, const Needs& needs) {
  try {
    validate(needs.cache);
    backend.page_bytes(needs.cache);
    backend.slot_bytes(needs.cache);
    for (const MatrixSource* matrix : needs.matrices) {
      validate(*matrix);
      backend.matrix_bytes(*matrix);
    }
    for (const GroupShape& shape : needs.groups) {
      validate(shape);
      backend.grouped_bytes(shape);
    }
    for (const ExpertsSource* experts : needs.experts) {
      validate(*experts);
      backend.experts_bytes(*experts);
    }
  } catch (const Error& refusal) {
    return {refusal.what()};
  }
  return {};
}

std::vector<MatrixView> matrices_of(const ExpertsSource& source) {
  const bool has_shared = source.shape.shared_width > 0;
  std::vector<MatrixView> all{source.router};
  if (has_shared && source.shape.shared_gated) all.push_back(source.shared_router);
  for (const ExpertSource& one : source.routed) all.insert(all.end(), {one.gate, one.up, one.down});
  if (has_shared) all.insert(all.end(), {source.shared.gate, source.shared.up, source.shared.down});
  return all;
}

}  // namespace lockstep
