#include "model/files/tensor_reader.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "formats/scalars.h"

namespace lockstep {
namespace {

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

const Tensor& TensorReader::take(const std::string& name) {
  if (!has(name)) fail("{}: the tensor {} is missing", source_, name);
  const Tensor& tensor = table_.at(name);
  taken_.insert(&tensor);
  return tensor;
}

const Tensor& TensorReader::take(const std::string& name, const std::vector<int64_t>& shape) {
  const Tensor& tensor = take(name);
  if (squeezed(tensor.shape) != squeezed(shape)) refuse_shape(tensor, shape_text(shape));
  return tensor;
}

std::vector<float> TensorReader::take_vector(const std::string& name, int rows, int cols) {
  const Tensor& tensor = take(name, squeezed({rows, cols}));
  if (!is_weight_type(tensor.type)) fail("{}: the tensor {} cannot be {}", source_, name, dtype_name(tensor.type));
  std::vector<float> values = to_floats(tensor);
  if (!std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); })) {
    fail("{}: the tensor {} holds a value that is not finite", source_, name);
  }
  return values;
}

void TensorReader::excuse_zeros(const std::string& name) {
  if (has(name)) excused_.insert(&table_.at(name));
}

std::vector<int64_t> TensorReader::take_integers(const std::string& name) {
  const Tensor& tensor = take(name);
  if (tensor.type != DType::kI64)
    fail("{}: the tensor {} is {}, and must be I64", source_, name, dtype_name(tensor.type));
  // A table that was made from a header alone has no values.
  std::vector<int64_t> values(tensor.data == nullptr ? 0 : tensor.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = load_unaligned<int64_t>(tensor.data + i * sizeof(int64_t));
  return values;
}

void TensorReader::pass_over(std::string_view name) {
  for (const Tensor& tensor : table_.all()) {
    if (tensor.name.starts_with(name.substr(0, name.rfind('.') + 1))) taken_.insert(&tensor);
  }
}

void TensorReader::refuse_shape(const Tensor& tensor, std::string_view expected) const {
  fail("{}: the tensor {} has the shape {}, but the model's settings call for {}", source_, tensor.name,
       shape_text(tensor.shape), expected);
}

void TensorReader::refuse_leftovers(const std::function<bool(std::string_view)>& matters,
                                    std::string_view family) const {
  for (const Tensor& tensor : table_.all()) {
    if (taken_.contains(&tensor) || !matters(tensor.name)) continue;
    if (excused_.contains(&tensor) && std::ranges::count(to_floats(tensor), 0.0F) == tensor.elements()) continue;
    fail("{}: the tensor {} has no place in a {} model with these settings", source_, tensor.name, family);
  }
}

int number_after(std::string_view prefix, std::string_view name) {
  int number = -1;
  if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
  return number;
}

}  // namespace lockstep
