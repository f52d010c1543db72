#include "backend/cuda/weights/matrix_plan.h"

#include <algorithm>

#include "backend/common/validation.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

void check_source(const MatrixSource& source) {
  validate(source);
  for (const MatrixView& part : source.parts) {
    if (part.cols % kTileCols != 0 || part.cols > kMaxInputs) {
      fail("the CUDA back end needs matrix widths that are multiples of {} up to {}, not {}", kTileCols, kMaxInputs,
           part.cols);
    }
    const ScalePlane& plane = part.scales;
    if (part.type == DType::kFp8 && plane.data != nullptr && plane.block_cols % kTileCols != 0) {
      fail("the CUDA back end cannot run FP8 scales that cover {} columns each", plane.block_cols);
    }
  }
}

bool has_block_scales(const MatrixView& part) {
  return part.scales.data != nullptr && part.scales.block_cols < part.cols;
}

InputType input_type(const MatrixView& part, int activation_bits) {
  const Packing packing = packing_for(part.type);
  if (packing == Packing::kNvfp4 && activation_bits <= 4) return InputType::kNvfp4;
  const bool scales_fit =
      !has_block_scales(part) || (part.scales.block_cols % kFp8BlockCols == 0 && part.scales.block_rows % 8 == 0);
  return packing == Packing::kFp8 && activation_bits <= 8 && scales_fit ? InputType::kFp8 : InputType::kBf16;
}

Submatrix start_submatrix(const MatrixView& part, const InputRule& rule) {
  Submatrix sub{.shape = {packing_for(part.type), 0, part.cols / kTileCols},
                .input = input_type(part, rule.activation_bits),
                .inputs = part.cols};
  if (part.column_order != nullptr) {
    sub.reorders_inputs = rule.can_reorder && part.cols <= kMaxReorderedInputs && sub.shape.packing != Packing::kBf16;
    if (!sub.reorders_inputs) sub.shape.packing = Packing::kBf16;
  }
  if (sub.input == InputType::kNvfp4 && rule.features.has(kBlockScaledMma)) sub.shape.packing = Packing::kNativeNvfp4;
  if (sub.input == InputType::kFp8 && rule.features.has(kFp8Wgmma)) {
    sub.shape = {Packing::kNativeFp8, 0, round_up(sub.shape.k_tiles, 2)};
  }
  return sub;
}

bool can_stack(const Submatrix& sub, const Submatrix& next, bool gated) {
  // Each eight rows of native FP8 share a block scale, so a part must not start in the middle of them.
  const bool splits_scales = sub.shape.packing == Packing::kNativeFp8 && !gated && sub.outputs % 8 != 0;
  return sub.shape.packing == next.shape.packing && sub.input == next.input && !splits_scales;
}

}  // namespace

bool have_same_column_order(const MatrixView& a, const MatrixView& b) {
  if (a.column_order == nullptr || b.column_order == nullptr) return a.column_order == b.column_order;
  // The order of a kept matrix can no longer be read.
  return a.residence == Residence::kKept || b.residence == Residence::kKept ||
         std::equal(a.column_order, a.column_order + a.cols, b.column_order);
}

std::vector<Submatrix> plan_submatrices(const MatrixSource& source, const InputRule& rule) {
  check_source(source);
  std::vector<Submatrix> submatrices;
  int outputs = 0;
  for (int index = 0; index < std::ssize(source.parts); ++index) {
    const MatrixView& part = source.parts[index];
    Submatrix next = start_submatrix(part, rule);
    next.first_part = index;
    next.first_output = outputs;
    const bool joins = index > 0 && can_stack(submatrices.back(), next, source.gated) &&
                       (next.shape.packing == Packing::kBf16 || have_same_column_order(source.parts[index - 1], part));
    if (!joins) submatrices.push_back(next);
    ++submatrices.back().parts;
    submatrices.back().outputs += part.rows;
    outputs += part.rows;
  }
  for (Submatrix& sub : submatrices) {
    sub.gated = source.gated && sub.parts == 2;
    sub.gating = source.gating;
    sub.shape.row_tiles = ceil_div(sub.outputs, kTileRows);
    // Native FP8 needs its second accumulator for block scales, and has none left for split-K.
    if (sub.shape.packing != Packing::kNativeFp8) {
      sub.shape.k_parts = choose_k_parts(sub.shape.row_tiles, sub.shape.k_tiles, sub.gated);
    }
    if (sub.gated) sub.outputs /= 2;
  }
  return submatrices;
}

}  // namespace lockstep::cuda
