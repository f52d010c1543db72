#pragma once

// One struct per GGUF block type, for host and device alike. A block holds kValues values in kBytes, at any alignment.
//   value i = scale(block, i / kGroup) * level(code(block, i)) + offset(block, i / kGroup)
// A code is an unsigned integer of kBits, a level fits a signed byte, and the offset is zero unless kHasOffset.

#include <cstdint>
#include <stdexcept>
#include <string>

#include "formats/blocks_codebook.h"
#include "formats/blocks_k.h"
#include "formats/blocks_linear.h"
#include "formats/dtype.h"

namespace lockstep {

template <class Block>
LOCKSTEP_HOST_DEVICE inline float block_value(const uint8_t* block, int i) {
  const int group = i / Block::kGroup;
  const float scaled = Block::scale(block, group) * static_cast<float>(Block::level(Block::code(block, i)));
  return Block::kHasOffset ? scaled + Block::offset(block, group) : scaled;
}

// Calls `visitor` with an instance of the struct for `type`, which must satisfy is_block_type.
template <class Visitor>
decltype(auto) visit_block_type(DType type, Visitor&& visitor) {
  switch (type) {
    case DType::kQ4_0:
      return visitor(Q4_0{});
    case DType::kQ4_1:
      return visitor(Q4_1{});
    case DType::kQ5_0:
      return visitor(Q5_0{});
    case DType::kQ5_1:
      return visitor(Q5_1{});
    case DType::kQ8_0:
      return visitor(Q8_0{});
    case DType::kQ3_K:
      return visitor(Q3_K{});
    case DType::kQ4_K:
      return visitor(Q4_K{});
    case DType::kQ5_K:
      return visitor(Q5_K{});
    case DType::kQ6_K:
      return visitor(Q6_K{});
    case DType::kIQ4_NL:
      return visitor(IQ4_NL{});
    case DType::kIQ3_S:
      return visitor(IQ3_S{});
    case DType::kIQ4_XS:
      return visitor(IQ4_XS{});
    case DType::kNvfp4:
      return visitor(Nvfp4{});
    default:
      throw std::logic_error(std::string(dtype_name(type)) + " is not a block type");
  }
}

}  // namespace lockstep
