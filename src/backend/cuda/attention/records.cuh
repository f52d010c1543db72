// The softmax weights of one KV block and head, on their way from the first pass of a decode to the second:
//   record = [group of 8 keys][row][8 weights in BF16], then [row][lane of the row's four][base and sum in FP32]
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/attention/softmax.cuh"

namespace lockstep::cuda {

// A lane's view of the records of a tile of `rows` rows.
class WeightRecords {
 public:
  __device__ explicit WeightRecords(int rows) : rows_(rows) {}

  __device__ int bytes() const { return weight_record_bytes(rows_); }

  __device__ uint8_t* find(const AttentionArgs& args, const AttentionItem& item, int block, int kv_head) const {
    return reinterpret_cast<uint8_t*>(args.partials) +
           (item.first_record_byte + (block * args.shape.kv_heads + kv_head) * bytes());
  }

  __device__ void store(const BlockWeights& block, uint8_t* record) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = 32 * half + lane_;
      if (entry >= 4 * rows_) break;
#pragma unroll
      for (int keys = 0; keys < 8; ++keys) {
        reinterpret_cast<uint32_t*>(record)[4 * rows_ * keys + entry] = block.weights[keys / 2][keys % 2 * 2 + half];
      }
      reinterpret_cast<float2*>(record)[16 * rows_ + entry] = {block.base[half], block.sum[half]};
    }
  }

  // Both loads are from shared memory. Rows beyond the last repeat it.
  __device__ void load_weights(uint32_t record, uint32_t (&weights)[4][4]) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      load_matrices(weights[step], record + 32 * rows_ * step + 16 * (lane_ / 16 * rows_ + min(lane_ % 16, rows_ - 1)));
    }
  }

  __device__ void load_scalars(uint32_t record, BlockWeights& block) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int entry = 4 * min(8 * half + lane_ / 4, rows_ - 1) + lane_ % 4;
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(block.base[half]), "=f"(block.sum[half])
                   : "r"(record + 8 * (16 * rows_ + entry))
                   : "memory");
    }
  }

 private:
  const int rows_;
  const int lane_ = threadIdx.x % 32;
};

}  // namespace lockstep::cuda
