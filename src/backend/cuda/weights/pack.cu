// Repacks matrices from their file formats into weight tiles, at load and at each refill. A warp writes one tile,
// reading its weights one at a time through the format's traits. Nothing is summed.
#include "backend/cuda/weights/block_packing.h"
#include "backend/cuda/weights/native_layout.h"
#include "backend/cuda/weights/pack_arguments.h"
#include "backend/cuda/weights/resident.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

// Staged tensors are aligned, unlike those of a file.
template <FloatFormat Format>
__device__ float read_float(const uint8_t* data, int64_t index) {
  return Format::widen(reinterpret_cast<const typename Format::Word*>(data)[index]);
}

// One weight of a source.
struct Place {
  const uint8_t* data;
  int64_t index;
  float plane_scale;
};

__device__ float read_plane(const PackSource& source, int row, int column) {
  const ScalePlane& plane = source.view.scales;
  if (plane.data == nullptr) return 1;
  const int64_t block_row = (row + source.scale_row_skew) / plane.block_rows;
  const int64_t index = block_row * ceil_div(source.view.cols, plane.block_cols) + column / plane.block_cols;
  return visit_format(plane.type, [&]<class Format>(Format) {
    if constexpr (FloatFormat<Format>) {
      return read_float<Format>(plane.data, index);
    } else {
      return NAN;  // the readers refuse such scales
    }
  });
}

template <FloatFormat Format>
__device__ Element element_of(Format, const Place& at) {
  return {round_to_bf16(read_float<Format>(at.data, at.index) * at.plane_scale), 0, 0};
}

template <PackedBlockFormat Block>
__device__ Element element_of(Block, const Place& at) {
  return BlockPacking<Block>::element(at.data, at.index);
}

__device__ Element element_of(Fp8, const Place& at) { return {at.data[at.index], 0x1p100F * at.plane_scale, 0}; }

__device__ Element element_of(Nvfp4Planes, const Place& at) {
  return nvfp4_element(Nvfp4Planes::code(at.data, at.index), at.plane_scale);
}

// These never come: the host dequantises the first, and packing_for() refuses the others.
__device__ Element element_of(Traits<DType::kInt8Asym>, const Place&) { return {}; }
template <BytesFormat Format>
__device__ Element element_of(Format, const Place&) {
  return {};
}

__device__ __noinline__ Element read_element(const PackSource& source, int row, int column) {
  const Place place{source.view.data, int64_t{row} * source.view.cols + column, read_plane(source, row, column)};
  return visit_format(source.view.type, [&](auto format) { return element_of(format, place); });
}

// The code that a BF16 tile holds now. The lane that reads it is the one that writes it again.
__device__ Element kept_element(const uint8_t* tile, int row, int column) {
  const int pair = column / 8 * 2 + row / 8;
  const int word = Words<16>::index(row % 8 * 4 + column % 8 / 2, 32, pair);
  return {reinterpret_cast<const uint32_t*>(tile)[word] >> column % 2 * 16 & 0xFFFF, 0, 0};
}

__device__ Element resident_element(const MatrixView& view, int row, int column) {
  return {round_to_bf16(widen_word(view.type, stored_word(view, int64_t{row} * view.cols + column))), 0, 0};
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
    if (source.view.residence == Residence::kKept) return kept_element(target, tile_row, column);
    if (source.view.residence == Residence::kDevice) {
      return resident_element(source.view, row - source.first_row, k_tile * kTileCols + column);
    }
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
