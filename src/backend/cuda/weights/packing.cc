#include "backend/cuda/weights/packing.h"

#include <array>

#include "base/error.h"

namespace lockstep::cuda {

Packing packing_for(DType type) {
  switch (type) {
    case DType::kF32:
    case DType::kF16:
    case DType::kBF16:
      return Packing::kBf16;
    case DType::kFp8:
      return Packing::kFp8;
    case DType::kNvfp4:
    case DType::kNvfp4Planes:
      return Packing::kNvfp4;
    case DType::kQ4_0:
      return Packing::kInt4;
    case DType::kQ4_1:
    case DType::kQ4_K:
    case DType::kIQ3_S:
      return Packing::kInt4Offset;
    case DType::kQ3_K:
      return Packing::kInt4Fine;
    case DType::kQ5_0:
    case DType::kQ5_1:
    case DType::kQ5_K:
      return Packing::kInt5Offset;
    case DType::kQ6_K:
      return Packing::kInt6Fine;
    case DType::kQ8_0:
      return Packing::kInt8;
    case DType::kIQ4_NL:
    case DType::kIQ4_XS:
      return Packing::kCodebook4;
    case DType::kU8:
      break;
  }
  fail("the CUDA back end cannot multiply by a matrix of type {}", dtype_name(type));
}

std::string_view packing_name(Packing packing) {
  constexpr std::array<std::string_view, 12> kNames = {"bf16",        "fp8",       "nvfp4",       "int4",
                                                       "int4-offset", "int4-fine", "int5-offset", "int6-fine",
                                                       "int8",        "codebook4", "native-fp8",  "native-nvfp4"};
  return kNames.at(static_cast<size_t>(packing));
}

}  // namespace lockstep::cuda
