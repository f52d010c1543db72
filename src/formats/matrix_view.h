#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/dtype.h"

namespace lockstep {

class Repacker;

// Scales kept apart from the values: a row-major grid with one entry per block of the matrix.
// FP8 uses blocks of 1 x cols or 128 x 128, NVFP4 planes use 1 x 16.
struct ScalePlane {
  const uint8_t* data = nullptr;  // null when there is none
  DType type = DType::kF32;       // kF32, kF16, kBF16 or kFp8
  int block_rows = 1;
  int block_cols = 1;
};

// Where a matrix's values are. Only a back end's `refill` takes the last two.
enum class Residence : uint8_t {
  kHost,
  kDevice,  // plain floats in the back end's own memory
  kKept,    // nowhere: the back end keeps those that it has
};

// A row-major weight matrix [outputs, inputs] as it lies in a file. It owns nothing, and `data` may be unaligned.
// value = stored value * plane scale * tensor_scale.
struct MatrixView {
  DType type = DType::kF32;
  int rows = 0;
  int cols = 0;
  const uint8_t* data = nullptr;
  ScalePlane scales;
  float tensor_scale = 1;
  bool file_backed = false;  // its pages can be dropped once a back end has packed them
  Residence residence = Residence::kHost;
  DType device_type = DType::kF32;  // of values on the device, which stand for their roundings to `type`
  // In place of `data`, which is then null: the matrix is this one's rows from `first_row` on.
  const Repacker* repacker = nullptr;
  int first_row = 0;
  int stored_row_bytes = 0;  // in the file, if that is not the type's
  // Act-order: stored value i of each row belongs to column column_order[i]. Null where they are in order.
  const int32_t* column_order = nullptr;
};

// Whether the types, the shapes and the grids of scales agree, so that one matrix can take the other's place.
bool have_same_layout(const MatrixView& a, const MatrixView& b);

// Values and scales together.
int64_t stored_bytes(const MatrixView& matrix);

// Writes rows in the matrix's type, whether they lie so in the file or not.
void copy_rows(const MatrixView& matrix, int first, int count, uint8_t* out);
// The matrix itself, unless it has a repacker: then the same matrix, with its `data` in `buffer`.
MatrixView with_data(const MatrixView& matrix, std::vector<uint8_t>& buffer);
// Consecutive rows of a matrix. `first` must start a block of its scales.
MatrixView slice_rows(const MatrixView& matrix, int first, int count);

// The bytes of the values, then those of the scale plane. This and the next two need `data`.
std::array<std::span<const uint8_t>, 2> stored_spans(const MatrixView& matrix);

// Whether a value or a scale is one of FP8's two NaN codes, which decode as numbers.
bool has_fp8_nan(const MatrixView& matrix);
// Whether no other value or scale is a NaN or an infinity.
bool is_finite(const MatrixView& matrix);

// The entry of the scale plane that covers a value; 1 when there is no plane.
float plane_scale(const MatrixView& matrix, int row, int col);

void dequantize_row(const MatrixView& matrix, int row, std::span<float> out);

// Takes a file-backed matrix out of resident memory. The view stays readable.
void release_pages(const MatrixView& matrix);
// The same for part of a mapped file.
void release_bytes(std::span<const uint8_t> bytes);

}  // namespace lockstep
