#pragma once

#include <array>
#include <vector>

#include "backend/cuda/runtime/resources.h"
#include "backend/cuda/weights/matrix_plan.h"
#include "backend/cuda/weights/pack_arguments.h"

namespace lockstep::cuda {

struct PackedSubmatrix : Submatrix {
  uint8_t* weight_tiles = nullptr;
  RowTerms* row_terms = nullptr;
  BlockScale* block_scales = nullptr;
  // With reorders_inputs: the column of each stored weight, and Packer::kStageBytes for the inputs in that order.
  uint16_t* column_order = nullptr;
  Bf16* reordered_inputs = nullptr;
};

PackedSubmatrix submatrix_at(const Submatrix& sub, uint8_t* address);

inline InputRule input_rule(const Gpu& gpu) { return {gpu.activation_bits(), gpu.features(), true}; }
// What the rule adds to the name of the numerics.
std::string numerics_suffix(const InputRule& rule);

// Streams weights from their files to the GPU, which repacks them while the host fetches the next piece.
class Packer {
 public:
  static constexpr int64_t kStageBytes = int64_t{32} << 20;
  explicit Packer(Gpu& gpu);
  void pack(const MatrixSource& source, const PackedSubmatrix& sub);
  // Its buffer on the GPU, which steps may use: no weights are packed while one runs.
  uint8_t* idle_buffer() const { return device_.as(); }

 private:
  struct Stage {
    Buffer host;
    Event uploaded;
  };

  void pack_tiles(std::span<const MatrixView> parts, const PackedSubmatrix& sub, int first_tile, int tiles);
  PackSource stage_rows(const MatrixView& part, DType type, int first, int count);
  const uint8_t* stage_converted(const MatrixView& rows, DType type);
  const uint8_t* stage_bytes(const uint8_t* bytes, int64_t count);

  Gpu& gpu_;
  std::array<Stage, 2> stages_;
  Buffer device_;
  int turn_ = 0;
  int64_t staged_ = 0;
};

class DeviceMatrix final : public Matrix {
 public:
  DeviceMatrix(Gpu& gpu, Packer& packer, const MatrixSource& source, const InputRule& rule = {});
  static int64_t bytes_for(const MatrixSource& source, const InputRule& rule = {});
  void refill(Packer& packer, const MatrixSource& source) const;
  const Buffer& memory() const { return memory_; }

  std::vector<PackedSubmatrix> submatrices;
  int inputs = 0;
  int outputs = 0;
  bool gated = false;

 private:
  GraphDependency dependency_;
  MatrixSource layout_;  // its data is not read
  Buffer memory_;
};

inline const DeviceMatrix& device_matrix(const Matrix& matrix) { return static_cast<const DeviceMatrix&>(matrix); }

}  // namespace lockstep::cuda
