#include "model/fingerprint.h"

#include <algorithm>

#include "base/error.h"
#include "base/hasher.h"
#include "base/parallel.h"
#include "model/weights/weights.h"

namespace lockstep {
namespace {

constexpr int64_t kPieceBytes = int64_t{4} << 20;

// A NaN or an infinity that joins the residual stream or the logits fails the requests that meet it, and no others.
// Anywhere else a clamp, a gate or a top-k could turn it into a plausible number.
bool shows_in_logits(const ModelDescription& description, Use use) {
  const bool is_head = use == Use::kHead || (use == Use::kEmbedding && description.tied_embeddings);
  if (is_head) return description.logit_cap == 0;
  return use == Use::kEmbedding || use == Use::kOutput || use == Use::kDown;
}

struct Piece {
  const TensorSpec* spec;
  int expert;
  MatrixView rows;
};

bool only_drafts(const Model& model, const TensorSpec& spec) { return spec.layer == model.description.draft_index(); }

std::vector<Piece> cut_into_pieces(const Model& model) {
  std::vector<Piece> pieces;
  for (const TensorSpec& spec : model.weights->specs()) {
    if (!spec.is_matrix() || only_drafts(model, spec)) continue;
    for (int expert = 0; expert < spec.copies(); ++expert) {
      const MatrixView& matrix = model.weights->matrix(spec.key(), expert);
      const auto fitting = static_cast<int>(ceil_div(kPieceBytes, row_bytes(matrix.type, matrix.cols)));
      const int step = round_up(fitting, matrix.scales.block_rows);
      for (int first = 0; first < matrix.rows; first += step) {
        pieces.push_back({&spec, expert, slice_rows(matrix, first, std::min(step, matrix.rows - first))});
      }
    }
  }
  return pieces;
}

void check_numbers(const Model& model, const Piece& piece) {
  const TensorSpec& spec = *piece.spec;
  if (!has_fp8_nan(piece.rows) && (shows_in_logits(model.description, spec.use) || is_finite(piece.rows))) return;
  fail("{}: the tensor {} holds a value that is not finite", model.path,
       model.description.layout == Layout::kGguf ? in_gguf(spec.gguf, spec.layer)
                                                 : spec.in_folder(spec.safetensors, piece.expert));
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
    hasher.add(spec.name);
    if (!spec.is_matrix()) {
      const std::vector<float>& values = model.weights->vector(spec.key());
      hasher.add_bytes(values.data(), values.size() * sizeof(float));
      continue;
    }
    for (int expert = 0; expert < spec.copies(); ++expert) {
      const MatrixView& matrix = model.weights->matrix(spec.key(), expert);
      hasher.add(dtype_name(matrix.type), matrix.tensor_scale, dtype_name(matrix.scales.type), matrix.scales.block_rows,
                 matrix.scales.block_cols);
      // Reading a piece also maps the edges of its neighbours, which may have been released already.
      release_pages(matrix);
    }
  }
  return hasher.value();
}

}  // namespace lockstep
