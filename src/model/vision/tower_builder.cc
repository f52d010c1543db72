#include "model/vision/tower_builder.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

template <class Id, class Item>
Id append(std::vector<Item>& list, Item item) {
  list.push_back(std::move(item));
  return static_cast<Id>(list.size() - 1);
}

}  // namespace

TensorId TowerBuilder::tensor(const TowerName& name, std::vector<int64_t> dimensions, TwinRange twin_range) {
  return append<TensorId>(blueprint.tensors,
                          {layout == Layout::kGguf ? name.gguf : name.folder, std::move(dimensions), twin_range});
}

MatrixId TowerBuilder::matrix(TowerMatrix matrix) { return append<MatrixId>(blueprint.matrices, std::move(matrix)); }

TowerMatrix TowerBuilder::linear(std::span<const TowerName> names, int rows, int cols, bool has_bias) {
  TowerMatrix stacked;
  for (const TowerName& name : names) {
    stacked.parts.push_back(tensor(name + ".weight", {rows, cols}));
    if (has_bias) stacked.biases.push_back(tensor(name + ".bias", {rows}));
  }
  return stacked;
}

MatrixId TowerBuilder::patch_matrix(std::vector<TensorId> kernels, std::vector<TensorId> bias) {
  const size_t area = static_cast<size_t>(shape.patch_size) * shape.patch_size;
  const auto add_up = [area, planes = size_t{3} * shape.width](const std::vector<std::vector<float>>& tensors) {
    std::vector<float> sum(planes * area);
    for (const std::vector<float>& kernel : tensors) {
      for (size_t i = 0; i < kernel.size(); ++i) {
        const size_t plane = i / (kernel.size() / planes);
        sum[(plane / 3 * area + i % area) * 3 + plane % 3] += kernel[i];
      }
    }
    return sum;
  };
  return matrix({.parts = std::move(kernels),
                 .biases = std::move(bias),
                 .derive = add_up,
                 .derived_cols = static_cast<int>(3 * area)});
}

VectorId TowerBuilder::vector(TowerVector vector) { return append<VectorId>(blueprint.vectors, std::move(vector)); }

VectorId TowerBuilder::vector(TensorId tensor) {
  const std::vector<int64_t>& dimensions = blueprint.tensors[static_cast<int>(tensor)].shape;
  return vector({{tensor}, std::reduce(dimensions.begin(), dimensions.end(), int64_t{1}, std::multiplies())});
}

VectorId TowerBuilder::constant(const std::vector<float>& values) {
  return vector({{}, std::ssize(values), [values](const auto& /*tensors*/) { return values; }});
}

// Frequencies and angles are rounded to FP32, as in transformers.
VectorId TowerBuilder::rotations(int side) {
  const int frequencies = shape.head_size / 4;
  std::vector<float> table;
  for (int position = 0; position < side; ++position) {
    for (int index = 0; index < frequencies; ++index) {
      const double exponent = static_cast<float>(index) / static_cast<float>(frequencies);
      const float frequency = 1 / static_cast<float>(std::pow(double{shape.rope_base}, exponent));
      const double angle = static_cast<float>(position) * frequency;
      table.insert(table.end(), {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))});
    }
  }
  return constant(table);
}

RowsId TowerBuilder::rows(const TowerRows& rows) { return append<RowsId>(blueprint.rows, rows); }

void TowerBuilder::stage(std::function<void(const TowerPass&)> run, int part) {
  blueprint.stages.push_back({std::move(run), part});
}

RowsId TowerBuilder::embed_patches(MatrixId patches, PositionTable kind, int side, VectorId positions) {
  const RowsId pixels = rows({.width = 3 * shape.patch_size * shape.patch_size, .padded_parts = 1});
  const RowsId residual = rows({RowsKind::kFloat, shape.width});
  stage([=, patch_size = shape.patch_size, scale = shape.preprocessing.pixels](const TowerPass& pass) {
    pass.vision.cut_patches(pass.picture, patch_size, pass.grid, scale, pass[pixels]);
    pass.ops.project(pass[pixels], pass[patches], pass[residual]);
    pass.vision.add_positions(pass.grid, kind, side, pass[positions], pass[residual]);
  });
  return residual;
}

}  // namespace lockstep
