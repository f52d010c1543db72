// Repacks matrices from their file formats into weight tiles, once, at load.
#include "backend/cuda/weights/native_layout.h"
#include "backend/cuda/weights/pack_arguments.h"
#include "backend/cuda/weights/tiles.cuh"
#include "formats/blocks.h"

namespace lockstep::cuda {
namespace {

__device__ float read_scalar(DType type, const uint8_t* data, int64_t index) {
  if (type == DType::kF32) return reinterpret_cast<const float*>(data)[index];
  if (type == DType::kFp8) return e4m3_to_float(data[index]);
  const uint16_t code = reinterpret_cast<const uint16_t*>(data)[index];
  return type == DType::kF16 ? f16_to_float(code) : bf16_to_float(code);
}

__device__ float read_plane(const PackSource& source, int row, int column) {
  const ScalePlane& plane = source.view.scales;
  if (plane.data == nullptr) return 1;
  const int64_t block_row = (row + source.scale_row_skew) / plane.block_rows;
  return read_scalar(plane.type, plane.data,
                     block_row * ceil_div(source.view.cols, plane.block_cols) + column / plane.block_cols);
}

// A zero or negative scale has no byte of its own, so the code takes it over.
__device__ Element nvfp4_element(uint32_t code, float scale) {
  if (scale == 0) return {0, 1, 0};
  return {scale < 0 ? code ^ 8 : code, fabsf(scale), 0};
}

// `kTileBits` is the width of the packing's centred integers, or 0 where it keeps the file's codes.
template <class Block, int kTileBits>
__device__ Element block_element(const uint8_t* data, int64_t index) {
  const uint8_t* block = data + index / Block::kValues * Block::kBytes;
  const int i = static_cast<int>(index % Block::kValues);
  const uint32_t code = Block::code(block, i);
  const float scale = Block::scale(block, i / Block::kGroup);
  if constexpr (Block::kType == DType::kNvfp4) {
    return nvfp4_element(code, 2 * scale);
  } else if constexpr (kTileBits == 0) {
    return {code, scale, 0};
  } else {
    // Centring keeps the BF16 rounding of scale and offset small beside the weights.
    constexpr int kCentre = 1 << (Block::kBits - 1);
    const auto slope = static_cast<float>(Block::level(1) - Block::level(0));
    const float centre = scale * static_cast<float>(Block::level(kCentre)) + Block::offset(block, i / Block::kGroup);
    return {code + (1 << (kTileBits - 1)) - kCentre, scale * slope, centre};
  }
}

__device__ __noinline__ Element read_element(const PackSource& source, int row, int column) {
  const uint8_t* data = source.view.data;
  const int64_t index = int64_t{row} * source.view.cols + column;
  switch (source.view.type) {
    case DType::kFp8:
      return {data[index], 0x1p100F * read_plane(source, row, column), 0};
    case DType::kNvfp4Planes:
      return nvfp4_element(data[index / 2] >> column % 2 * 4 & 15, read_plane(source, row, column));
    case DType::kNvfp4:
      return block_element<Nvfp4, 0>(data, index);
    case DType::kQ8_0:
      return block_element<Q8_0, 0>(data, index);
    case DType::kIQ4_NL:
      return block_element<IQ4_NL, 0>(data, index);
    case DType::kIQ4_XS:
      return block_element<IQ4_XS, 0>(data, index);
    case DType::kQ4_0:
      return block_element<Q4_0, 4>(data, index);
    case DType::kQ4_1:
      return block_element<Q4_1, 4>(data, index);
    case DType::kQ3_K:
      return block_element<Q3_K, 4>(data, index);
    case DType::kQ4_K:
      return block_element<Q4_K, 4>(data, index);
    case DType::kIQ3_S:
      return block_element<IQ3_S, 4>(data, index);
    case DType::kQ5_0:
      return block_element<Q5_0, 5>(data, index);
    case DType::kQ5_1:
      return block_element<Q5_1, 5>(data, index);
    case DType::kQ5_K:
      return block_element<Q5_K, 5>(data, index);
    case DType::kQ6_K:
      return block_element<Q6_K, 6>(data, index);
    default:
      return {round_to_bf16(read_scalar(source.view.type, data, index) * read_plane(source, row, column)), 0, 0};
  }
}

struct NativeFp8Tile {
  static constexpr int kBytes = weight_tile_bytes(Packing::kNativeFp8);

  // A block's rows run through both of its weight tiles.
  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
    const int half = threadIdx.x / 32 % 2;
#pragma unroll 1
    for (int first = 4 * lane; first < kBytes; first += 128) {
      const int row = first / kTileCols;
      uint32_t word = 0;
#pragma unroll 1
      for (int i = 0; i < 4; ++i) word |= read(row, first % kTileCols + i).code << 8 * i;
      *reinterpret_cast<uint32_t*>(tile - half * kBytes + fp8_offset(row, half * kTileCols + first % kTileCols)) = word;
    }
  }
};

struct NativeNvfp4Tile {
  static constexpr int kBytes = Nvfp4Weights::kBytes;

  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
#pragma unroll 1
    for (int first = 2 * lane; first < kTileRows * kTileCols; first += 64) {
      const int row = first / kTileCols;
      const int column = first % kTileCols;
      const Element even = read(row, column);
      tile[Nvfp4Weights::code_offset(row, column)] = even.code | read(row, column + 1).code << 4;
      if (column % Nvfp4Weights::kGroupCols == 0)
        tile[Nvfp4Weights::scale_offset(row, column)] = float_to_e4m3(even.scale);
    }
  }
};

template <class WeightTile>
__global__ void __launch_bounds__(32 * kPackWarps) pack(const __grid_constant__ PackArgs args) {
  const int k_tile = blockIdx.x * kPackWarps + threadIdx.x / 32;
  const int row_tile = args.first_row_tile + blockIdx.y;
  if (k_tile >= args.k_tiles) return;
  uint8_t* target = args.weight_tiles + (int64_t{row_tile} * args.k_tiles + k_tile) * WeightTile::kBytes;
  WeightTile::pack(target, threadIdx.x % 32, [&](int tile_row, int column) {
    const int row = args.gated ? row_tile * 8 + tile_row % 8 : row_tile * kTileRows + tile_row;
    int index = args.gated ? tile_row / 8 : 0;
    while (!args.gated && index + 1 < args.source_count && row >= args.sources[index + 1].first_row) ++index;
    const PackSource& source = args.sources[index];
    if (row - source.first_row >= source.view.rows || k_tile * kTileCols >= source.view.cols) return Element{};
    Element element = read_element(source, row - source.first_row, k_tile * kTileCols + column);
    if (args.saturates && element.code % 128 == 127) --element.code;
    return element;
  });
}

}  // namespace

Kernel<PackArgs> pack_kernel(Packing packing) {
  if (packing == Packing::kNativeFp8) return pack<NativeFp8Tile>;
  if (packing == Packing::kNativeNvfp4) return pack<NativeNvfp4Tile>;
  return visit_weight_tile(packing, []<class WeightTile>(WeightTile) -> Kernel<PackArgs> { return pack<WeightTile>; });
}

}  // namespace lockstep::cuda
