// How the mma.sync kernels turn finished sums into outputs.
#pragma once

#include "backend/cuda/kernels/arithmetic.cuh"
#include "backend/cuda/kernels/product_arguments.h"

namespace lockstep::cuda {

// A thread's four sums of a fragment: rows g and g + 8, tokens 2t and 2t + 1. What finishing them needs is loaded
// before the product, so that no memory latency is left at its end.
class FragmentEnd {
 public:
  __device__ FragmentEnd(const ProductTask& args, int place, int row_tile, int lane)
      : row_tile_(row_tile), row_(row_tile * kSlabRows + lane / 4), lane_(lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms_[half] = terms_at(args.row_terms, place)[row_ + 8 * half];
      if (args.finish == Finish::kAddToStream) norm_weight_[half] = args.norm_weight[row_ + 8 * half];
    }
  }

  __device__ void load_stream(const ProductTask& args) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = lane_ % 4 * 2 + i % 2;
      stream_[i] = token < args.tokens ? args.stream[at(args, token, row_ + i / 2 * 8)] : 0.0F;
    }
  }

  __device__ void write(const ProductTask& args, const float (&sums)[4], int first_token, int end_token, const float* token_scales) const {
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      const int token = first_token + lane_ % 4 * 2 + next;
      const bool live = token < end_token;
      const float scale = live ? token_scales[lane_ % 4 * 2 + next] : 0.0F;
      const float values[2] = {finish_product(sums[next], terms_[0], scale),
                               finish_product(sums[2 + next], terms_[1], scale)};
      if (args.finish == Finish::kAddToStream) {
        add_to_stream(args, values, next, token, live);
      } else if (live) {
        store(args, values, token);
      }
    }
  }

 private:
  __device__ static int64_t at(const ProductTask& args, int token, int column) { return int64_t{token} * args.out_stride + column; }

  __device__ void store(const ProductTask& args, const float (&values)[2], int token) const {
    if (args.finish == Finish::kGated) {
      const int column = row_tile_ * 8 + lane_ / 4;
      if (column < args.outputs) {
        static_cast<Bf16*>(args.out)[at(args, token, column)] = round_to_bf16(silu(values[0]) * values[1]);
      }
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = row_ + 8 * half;
      if (column >= args.outputs) continue;
      if (args.finish == Finish::kFloat) {
        static_cast<float*>(args.out)[at(args, token, column)] = values[half];
      } else {
        static_cast<Bf16*>(args.out)[at(args, token, column)] = round_to_bf16(values[half]);
      }
    }
  }

  // The same arithmetic as add_normalize; the next product adds up the groups' squares.
  __device__ void add_to_stream(const ProductTask& args, const float (&values)[2], int next, int token, bool live) const {
    float squares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = stream_[2 * half + next] + widen(round_to_bf16(values[half]));
      squares[half] = warp_sum<4, 16>(sum * sum);
      if (!live) continue;
      args.stream[at(args, token, row_ + 8 * half)] = sum;
      static_cast<Bf16*>(args.out)[at(args, token, row_ + 8 * half)] = round_to_bf16(sum * norm_weight_[half]);
    }
    static_assert(kNormGroup == kSlabRows);
    if (live && lane_ < 4) args.square_sums[token * args.shape.row_tiles + row_tile_] = squares[0] + squares[1];
  }

  int row_tile_;
  int row_;
  int lane_;
  RowTerms terms_[2];
  float norm_weight_[2] = {};
  float stream_[4] = {};
};

}  // namespace lockstep::cuda
