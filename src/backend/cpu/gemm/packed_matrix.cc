#include "backend/cpu/gemm/packed_matrix.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/gemm/quant_packing.h"
#include "base/error.h"
#include "formats/traits.h"

namespace lockstep::cpu {
namespace {

// Short sums lose less precision than one long one, and this many columns of a panel stay in the L1 cache.
constexpr int64_t kPartCols = 128;
constexpr int64_t kScaleRowBytes = kPanelRows * sizeof(float);
// How much of a file is resident at once while it is packed.
constexpr int64_t kBandBytes = int64_t{4} << 20;

bool has_scales_along_rows(const MatrixView& source) {
  const ScalePlane& plane = source.scales;
  const bool has_plane = plane.data != nullptr || plane.block_cols > 1;  // a plan's views have no data yet
  return has_plane && plane.block_cols < source.cols;
}

PanelFormat format_of(const MatrixView& source) {
  if (source.rows < 1 || source.cols < 1 || source.cols % block_values(source.type) != 0) {
    fail("a {} matrix cannot have {} rows of {} values", dtype_name(source.type), source.rows, source.cols);
  }
  PanelFormat format{.type = source.type, .cols = source.cols};
  const ScalePlane& plane = source.scales;
  const Encoding encoding = dtype_info(source.type).encoding;
  if (source.type == DType::kNvfp4Planes) {
    if (plane.type != DType::kFp8 || plane.block_rows != 1 || plane.block_cols != 16 || source.cols % 16 != 0) {
      fail("an NVFP4 matrix needs one E4M3 scale for every 16 values of a row");
    }
    format.type = DType::kNvfp4;
  } else if (encoding == Encoding::kFloat) {
    format.has_part_scales = has_scales_along_rows(source);
    format.part_cols = format.has_part_scales ? plane.block_cols : kPartCols;
  } else if (encoding != Encoding::kBlocks || has_scales_along_rows(source)) {
    fail("the CPU back end cannot multiply by {} weights with these scales", dtype_name(source.type));
  }
  if (is_block_type(format.type)) format.table = level_table(format.type);
  return format;
}

int64_t part_bytes(const PanelFormat& format) {
  return (format.has_part_scales ? kScaleRowBytes : 0) + format.part_cols * kPanelRows * block_bytes(format.type);
}

int64_t panel_bytes_of(const PanelFormat& format) {
  int64_t bytes = 0;
  if (is_block_type(format.type)) {
    bytes = quantized_panel_bytes(format);
  } else {
    bytes = format.cols * kPanelRows * block_bytes(format.type);
    if (format.has_part_scales) bytes += ceil_div(format.cols, format.part_cols) * kScaleRowBytes;
  }
  return round_up(bytes, kCacheLine) + 2 * kScaleRowBytes;
}

// What the kernels' sums lack because of how they read a type.
float type_factor(DType type) {
  return visit_format(type, [&]<class Format>(Format) {
    if constexpr (BlockFormat<Format>) {
      return Format::kScaleUnit * (Format::kScales == ScaleKind::kE4m3 ? kE4m3Shortfall : 1);
    } else {
      return type == DType::kFp8 ? kE4m3Shortfall : 1;
    }
  });
}

template <class Element>
void interleave(const uint8_t* from, int64_t count, uint8_t* to) {
  for (int64_t i = 0; i < count; ++i)
    memcpy(to + i * kPanelRows * sizeof(Element), from + i * sizeof(Element), sizeof(Element));
}

void pack_float_panel(const MatrixView& source, const PanelFormat& format, int first_row, int rows, uint8_t* panel) {
  const int64_t bytes = block_bytes(format.type);
  std::vector<uint8_t> repacked;
  const uint8_t* data = source.repacker == nullptr ? source.data + first_row * format.cols * bytes
                                                   : with_data(slice_rows(source, first_row, rows), repacked).data;
  const auto copy = bytes == 4 ? interleave<uint32_t> : (bytes == 2 ? interleave<uint16_t> : interleave<uint8_t>);
  for (int64_t col = 0; col < format.cols; col += format.part_cols, panel += part_bytes(format)) {
    for (int lane = 0; lane < rows; ++lane) {
      const int row = first_row + lane;
      if (format.has_part_scales) {
        store_unaligned(panel + lane * sizeof(float), plane_scale(source, row, static_cast<int>(col)));
      }
      copy(data + (lane * format.cols + col) * bytes, std::min(format.part_cols, format.cols - col),
           panel + (format.has_part_scales ? kScaleRowBytes : 0) + lane * bytes);
    }
  }
}

void unpack_float_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out) {
  const int64_t bytes = block_bytes(format.type);
  for (int64_t first = 0; first < format.cols; first += format.part_cols, panel += part_bytes(format)) {
    const float scale = format.has_part_scales ? load_unaligned<float>(panel + lane * sizeof(float)) : 1;
    const uint8_t* values = panel + (format.has_part_scales ? kScaleRowBytes : 0) + lane * bytes;
    visit_format(format.type, [&]<class Format>(Format) {
      if constexpr (FloatFormat<Format>) {
        for (int64_t i = 0; i < std::min(format.part_cols, format.cols - first); ++i) {
          out[first + i] =
              Format::widen(load_unaligned<typename Format::Word>(values + i * kPanelRows * bytes)) * scale;
        }
      }
    });
  }
}

}  // namespace

