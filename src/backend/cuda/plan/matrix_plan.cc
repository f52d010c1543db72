#include "backend/cuda/plan/matrix_plan.h"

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

}  // namespace

std::vector<Panel> plan_panels(const MatrixSource& source) {
  check_source(source);
  std::vector<Panel> panels;
  int outputs = 0;
  for (int index = 0; index < std::ssize(source.parts); ++index) {
    const MatrixView& part = source.parts[index];
    const Packing packing = packing_for(part.type);
    if (panels.empty() || panels.back().shape.packing != packing || panels.back().parts == kMaxPackSources) {
      panels.push_back({.shape = {packing, 0, part.cols / kSlabCols}, .first_part = index, .first_output = outputs});
    }
    ++panels.back().parts;
    panels.back().outputs += part.rows;
    outputs += part.rows;
  }
  for (Panel& panel : panels) {
    panel.gated = source.gated && panel.parts == 2;
    panel.gating = source.gating;
    panel.shape.row_tiles = ceil_div(panel.outputs, kSlabRows);
    panel.shape.segments = choose_segments(panel.shape.row_tiles, panel.shape.slabs, panel.gated);
    if (panel.gated) panel.outputs /= 2;
  }
  return panels;
}

}  // namespace lockstep::cuda
