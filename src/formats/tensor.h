#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/dtype.h"
#include "formats/matrix_view.h"

namespace lockstep {

class MappedFile;

inline constexpr int kMaxTensorRank = 8;
inline constexpr int64_t kMaxTensorExtent = INT32_MAX;
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 44;
inline constexpr int64_t kMaxTensors = int64_t{1} << 20;

struct TensorInfo {
  std::string name;
  DType type = DType::kF32;
  std::vector<int64_t> shape;  // outermost first, as in PyTorch: GGUF's order is reversed on reading and writing

  int64_t elements() const;
  int64_t bytes() const;
};

// A tensor in a mapped file. `data` may be unaligned.
struct Tensor : TensorInfo {
  const uint8_t* data = nullptr;
  bool file_backed = false;
  std::string unsupported_type;  // the file's name for a type that we cannot read; then `type` and `data` mean nothing
};

// Rejects a shape past the limits above, or whose rows are not whole blocks. `file` is for the message.
void check_shape(const TensorInfo& tensor, std::string_view file);

// The last dimension gives the columns and all others the rows. It has no scales yet.
MatrixView as_matrix(const Tensor& tensor);
std::vector<float> to_floats(const Tensor& tensor);

// The tensors of one model, in file order. A type that we cannot read is an error only for whoever asks for the tensor.
class TensorTable {
 public:
  // Maps a file for as long as the table or a copy of it lives. Tensors that are added afterwards count as file-backed.
  std::span<const uint8_t> map_file(const std::filesystem::path& path);
  void add(Tensor tensor, std::string_view file);

  bool contains(std::string_view name) const { return indices_.contains(name); }
  const Tensor* find(std::string_view name) const;  // null when absent
  const Tensor& at(std::string_view name) const;
  std::span<const Tensor> all() const { return tensors_; }

 private:
  std::vector<Tensor> tensors_;
  std::map<std::string, size_t, std::less<>> indices_;
  std::vector<std::shared_ptr<const MappedFile>> mappings_;
};

}  // namespace lockstep
