#pragma once

#include <cstdint>
#include <span>

#include "formats/dtype.h"

namespace lockstep {

// The inverse of dequantize_row, into row_bytes(type, values.size()) bytes, for a type that has a quantiser.
// Values must be finite and, unless the type is F32 or BF16, within F16's range.
// NVFP4 takes values already divided by the tensor's scale. The bytes are the same on every machine.
void quantize_row(DType type, std::span<const float> values, uint8_t* out);

// Puts the block scales of a matrix with this largest magnitude at the top of E4M3's range.
float nvfp4_tensor_scale(float largest);

}  // namespace lockstep
