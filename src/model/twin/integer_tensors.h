#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

struct ComputedTensor {
  TensorInfo info;
  std::function<std::vector<uint8_t>()> compute;
};

// The tensors in which compressed-tensors' pack-quantized format holds a matrix of int4 or int8 blocks. The matrix's
// data is read only when they are computed.
std::vector<ComputedTensor> pack_quantized_tensors(const std::string& name, const MatrixView& matrix);

}  // namespace lockstep
