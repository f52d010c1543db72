#include "model/weight_scan.h"

#include <algorithm>

#include "base/hasher.h"
#include "base/parallel.h"
#include "model/tensor_names.h"
#include "model/weights.h"

namespace lockstep {
namespace {

constexpr int64_t kPieceBytes = int64_t{4} << 20;

// A NaN or an infinity that joins the residual stream or the logits fails the requests that meet it, and no others.
// Anywhere else a clamp, a gate or a top-k could turn it into a plausible number.
bool shows_in_logits(const ModelDescription& description, Role role) {
  const bool is_head = role == Role::kHead || (role == Role::kEmbedding && description.tied_embeddings);
  if (is_head) return description.logit_cap == 0;
  return role == Role::kEmbedding || role == Role::kAttentionOutput || role == Role::kDeltaOutput ||
         role == Role::kDown || role == Role::kExpertDown || role == Role::kSharedDown;
}

struct Piece {
  const TensorSpec* spec;
  MatrixView rows;
};

bool only_drafts(const Model& model, const TensorSpec& spec) {
  return spec.key.layer == model.description.draft_index();
}

std::vector<Piece> cut_into_pieces(const Model& model) {
  std::vector<Piece> pieces;
  for (const TensorSpec& spec : model.weights->specs()) {
    if (!spec.is_matrix || only_drafts(model, spec)) continue;
    const MatrixView& matrix = model.weights->matrix(spec.key);
    const auto fitting = static_cast<int>(ceil_div(kPieceBytes, row_bytes(matrix.type, matrix.cols)));
    const int step = round_up(fitting, matrix.scales.block_rows);
    for (int first = 0; first < matrix.rows; first += step) {
      pieces.push_back({&spec, slice_rows(matrix, first, std::min(step, matrix.rows - first))});
    }
  }
  return pieces;
}

void check_numbers(const Model& model, const Piece& piece) {
  const ModelDescription& description = model.description;
  const TensorKey& key = piece.spec->key;
  if (!has_fp8_nan(piece.rows) && (shows_in_logits(description, key.role) || is_finite(piece.rows))) return;
  fail("{}: the tensor {} holds a value that is not finite", model.path,
       description.layout == Layout::kGguf ? gguf_name(description, key) : safetensors_name(description, key));
}

std::vector<uint64_t> scan_matrices(const Model& model, int threads, const std::stop_token& stop) {
  const std::vector<Piece> pieces = cut_into_pieces(model);
  std::vector<uint64_t> hashes(pieces.size());
  const auto scan = [&](int64_t index) {
    if (stop.stop_requested()) return;
    const MatrixView& rows = pieces[index].rows;
    Hasher hasher;
    for (const std::span<const uint8_t> bytes : stored_spans(rows)) hasher.add_bytes(bytes.data(), bytes.size());
    hashes[index] = hasher.value();
    check_numbers(model, pieces[index]);
    release_pages(rows);
  };
  parallel_for(std::ssize(pieces), scan, threads);
  return hashes;
}

}  // namespace

uint64_t scan_weights(const Model& model, int threads, const std::stop_token& stop) {
  Hasher hasher;
  if (model.is_twin()) {
    hasher.add(model.format);  // which names its seed
  } else {
    hasher.add(scan_matrices(model, threads, stop));
  }
  for (const TensorSpec& spec : model.weights->specs()) {
    if (only_drafts(model, spec)) continue;
    if (!spec.is_matrix) {
      const std::vector<float>& values = model.weights->vector(spec.key);
      hasher.add_bytes(values.data(), values.size() * sizeof(float));
      continue;
    }
    const MatrixView& matrix = model.weights->matrix(spec.key);
    hasher.add(matrix.type, matrix.tensor_scale, matrix.scales.type, matrix.scales.block_rows,
               matrix.scales.block_cols);
    // Reading a piece also maps the edges of its neighbours, which may have been released already.
    release_pages(matrix);
  }
  return hasher.value();
}

}  // namespace lockstep
