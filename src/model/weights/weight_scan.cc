#include "model/weights/weight_scan.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "base/content_hash.h"
#include "base/error.h"
#include "base/hasher.h"
#include "base/parallel.h"
#include "formats/scalars.h"
#include "model/fingerprint.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

// Stays in a core's cache between the hash and the search for NaNs.
constexpr int64_t kPieceBytes = int64_t{1} << 20;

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
  int64_t first_unit;
  uint64_t hash = 0;
};

bool only_drafts(const ModelDescription& description, const TensorSpec& spec) {
  return spec.layer == description.draft_index();
}

// Calls use(spec, expert, matrix) for each matrix on the host.
template <class Use>
void for_each_host_matrix(const Model& model, ScanFor purpose, const Use& use) {
  for (const TensorSpec& spec : model.weights->specs()) {
    if (!spec.is_matrix() || (purpose == ScanFor::kLoad && only_drafts(model.description, spec))) continue;
    for (int expert = 0; expert < spec.copies(); ++expert) {
      const MatrixView& matrix = model.weights->matrix(spec.key(), expert);
      if (matrix.residence == Residence::kHost) use(spec, expert, matrix);
    }
  }
}

std::vector<Piece> cut_into_pieces(const Model& model, ScanFor purpose) {
  std::vector<Piece> pieces;
  for_each_host_matrix(model, purpose, [&](const TensorSpec& spec, int expert, const MatrixView& matrix) {
    const int64_t bytes = row_bytes(matrix.type, matrix.cols);
    const int step =
        round_up(static_cast<int>(ceil_div(kPieceBytes, bytes)), std::lcm(kHashUnitBytes, matrix.scales.block_rows));
    for (int first = 0; first < matrix.rows; first += step) {
      pieces.push_back({&spec, expert, slice_rows(matrix, first, std::min(step, matrix.rows - first)),
                        first * bytes / kHashUnitBytes});
    }
  });
  return pieces;
}

// The last unit is filled with zeros.
uint64_t sum_of_terms(std::span<const uint8_t> bytes, uint64_t index) {
  const auto term = [&](const uint8_t* unit) {
    return hash_term(load_unaligned<uint64_t>(unit), load_unaligned<uint64_t>(unit + 8), index++);
  };
  uint64_t sum = 0;
  for (; bytes.size() >= kHashUnitBytes; bytes = bytes.subspan(kHashUnitBytes)) sum += term(bytes.data());
  if (bytes.empty()) return sum;
  std::array<uint8_t, kHashUnitBytes> last{};
  std::memcpy(last.data(), bytes.data(), bytes.size());
  return sum + term(last.data());
}

void check_numbers(const Model& model, const Piece& piece, const MatrixView& rows, ScanFor purpose) {
  const bool may_pass = purpose == ScanFor::kLoad && shows_in_logits(model.description, piece.spec->use);
  if (!has_fp8_nan(rows) && (may_pass || is_finite(rows))) return;
  fail("{}: the tensor {} holds a value that is not finite", model.path,
       tensor_name(model.description.layout, *piece.spec, piece.expert));
}

}  // namespace

std::string tensor_name(Layout layout, const TensorSpec& spec, int expert) {
  return layout == Layout::kGguf ? in_gguf(spec.gguf, spec.layer) : spec.in_folder(spec.safetensors, expert);
}

uint64_t matrix_hash(uint64_t values_hash, const MatrixView& matrix) {
  if (matrix.column_order != nullptr) {
    const auto* order = reinterpret_cast<const uint8_t*>(matrix.column_order);
    values_hash = Hasher().add(values_hash, sum_of_terms({order, matrix.cols * sizeof(int32_t)}, 0)).value();
  }
  return Hasher().add(values_hash, sum_of_terms(stored_spans(matrix)[1], 0)).value();
}

MatrixHashes scan_matrices(const Model& model, ScanFor purpose, int threads, const std::stop_token& stop) {
  MatrixHashes hashes;
  if (model.is_twin()) {
    for_each_host_matrix(model, purpose, [&](const TensorSpec& spec, int expert, const MatrixView& /*matrix*/) {
      hashes[{spec.key(), expert}] = Hasher().add(model.format).value();  // which names its seed
    });
    return hashes;
  }
  std::vector<Piece> pieces = cut_into_pieces(model, purpose);
  const auto scan = [&](int64_t index) {
    if (stop.stop_requested()) return;
    Piece& piece = pieces[index];
    std::vector<uint8_t> repacked;
    const MatrixView rows = with_data(piece.rows, repacked);
    piece.hash = sum_of_terms(stored_spans(rows)[0], piece.first_unit);
    check_numbers(model, piece, rows, purpose);
    if (purpose == ScanFor::kLoad) release_pages(piece.rows);
  };
  parallel_for(std::ssize(pieces), scan, threads);
  for (const Piece& piece : pieces) hashes[{piece.spec->key(), piece.expert}] += piece.hash;

  std::vector<MatrixHashes::value_type*> entries;
  for (auto& entry : hashes) entries.push_back(&entry);
  const auto add_scales = [&](int64_t index) {
    if (stop.stop_requested()) return;
    auto& [key, hash] = *entries[index];
    const MatrixView& matrix = model.weights->matrix(key.first, key.second);
    hash = matrix_hash(hash, matrix);
    // Reading a piece also maps the edges of its neighbours, which may have been released already.
    if (purpose == ScanFor::kLoad) release_pages(matrix);
  };
  parallel_for(std::ssize(entries), add_scales, threads);
  return hashes;
}

uint64_t weights_hash(const ModelDescription& description, const ModelWeights& weights, const MatrixHashes& hashes,
                      std::optional<uint64_t> tower) {
  Hasher hasher;
  for (const TensorSpec& spec : weights.specs()) {
    if (only_drafts(description, spec)) continue;
    hasher.add(spec.name);
    if (!spec.is_matrix()) {
      const std::vector<float>& values = weights.vector(spec.key());
      hasher.add_bytes(values.data(), values.size() * sizeof(float));
      continue;
    }
    for (int expert = 0; expert < spec.copies(); ++expert) {
      const MatrixView& matrix = weights.matrix(spec.key(), expert);
      hasher.add(hashes.at({spec.key(), expert}), dtype_name(matrix.type), matrix.tensor_scale,
                 dtype_name(matrix.scales.type), matrix.scales.block_rows, matrix.scales.block_cols);
    }
  }
  return tower ? Hasher().add(hasher.value(), *tower).value() : hasher.value();
}

uint64_t scan_weights(const Model& model, int threads) {
  if (!model.is_twin()) model.source->prepare();
  const MatrixHashes hashes = scan_matrices(model, ScanFor::kLoad, threads);
  return weights_hash(model.description, *model.weights, hashes,
                      model.tower ? std::optional(tower_hash(*model.tower)) : std::nullopt);
}

}  // namespace lockstep
