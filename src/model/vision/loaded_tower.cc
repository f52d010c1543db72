#include "model/vision/loaded_tower.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/parallel.h"
#include "formats/quantize.h"
#include "model/cost.h"

namespace lockstep {
namespace {

using Copies = std::deque<std::vector<uint8_t>>;

int alignment_of(const Capabilities& backend) { return backend.info().has_own_memory ? 64 : 1; }
int place_of(TensorId id) { return static_cast<int>(id); }

int width_of(const TowerRows& rows, int alignment) {
  return rows.padded_parts == 0 ? rows.width : rows.padded_parts * round_up(rows.width / rows.padded_parts, alignment);
}

int capacity_of(const TowerRows& rows, const TowerShape& shape) {
  return rows.are_tokens ? shape.preprocessing.most_tokens : shape.most_patches();
}

// A matrix's parts as the back end gets them, without their values. Blocks cannot be padded, and become BF16.
MatrixSource outline_of(const TowerMatrix& matrix, const Tower& tower, int alignment) {
  MatrixSource source{.gated = matrix.gated, .gating = {matrix.gated ? Activation::kGelu : Activation::kSilu}};
  for (const TensorId id : std::span(matrix.parts).first(matrix.derive ? 1 : matrix.parts.size())) {
    const Tensor& tensor = tower.tensors.at(place_of(id));
    const auto rows = static_cast<int>(tensor.shape.front());
    const int cols = matrix.derive ? matrix.derived_cols : static_cast<int>(tensor.shape.back());
    MatrixView view{.type = matrix.derive ? DType::kF32 : tensor.type,
                    .rows = matrix.pads_rows ? round_up(rows, alignment) : rows,
                    .cols = round_up(cols, alignment),
                    .residence = Residence::kKept};
    if ((view.rows != rows || view.cols != cols) && is_block_type(view.type)) view.type = DType::kBF16;
    source.parts.push_back(view);
  }
  return source;
}

// Gives `view` the values of `stored`, padded with zeros.
void point_to(const MatrixView& stored, MatrixView& view, Copies& copies) {
  view.residence = Residence::kHost;
  if (view.rows == stored.rows && view.cols == stored.cols) {
    view = stored;
    return;
  }
  const int64_t line = row_bytes(view.type, view.cols);
  const int64_t stored_line = row_bytes(stored.type, stored.cols);
  uint8_t* padded = copies.emplace_back(view.rows * line).data();
  std::vector<float> values(stored.cols);
  for (int row = 0; row < stored.rows; ++row) {
    if (view.type == stored.type) {
      std::memcpy(padded + row * line, stored.data + row * stored_line, stored_line);
    } else {
      dequantize_row(stored, row, values);
      quantize_row(view.type, values, padded + row * line);
    }
  }
  release_pages(stored);
  view.data = padded;
}

bool any_given(const std::vector<TensorId>& ids, const TowerTensors& given) {
  return std::ranges::any_of(ids, [&](TensorId id) { return given.contains(place_of(id)); });
}

std::vector<std::vector<float>> values_of(const std::vector<TensorId>& ids, const TowerTensors& given,
                                          const TowerResources& held) {
  std::vector<std::vector<float>> values;
  for (const TensorId id : ids) {
    const std::vector<float>& small = held.small[place_of(id)];
    values.push_back(small.empty() ? to_floats(given.at(place_of(id))) : small);
  }
  return values;
}

// The parts that are not given are kept.
void add_values(const TowerMatrix& matrix, const TowerTensors& given, const TowerResources& held, MatrixSource& source,
                Copies& copies) {
  for (size_t part = 0; part < source.parts.size(); ++part) {
    MatrixView& view = source.parts[part];
    if (!matrix.biases.empty()) {
      const std::vector<float>& bias = held.small[place_of(matrix.biases[part])];
      source.bias.insert(source.bias.end(), bias.begin(), bias.end());
      source.bias.resize(source.bias.size() + view.rows - bias.size());
    }
    const auto tensor = given.find(place_of(matrix.parts[part]));
    if (tensor == given.end()) continue;
    if (!matrix.derive) {
      point_to(as_matrix(tensor->second), view, copies);
      continue;
    }
    const std::vector<float> values = matrix.derive(values_of(matrix.parts, given, held));
    uint8_t* bytes = copies.emplace_back(std::span(values).size_bytes()).data();
    std::memcpy(bytes, values.data(), std::span(values).size_bytes());
    point_to({DType::kF32, view.rows, matrix.derived_cols, bytes}, view, copies);
  }
}

double flops_of(const TowerShape& shape, double patches) {
  const double width = shape.width;
  return shape.layers * patches * (8 * width * width + 4 * width * shape.mlp_width + 4 * width * patches);
}

}  // namespace

TowerBytes measure_tower(const Tower& tower, const Capabilities& backend) {
  const int alignment = alignment_of(backend);
  std::deque<MatrixSource> matrices;
  Needs needs{.hidden = tower.shape.width, .vocabulary = 1};
  needs.patch_head_size = tower.shape.head_size;
  for (const TowerMatrix& matrix : tower.blueprint.matrices) {
    needs.matrices.push_back(&matrices.emplace_back(outline_of(matrix, tower, alignment)));
  }
  if (const Support support = backend.supports(needs); !support) throw Error(support.obstacle);
  if (const int width = tower.shape.heads * tower.shape.head_size; width % alignment != 0) {
    fail("its heads have {} values in all, which is no multiple of {}", width, alignment);
  }
  TowerBytes bytes;
  for (const MatrixSource& source : matrices) bytes.weights += backend.matrix_bytes(source);
  for (const TowerVector& vector : tower.blueprint.vectors) bytes.weights += vector.size * int64_t{sizeof(float)};
  for (const TowerRows& rows : tower.blueprint.rows) {
    bytes.rows += backend.rows_bytes(rows.kind, capacity_of(rows, tower.shape), width_of(rows, alignment));
  }
  return bytes;
}

LoadedTower::LoadedTower(const Model& model, Backend& backend)
    : tower_(model.tower),
      backend_(backend),
      row_flops_(static_cast<double>(prefill_flops_per_token(model))),
      alignment_(alignment_of(backend)),
      hashes_(tower_->tensors.size()) {
  const TowerBlueprint& blueprint = tower_->blueprint;
  resources_.matrices.resize(blueprint.matrices.size());
  resources_.vectors.resize(blueprint.vectors.size());
  resources_.small.resize(blueprint.tensors.size());
  for (const TowerRows& rows : blueprint.rows) {
    resources_.rows.push_back(
        backend.make_patch_rows(rows.kind, capacity_of(rows, tower_->shape), width_of(rows, alignment_)));
  }
  refill(tower_->tensors);
}

void LoadedTower::refill(const TowerTensors& tensors) {
  std::vector<const TowerTensors::value_type*> given;
  for (const auto& entry : tensors) given.push_back(&entry);
  std::vector<uint64_t> hashes = hashes_;
  parallel_for(std::ssize(given),
               [&](int64_t index) { hashes[given[index]->first] = tensor_hash(given[index]->second); });
  // Trainers send a frozen tower again with every update.
  if (hashes == hashes_) return;
  for (const auto& [place, tensor] : tensors) {
    if (tower_->blueprint.tensors[place].is_small()) resources_.small[place] = to_floats(tensor);
  }
  fill(tensors);
  hashes_ = std::move(hashes);
}

void LoadedTower::fill(const TowerTensors& tensors) {
  const TowerBlueprint& blueprint = tower_->blueprint;
  for (size_t index = 0; index < blueprint.matrices.size(); ++index) {
    const TowerMatrix& matrix = blueprint.matrices[index];
    std::unique_ptr<Matrix>& made = resources_.matrices[index];
    if (!any_given(matrix.parts, tensors) && !any_given(matrix.biases, tensors)) continue;
    Copies passing;
    MatrixSource source = outline_of(matrix, *tower_, alignment_);
    add_values(matrix, tensors, resources_, source, made || alignment_ > 1 ? passing : copies_);
    if (made) {
      backend_.refill(*made, source);
    } else {
      made = backend_.make_matrix(source);
    }
  }
  for (size_t index = 0; index < blueprint.vectors.size(); ++index) {
    const TowerVector& vector = blueprint.vectors[index];
    std::unique_ptr<Vector>& made = resources_.vectors[index];
    if (made && !any_given(vector.tensors, tensors)) continue;
    std::vector<std::vector<float>> inputs = values_of(vector.tensors, tensors, resources_);
    const std::vector<float> values = vector.derive ? vector.derive(std::move(inputs)) : std::move(inputs.front());
    if (made) {
      backend_.refill(*made, values);
    } else {
      made = backend_.make_vector(values);
    }
  }
}

std::vector<float> LoadedTower::launch(const Image& picture, const PatchGrid& grid, int first_stage, int end_stage) {
  backend_.launch({}, 0, [&](Operations& ops) {
    const TowerPass pass{ops, *ops.vision(), resources_, picture, grid};
    for (int stage = first_stage; stage < end_stage; ++stage) tower_->blueprint.stages[stage].run(pass);
  });
  return backend_.collect().hidden;
}

double LoadedTower::encode(const Image& picture, double rows, PictureEncoding& encoding) {
  const TowerShape& shape = tower_->shape;
  const std::vector<TowerStage>& stages = tower_->blueprint.stages;
  const PatchGrid grid = shape.grid_of({picture.height, picture.width});
  const double stage_rows = flops_of(shape, grid.patches()) / static_cast<double>(stages.size()) / row_flops_;
  const int first = encoding.next_stage;
  const int end =
      first + static_cast<int>(std::clamp<double>(rows / stage_rows, 1, static_cast<int>(stages.size()) - first));
  while (encoding.next_stage < end) {
    // A step returns one part of the embeddings at most.
    int last = encoding.next_stage;
    while (stages[last].part < 0 && last + 1 < end) ++last;
    std::vector<float> features = launch(picture, grid, std::exchange(encoding.next_stage, last + 1), last + 1);
    if (stages[last].part < 0) continue;
    const int64_t parts = shape.embedding_parts();
    if (parts == 1) {
      encoding.embeddings = std::move(features);
      continue;
    }
    encoding.embeddings.resize(parts * features.size());
    for (int64_t at = 0; at < std::ssize(features); at += shape.output_width) {
      std::copy_n(&features[at], shape.output_width,
                  &encoding.embeddings[at * parts + int64_t{stages[last].part} * shape.output_width]);
    }
  }
  encoding.is_done = end == static_cast<int>(stages.size());
  return (end - first) * stage_rows;
}

std::vector<Resource*> LoadedTower::weights() const {
  std::vector<Resource*> all;
  for (const auto& matrix : resources_.matrices) all.push_back(matrix.get());
  for (const auto& vector : resources_.vectors) all.push_back(vector.get());
  return all;
}

std::vector<Resource*> LoadedTower::rows() const {
  std::vector<Resource*> all;
  for (const auto& rows : resources_.rows) all.push_back(rows.get());
  return all;
}

}  // namespace lockstep
