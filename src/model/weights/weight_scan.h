// Hashing weights, and looking for values that are not numbers.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "model/model.h"
#include "model/weights/weights.h"

namespace lockstep {

// A tensor, and which of its experts.
using MatrixKey = std::pair<TensorKey, int>;
// Of each matrix's bytes. They are kept apart so that an update of some matrices need not read the others.
using MatrixHashes = std::map<MatrixKey, uint64_t>;

enum class ScanFor : uint8_t {
  kLoad,    // lets pages go, and passes over NaNs that the logits would show
  kUpdate,  // refuses every NaN, since there are sound weights to go on with
};

// Reads the matrices that reside on the host. Fails, naming the tensor, on a value that is not finite.
// After `stop` it returns soon, with values that mean nothing.
MatrixHashes scan_matrices(const Model& model, ScanFor purpose, int threads, const std::stop_token& stop = {});

// What joins the hash of a matrix's values, by hash_term(), with that of its scales.
uint64_t matrix_hash(uint64_t values_hash, const MatrixView& matrix);

// Of the vectors, the matrices' formats, `hashes` and a vision tower's hash. The MTP head is left out, since drafts
// never change a reply.
uint64_t weights_hash(const ModelDescription& description, const ModelWeights& weights, const MatrixHashes& hashes,
                      std::optional<uint64_t> tower);

// As the model's files spell it.
std::string tensor_name(Layout layout, const TensorSpec& spec, int expert = 0);

}  // namespace lockstep
