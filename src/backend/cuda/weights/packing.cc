#include "backend/cuda/weights/packing.h"

#include "backend/cuda/weights/block_packing.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

Packing packing_of(FloatFormat auto /*format*/) { return Packing::kBf16; }
Packing packing_of(Fp8 /*format*/) { return Packing::kFp8; }
Packing packing_of(Nvfp4Planes /*format*/) { return Packing::kNvfp4; }
Packing packing_of(Traits<DType::kInt8Asym> /*format*/) { return Packing::kBf16; }

template <BytesFormat Format>
Packing packing_of(Format /*format*/) {
  fail("the CUDA back end cannot multiply by a matrix of type {}", Format::kName);
}

template <PackedBlockFormat Block>
Packing packing_of(Block /*format*/) {
  return BlockPacking<Block>::Tile::kPacking;
}

}  // namespace

Packing packing_for(DType type) {
  return visit_format(type, [](auto format) { return packing_of(format); });
}

}  // namespace lockstep::cuda
