#include "backend/cuda/weights/matrix_plan.h"

namespace lockstep::cuda {
namespace {

void check_source(const MatrixSource& source) {
  if (source.parts.empty()) fail("a matrix has no parts");
  int64_t rows = 0;
  for (const MatrixView& part : source.parts) {
    if (part.rows < 1 || part.cols != source.parts[0].cols)
      fail("the parts of a matrix differ in width, or one is empty");
    if (part.cols < 1 || part.cols % kSlabCols != 0) {
      fail("the CUDA back end needs matrix widths that are multiples of {}, not {}; use --device cpu", kSlabCols,
           part.cols);
    }
    const ScalePlane& plane = part.scales;
    if (part.type == DType::kFp8 && plane.data != nullptr && plane.block_cols % kSlabCols != 0) {
      fail("the CUDA back end cannot run FP8 scales that cover {} columns each", plane.block_cols);
    }
    rows += part.rows;
  }
  if (source.gated && (source.parts.size() != 2 || source.parts[0].rows != source.parts[1].rows)) {
    fail("a gated matrix needs two parts of one size");
  }
  if (!source.bias.empty() && std::ssize(source.bias) != rows) {
    fail("a matrix of {} rows cannot have {} biases", rows, source.bias.size());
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

Panel start_panel(const MatrixView& part, const InputRule& rule) {
  Panel panel{.shape = {packing_for(part.type), 0, part.cols / kSlabCols},
              .input = input_type(part, rule.activation_bits),
              .inputs = part.cols};
  if (panel.input == InputType::kNvfp4 && !rule.has_wgmma) panel.shape.packing = Packing::kNativeNvfp4;
  if (panel.input == InputType::kFp8 && rule.has_wgmma) {
    panel.shape = {Packing::kNativeFp8, 0, round_up(panel.shape.slabs, 2)};
  }
  return panel;
}

bool can_stack(const Panel& panel, const Panel& next, bool gated) {
  // Eight rows share a block's scale.
  const bool splits_scales = panel.shape.packing == Packing::kNativeFp8 && !gated && panel.outputs % 8 != 0;
  return panel.shape.packing == next.shape.packing && panel.input == next.input && panel.parts < kMaxPackSources &&
         !splits_scales;
}

}  // namespace

std::vector<Panel> plan_panels(const MatrixSource& source, const InputRule& rule) {
  check_source(source);
  std::vector<Panel> panels;
  int outputs = 0;
  for (int index = 0; index < std::ssize(source.parts); ++index) {
    const MatrixView& part = source.parts[index];
    Panel next = start_panel(part, rule);
    next.first_part = index;
    next.first_output = outputs;
    if (panels.empty() || !can_stack(panels.back(), next, source.gated)) panels.push_back(next);
    ++panels.back().parts;
    panels.back().outputs += part.rows;
    outputs += part.rows;
  }
  for (Panel& panel : panels) {
    panel.gated = source.gated && panel.parts == 2;
    panel.gating = source.gating;
    panel.shape.row_tiles = ceil_div(panel.outputs, kSlabRows);
    // Native FP8 spends its second set of sums on blocks, and has none for segments.
    if (panel.shape.packing != Packing::kNativeFp8) {
      panel.shape.segments = choose_segments(panel.shape.row_tiles, panel.shape.slabs, panel.gated);
    }
    if (panel.gated) panel.outputs /= 2;
  }
  return panels;
}

}  // namespace lockstep::cuda
