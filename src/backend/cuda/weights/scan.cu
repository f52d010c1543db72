// The sums are of integers, so their order does not matter.
#include "backend/cuda/weights/resident.cuh"
#include "backend/cuda/weights/scan_arguments.h"
#include "base/content_hash.h"

namespace lockstep::cuda {
namespace {

// Eight bytes of the matrix as a file would hold it.
template <int kWordBits>
__device__ uint64_t read_half(const MatrixView& matrix, int64_t half, bool& is_finite) {
  constexpr int kWords = 64 / kWordBits;
  uint64_t bits = 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const uint32_t word = stored_word(matrix, half * kWords + i);
    is_finite &= isfinite(widen_word(matrix.type, word));
    bits |= uint64_t{word} << i * kWordBits;
  }
  return bits;
}

__global__ void scan_values(const __grid_constant__ ValueScanArgs args) {
  bool is_finite = true;
  const auto read = [&](int64_t half) {
    return args.matrix.type == DType::kF32 ? read_half<32>(args.matrix, half, is_finite)
                                           : read_half<16>(args.matrix, half, is_finite);
  };
  uint64_t hash = 0;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t unit = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; unit < args.units; unit += stride) {
    hash += hash_term(read(2 * unit), read(2 * unit + 1), unit);
  }
  for (int distance = 16; distance > 0; distance /= 2) hash += __shfl_xor_sync(~0U, hash, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&args.sums->hash, hash);
  if (!is_finite) args.sums->not_finite = 1;
}

}  // namespace

Kernel<ValueScanArgs> value_scan_kernel() { return scan_values; }

}  // namespace lockstep::cuda
