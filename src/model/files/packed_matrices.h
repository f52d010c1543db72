#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/field.h"
#include "formats/integer_repacker.h"
#include "formats/mxfp4_repacker.h"
#include "model/files/tensor_reader.h"

namespace lockstep {

// What the tensors of an int4 or int8 matrix do not say themselves.
struct IntegerSettings {
  std::optional<IntegerLayout> qweight_layout;  // GPTQ and AWQ give their tensors the same names
  std::vector<int> group_sizes;                 // all that are mentioned: shapes cannot tell if a last group is short
  bool is_symmetric = false;
  bool has_act_order = false;
};

// From a `quantization_config`, which may be absent.
IntegerSettings read_integer_settings(const Field& settings);

// Finds a folder's int4, int8 and MXFP4 matrices, each of which is several tensors, and owns their repackers.
class PackedMatrices {
 public:
  // `reader` must outlive this.
  PackedMatrices(TensorReader& reader, IntegerSettings settings) : reader_(reader), settings_(std::move(settings)) {}

  // The name that GPTQ and AWQ give the codes of MODULE.weight.
  static std::string qweight_name(const std::string& name);

  // Empty if the matrix `name` is stored in none of these ways. Reads no data.
  std::optional<MatrixView> take(const std::string& name, int rows, int cols);

  // gpt-oss stacks all experts in `name`_blocks and `name`_scales, with the rows of `parts` matrices interleaved.
  struct StackedPart {
    int experts = 0;
    int expert = 0;
    int parts = 1;
    int part = 0;
  };
  MatrixView take_stacked_mxfp4(const std::string& name, int rows, int cols, const StackedPart& place);

  // Must be called before any of the matrices is read.
  void prepare();

 private:
  const Tensor& take_as(DType type, const std::string& name, const std::vector<int64_t>& shape);
  void require_whole_blocks(const std::string& name, int cols) const;
  int bits_of(const Tensor& codes, int rows, int cols) const;
  void set_scales(IntegerTensors& matrix, const Tensor& scales) const;
  MatrixView take_compressed_tensors(const std::string& name, const Tensor& codes, int rows, int cols);
  MatrixView take_qweight(const std::string& module, int rows, int cols);

  TensorReader& reader_;
  IntegerSettings settings_;
  std::vector<std::unique_ptr<IntegerRepacker>> integers_;
  std::vector<std::unique_ptr<Mxfp4Repacker>> mxfp4_;
  std::mutex preparing_;
  size_t prepared_ = 0;
};

}  // namespace lockstep
