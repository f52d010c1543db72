#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

// Takes tensors from a file's table, checking their shapes and noting which were never asked for.
class TensorReader {
 public:
  // `table` must outlive the reader.
  TensorReader(const TensorTable& table, std::string source) : table_(table), source_(std::move(source)) {}

  const std::string& source() const { return source_; }
  bool has(std::string_view name) const { return table_.contains(name); }
  const Tensor& take(const std::string& name);
  // Dimensions of 1 do not count in the comparison.
  const Tensor& take(const std::string& name, const std::vector<int64_t>& shape);
  std::vector<float> take_vector(const std::string& name, int rows, int cols = 1);
  std::vector<int64_t> take_integers(const std::string& name);
  // Lets the tensor be left over, if it is there and holds nothing but zeros.
  void excuse_zeros(const std::string& name);
  // For a tensor that nothing reads, if it is there. Its scales, whose names differ after the last dot, go with it.
  void pass_over(std::string_view name);

  // A tensor that the model should use but has no place for would make it silently wrong.
  void refuse_leftovers(const std::function<bool(std::string_view name)>& matters, std::string_view family) const;
  [[noreturn]] void refuse_shape(const Tensor& tensor, std::string_view expected) const;

 private:
  const TensorTable& table_;
  std::string source_;
  std::set<const Tensor*> taken_;
  std::set<const Tensor*> excused_;
};

// The number that follows `prefix` at the start of `name`, or -1.
int number_after(std::string_view prefix, std::string_view name);

}  // namespace lockstep
