#pragma once

#include "backend/cpu/attention/attention_kernels.h"
#include "backend/cpu/delta/delta_kernels.h"
#include "backend/cpu/gemm/float_kernels.h"
#include "backend/cpu/gemm/quantized_kernels.h"
#include "backend/cpu/mla/indexer_kernels.h"
#include "backend/cpu/simd/row_kernels.h"

namespace lockstep::cpu {

// Packing leaves only floats and blocks.
template <class Simd>
void multiply_panel(const PanelFormat& format, const uint8_t* panel, const Operand& in, float* sums) {
  visit_format(format.type, [&]<DType kType>(Traits<kType>) {
    if constexpr (FloatFormat<Traits<kType>>) FloatGemm<Simd, kType>::multiply(format, panel, in, sums);
    if constexpr (BlockFormat<Traits<kType>>) {
      QuantizedGemm<Simd, quant_layout<Traits<kType>>()>::multiply(format, panel, in, sums);
    }
  });
}

// `Simd` supplies, for one instruction set:
//   Floats, Ints, Words          vectors of one width
//   kFloatTokens                 tokens in a tile of a float GEMM
//   kDotVectors, kDotTokens      the tile of a quantised GEMM
//   add_products, run_length     exact sums of byte products, and how many words one call may take
//   add_pair_products, kPairRows  the same for 16-bit pairs, and the rows in their tile
//   kLargestUnsigned             weight bytes beyond this must be passed as signed
//   fma, look_up, widen_*, narrow_to_*
template <class Simd>
constexpr Kernels make_kernels(const char* name) {
  using Rows = RowKernels<Simd>;
  return {
      .name = name,
      .dot = Rows::dot,
      .scale = Rows::scale,
      .gate = Rows::gate,
      .gate_by_sigmoid = Rows::gate_by_sigmoid,
      .soft_cap = Rows::soft_cap,
      .quantize_row = Rows::quantize_row,
      .multiply = multiply_panel<Simd>,
      .finish_panel = Rows::finish_panel,
      .encode_head = AttentionKernels<Simd>::encode_head,
      .attend_split = AttentionKernels<Simd>::attend_split,
      .score_split = AttentionKernels<Simd>::score_split,
      .merge_partial = AttentionKernels<Simd>::merge_partial,
      .score_pools = PoolKernels<Simd>::score,
      .convolve = DeltaKernels<Simd>::convolve,
      .advance_delta = DeltaKernels<Simd>::template advance<false>,
      .advance_channel_delta = DeltaKernels<Simd>::template advance<true>,
      .channel_decays = DeltaKernels<Simd>::channel_decays,
      .read_all = Rows::read_all,
  };
}

}  // namespace lockstep::cpu
