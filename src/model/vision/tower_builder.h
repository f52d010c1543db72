// What a vision tower declares: its tensors, the weights and rows made for it on a back end, and its forward code.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/operations.h"
#include "model/vision/tower_shape.h"
#include "model/weights/tensor_spec.h"

namespace lockstep {

// Places in the blueprint's lists.
enum class TensorId : int {};
enum class MatrixId : int {};
enum class VectorId : int {};
enum class RowsId : int {};

// A tensor's name, or the start of it, in a folder (less any "model.") and in an mmproj file.
struct TowerName {
  std::string folder;
  std::string gguf;

  TowerName operator+(const TowerName& end) const { return {folder + end.folder, gguf + end.gguf}; }
  TowerName operator+(const char* end) const { return {folder + end, gguf + end}; }
};

struct TowerTensor {
  std::string name;
  std::vector<int64_t> shape;
  TwinRange twin_range;  // for one that is not a matrix

  // The host keeps such a tensor's values, so that an update need not bring it again beside another.
  bool is_small() const { return shape.size() <= 1; }
};

// From the values of a recipe's tensors.
using Derivation = std::function<std::vector<float>(std::vector<std::vector<float>>)>;

// A GPU takes only widths that are multiples of 64, so there it pads all matrices' columns with zeros, and the rows of
// those that say so.
struct TowerMatrix {
  std::vector<TensorId> parts;   // stacked by rows
  std::vector<TensorId> biases;  // none, or one for each part
  bool pads_rows = false;
  bool gated = false;
  // If set, the matrix is this function of the parts, and has these columns.
  Derivation derive;
  int derived_cols = 0;
};

struct TowerVector {
  std::vector<TensorId> tensors;  // at most one, unless all are small
  int64_t size = 0;
  Derivation derive;  // empty takes the one tensor as it is
};

struct TowerRows {
  RowsKind kind = RowsKind::kActivation;
  int width = 0;
  bool are_tokens = false;  // rather than patches
  int padded_parts = 0;     // so many equal parts of the width are each padded as a matrix's columns are
};

// What a back end made of a blueprint, and the values of its small tensors.
struct TowerResources {
  std::vector<std::unique_ptr<Matrix>> matrices;
  std::vector<std::unique_ptr<Vector>> vectors;
  std::vector<std::unique_ptr<Rows>> rows;
  std::vector<std::vector<float>> small;
};

// One picture's way through the tower.
struct TowerPass {
  Operations& ops;
  VisionOperations& vision;
  const TowerResources& resources;
  const Image& picture;
  PatchGrid grid;

  const Matrix& operator[](MatrixId id) const { return *resources.matrices[static_cast<int>(id)]; }
  const Vector& operator[](VectorId id) const { return *resources.vectors[static_cast<int>(id)]; }
  Rows& operator[](RowsId id) const { return *resources.rows[static_cast<int>(id)]; }
  float operator[](TensorId scalar) const { return resources.small[static_cast<int>(scalar)].front(); }
};

// The decoder may run between any two stages, and the tower's rows stay as they are meanwhile.
struct TowerStage {
  std::function<void(const TowerPass&)> run;
  int part = -1;  // of the embeddings, if the stage ends by keeping features
};

struct TowerBlueprint {
  std::vector<TowerTensor> tensors;
  std::vector<TowerMatrix> matrices;
  std::vector<TowerVector> vectors;
  std::vector<TowerRows> rows;
  std::vector<TowerStage> stages;
};

class TowerBuilder {
 public:
  TowerBuilder(const TowerShape& shape, Layout layout) : shape(shape), layout(layout) {}

  TensorId tensor(const TowerName& name, std::vector<int64_t> dimensions, TwinRange twin_range = kTwinBias);
  MatrixId matrix(TowerMatrix matrix);
  // The layers of those names, stacked: NAME.weight of [rows, cols], and NAME.bias if they have one.
  TowerMatrix linear(std::span<const TowerName> names, int rows, int cols, bool has_bias);
  TowerMatrix linear(const TowerName& name, int rows, int cols, bool has_bias) {
    return linear({&name, 1}, rows, cols, has_bias);
  }
  // A convolution's kernels of [width, colour, frames, y, x], all added up as a matrix for cut_patches' rows.
  MatrixId patch_matrix(std::vector<TensorId> kernels, std::vector<TensorId> bias);
  VectorId vector(TowerVector vector);
  VectorId vector(TensorId tensor);
  VectorId constant(const std::vector<float>& values);
  // A table for PatchAttention, of `side` positions.
  VectorId rotations(int side);
  RowsId rows(const TowerRows& rows);
  void stage(std::function<void(const TowerPass&)> run, int part = -1);

  // Adds the first stage, which leaves the patches' embeddings and those of their positions in the rows that it
  // returns.
  RowsId embed_patches(MatrixId patches, PositionTable kind, int side, VectorId positions);

  const TowerShape& shape;
  const Layout layout;
  TowerBlueprint blueprint;
};

}  // namespace lockstep