int64_t PackedMatrix::bytes_for(const MatrixView& source) {
  return ceil_div<int64_t>(source.rows, kPanelRows) * panel_bytes_of(format_of(source));
}

PackedMatrix::PackedMatrix(const MatrixView& source, std::span<const float> bias, Arena& arena, ThreadPool& pool)
    : format_(format_of(source)),
      rows_(source.rows),
      panel_bytes_(panel_bytes_of(format_)),
      memory_(arena.take(panels() * panel_bytes_)) {
  fill(source, bias, pool);
}

void PackedMatrix::fill(const MatrixView& source, std::span<const float> bias, ThreadPool& pool) {
  if (source.column_order != nullptr && source.residence != Residence::kKept) {
    column_order_.assign(source.column_order, source.column_order + source.cols);
  }
  const int64_t band = std::max<int64_t>(kBandBytes / panel_bytes_, pool.threads());
  for (int64_t first = 0; first < panels(); first += band) {
    pool.for_each(std::min(band, panels() - first), 1, [&](int64_t i, int) { pack_panel(source, bias, first + i); });
    MatrixView done = source;
    done.rows = static_cast<int>(std::min(rows_, (first + band) * kPanelRows));
    release_pages(done);
  }
}

void PackedMatrix::pack_panel(const MatrixView& source, std::span<const float> bias, int64_t index) {
  uint8_t* panel = memory_.data() + index * panel_bytes_;
  const auto first_row = static_cast<int>(index * kPanelRows);
  const auto rows = static_cast<int>(std::min(kPanelRows, rows_ - first_row));
  if (source.residence == Residence::kKept) {
    // Only plain floats can get a new scale or bias by themselves.
    if (is_quantized() || source.scales.data != nullptr) return;
  } else if (is_quantized()) {
    pack_quantized_panel(source, first_row, rows, panel);
  } else {
    pack_float_panel(source, format_, first_row, rows, panel);
  }
  const bool plane_is_packed = format_.has_part_scales || source.type == DType::kNvfp4Planes;
  uint8_t* row_scales = panel + panel_bytes_ - 2 * kScaleRowBytes;
  for (int lane = 0; lane < rows; ++lane) {
    const float scale = plane_is_packed ? 1 : plane_scale(source, first_row + lane, 0);
    store_unaligned(row_scales + lane * sizeof(float), scale * source.tensor_scale * type_factor(format_.type));
    if (!bias.empty()) store_unaligned(row_scales + kScaleRowBytes + lane * sizeof(float), bias[first_row + lane]);
  }
}

void PackedMatrix::unpack_row(int64_t row, float* out) const {
  const int64_t index = row / kPanelRows;
  const int64_t lane = row % kPanelRows;
  (is_quantized() ? unpack_quantized_row : unpack_float_row)(format_, panel(index), lane, out);
  const float scale = row_scales(index)[lane] / type_factor(format_.type);
  for (int64_t i = 0; i < cols(); ++i) out[i] *= scale;
}

}  // namespace lockstep::cpu
