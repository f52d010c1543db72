#include "formats/tensor.h"

#include <functional>
#include <numeric>

#include "base/error.h"
#include "base/files.h"
#include "formats/untrusted.h"

namespace lockstep {

int64_t TensorInfo::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t TensorInfo::bytes() const { return row_bytes(type, elements()); }

void check_shape(const TensorInfo& tensor, std::string_view file) {
  if (tensor.shape.size() > kMaxTensorRank) {
    fail("{}: tensor {} has {} dimensions; the limit is {}", file, quote(tensor.name), tensor.shape.size(),
         kMaxTensorRank);
  }
  int64_t elements = 1;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > kMaxTensorExtent) {
      fail("{}: tensor {} has an impossible dimension, {}", file, quote(tensor.name), extent);
    }
    if (extent > kMaxTensorElements / elements) {
      fail("{}: tensor {} has more than {} values", file, quote(tensor.name), kMaxTensorElements);
    }
    if (extent > 0) elements *= extent;
  }
  const int64_t cols = tensor.shape.empty() ? 1 : tensor.shape.back();
  if (cols % block_values(tensor.type) != 0) {
    fail("{}: tensor {} has rows of {} values, but {} needs a multiple of {}", file, quote(tensor.name), cols,
         dtype_name(tensor.type), block_values(tensor.type));
  }
}

MatrixView as_matrix(const Tensor& tensor) {
  const int64_t cols = tensor.shape.empty() ? 1 : tensor.shape.back();
  const int64_t rows = cols == 0 ? 0 : tensor.elements() / cols;
  if (rows > kMaxTensorExtent) fail("tensor {} has too many rows: {}", quote(tensor.name), rows);
  return {.type = tensor.type,
          .rows = static_cast<int>(rows),
          .cols = static_cast<int>(cols),
          .data = tensor.data,
          .file_backed = tensor.file_backed};
}

std::vector<float> to_floats(const Tensor& tensor) {
  const MatrixView matrix = as_matrix(tensor);
  std::vector<float> values(tensor.elements());
  for (int row = 0; row < matrix.rows; ++row) {
    dequantize_row(matrix, row, std::span(values).subspan(static_cast<size_t>(row) * matrix.cols));
  }
  return values;
}

std::span<const uint8_t> TensorTable::map_file(const std::filesystem::path& path) {
  return mappings_.emplace_back(std::make_shared<MappedFile>(path))->bytes();
}

void TensorTable::add(Tensor tensor, std::string_view file) {
  if (std::ssize(tensors_) == kMaxTensors) fail("{}: the model has more than {} tensors", file, kMaxTensors);
  if (!indices_.emplace(tensor.name, tensors_.size()).second) {
    fail("{}: tensor {} appears twice", file, quote(tensor.name));
  }
  tensor.file_backed = !mappings_.empty();
  tensors_.push_back(std::move(tensor));
}

const Tensor* TensorTable::find(std::string_view name) const {
  const auto found = indices_.find(name);
  if (found == indices_.end()) return nullptr;
  const Tensor& tensor = tensors_[found->second];
  if (!tensor.unsupported_type.empty()) {
    fail("tensor {} has type {}, which is not supported", quote(name), tensor.unsupported_type);
  }
  return &tensor;
}

const Tensor& TensorTable::at(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) fail("the model has no tensor {}", quote(name));
  return *tensor;
}

}  // namespace lockstep
