#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "formats/traits.h"
#include "model/files/named_tensors.h"
#include "model/programs.h"
#include "model/updates/overlay.h"
#include "model/updates/weight_update.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

constexpr const char* kSource = "the update";

using Copies = std::deque<std::unique_ptr<uint8_t[]>>;  // NOLINT(modernize-avoid-c-arrays): a vector would be zeroed

std::span<uint8_t> add_copy(Copies& copies, int64_t bytes) {
  return {copies.emplace_back(new uint8_t[bytes]).get(), static_cast<size_t>(bytes)};
}

// To the nearest, and on a tie to even, as PyTorch does.
void round_to(DType type, Tensor& tensor, Copies& copies, int threads) {
  constexpr int64_t kPieceValues = 1 << 16;
  const int64_t count = tensor.elements();
  uint8_t* out = add_copy(copies, row_bytes(type, count)).data();
  const auto round_piece = [&](int64_t piece) {
    const int64_t first = piece * kPieceValues;
    std::vector<float> values(std::min(kPieceValues, count - first));
    const auto cols = static_cast<int>(values.size());
    dequantize_row({tensor.type, 1, cols, tensor.data + row_bytes(tensor.type, first)}, 0, values);
    visit_format(type, [&]<class Format>(Format) {
      if constexpr (requires { Format::narrow(0); }) {
        for (int i = 0; i < cols; ++i) store_unaligned(out + (first + i) * Format::kBytes, Format::narrow(values[i]));
      }
    });
  };
  parallel_for(ceil_div(count, kPieceValues), round_piece, threads);
  tensor.type = type;
  tensor.data = out;
}

bool has_tied_head(const Model& model) { return model.description.tied_embeddings && model.pooling.generates(); }

// The model's tensors, and an LM head that is tied to the embedding: a trainer's state dict has both.
Model with_head(const Model& held) {
  if (!has_tied_head(held)) return held;
  class HeadAsEmbedding final : public Overlay {
    using Overlay::Overlay;
    MatrixView matrix(const TensorSpec& spec, int expert) override {
      return Overlay::matrix(spec.name == kHead.name ? TensorSpec{kEmbedding} : spec, expert);
    }
  } source(*held.weights);
  Model untied = held;
  untied.description.tied_embeddings = false;
  untied.weights = std::make_shared<ModelWeights>(tensor_specs(untied.description, Layout::kSafetensors), source);
  return untied;
}

// What the model wants of a tensor that it holds as plain floats.
struct Wanted {
  DType type;
  bool is_packed;  // by the back end; the host reads the others
};

std::unique_ptr<NamedTensors> named(std::span<const GivenTensor> tensors) {
  TensorTable table;
  for (const GivenTensor& tensor : tensors) {
    check_shape(tensor, kSource);
    table.add(tensor, kSource);
  }
  return read_named_tensors(std::move(table), kSource);
}

std::map<std::string, Wanted> wanted_floats(const ModelWeights& held, const NamedTensors& given) {
  std::map<std::string, Wanted> wanted;
  for (const TensorSpec& spec : held.specs()) {
    const DType type = spec.is_matrix() ? held.matrix(spec.key()).type : held.vector_type(spec.key());
    const auto want = [&](const Tensor* tensor, bool is_packed) {
      if (tensor == nullptr) return;
      if (is_plain_float(type) && is_plain_float(tensor->type)) {
        wanted[tensor->name] = {type, is_packed};
      } else if (tensor->type != (type == DType::kNvfp4Planes ? DType::kU8 : type)) {
        fail("{}: the tensor {} is {}, but the model holds it as {}", kSource, tensor->name, dtype_name(tensor->type),
             dtype_name(type));
      }
    };
    for (int expert = 0; expert < spec.copies(); ++expert) {
      want(given.find(spec, expert),
           spec.is_matrix() && spec.use != Use::kGrouped && spec.use != Use::kTable && !spec.fused.transposed);
    }
    if (is_plain_float(type)) want(given.find_expert_scales(spec), false);
  }
  return wanted;
}

// Leaves on the GPU only what the back end packs from there, and gives the rest the model's types.
void bring_to_host(std::vector<GivenTensor>& tensors, const ModelWeights& held, DeviceTensors* device, bool is_split,
                   Copies& copies, int threads) {
  const std::map<std::string, Wanted> wanted = wanted_floats(held, *named(tensors));
  std::set<int> awaited;
  for (GivenTensor& tensor : tensors) {
    const auto want = wanted.find(tensor.name);
    if (tensor.gpu) {
      if (device == nullptr) fail("{}: the tensor {} is on a GPU, but the model runs on the CPU", kSource, tensor.name);
      if (awaited.insert(*tensor.gpu).second) device->await_default_stream(*tensor.gpu);
      if (!is_split && want != wanted.end() && want->second.is_packed && *tensor.gpu == device->gpu()) continue;
      const std::span<uint8_t> copy = add_copy(copies, tensor.bytes());
      device->download(tensor.data, copy);
      tensor.data = copy.data();
      tensor.gpu.reset();
    }
    if (want != wanted.end() && tensor.type != want->second.type) round_to(want->second.type, tensor, copies, threads);
  }
}

class TensorOverlay final : public Overlay {
 public:
  TensorOverlay(const ModelWeights& held, std::span<const GivenTensor> tensors)
      : Overlay(held), given_(named(tensors)) {
    for (const GivenTensor& tensor : tensors) {
      if (tensor.gpu) on_device_.insert(tensor.name);
    }
  }

  NamedTensors& given() const { return *given_; }
  // It owns the repackers of the matrices.
  std::shared_ptr<const void> source() const { return given_; }

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    const MatrixView kept = Overlay::matrix(spec, expert);
    const Tensor* tensor = given_->find(spec, expert);
    MatrixView view = tensor == nullptr ? kept : given_->matrix(spec, expert);
    if (tensor != nullptr && on_device_.contains(tensor->name)) {
      if (view.repacker != nullptr)
        fail("{}: the tensor {} is transposed, and so must be on the host", kSource, tensor->name);
      view.residence = Residence::kDevice;
      view.device_type = std::exchange(view.type, kept.type);
    }
    if (!have_same_layout(view, kept)) {
      fail("{}: the tensor {} has another grid of scales than the model's", kSource, tensor->name);
    }
    // Plain floats have no other scale than their expert's, which may come with them or apart.
    if (is_plain_float(kept.type)) {
      const bool has_scales = given_->find_expert_scales(spec) != nullptr;
      view.tensor_scale = has_scales ? given_->expert_scale(spec, expert) : kept.tensor_scale;
    }
    return view;
  }

  std::vector<float> vector(const TensorSpec& spec) override {
    return given_->find(spec, 0) != nullptr ? given_->vector(spec) : Overlay::vector(spec);
  }

 private:
  std::shared_ptr<NamedTensors> given_;
  std::set<std::string> on_device_;
};

// Returns the layers in which anything is given. A back end cannot keep one part of a quantised or a block-diagonal
// matrix and replace another.
std::set<int> check_layers(const ModelWeights& held, const NamedTensors& given) {
  std::set<int> layers;
  std::set<int> quantized;
  std::set<int> with_grouped;
  for (const TensorSpec& spec : held.specs()) {
    bool is_given = given.find_expert_scales(spec) != nullptr;
    for (int expert = 0; expert < spec.copies(); ++expert) is_given |= given.find(spec, expert) != nullptr;
    if (is_given) layers.insert(spec.layer);
    if (is_given && spec.use == Use::kGrouped) with_grouped.insert(spec.layer);
    if (spec.is_matrix() && !is_plain_float(held.matrix(spec.key()).type)) quantized.insert(spec.layer);
  }
  for (const TensorSpec& spec : held.specs()) {
    const bool is_whole = spec.layer != kNoLayer && quantized.contains(spec.layer) && layers.contains(spec.layer);
    if (!is_whole && !(spec.use == Use::kGrouped && with_grouped.contains(spec.layer))) continue;
    for (int expert = 0; expert < spec.copies(); ++expert) {
      if (given.find(spec, expert) != nullptr) continue;
      fail("{} lacks {}: {}", kSource, tensor_name(Layout::kSafetensors, spec, expert),
           is_whole ? "a quantised layer is replaced whole" : "it is packed with a tensor that was given");
    }
  }
  return layers;
}

void scan_on_device(const ModelWeights& weights, DeviceTensors& device, MatrixHashes& hashes) {
  std::vector<MatrixView> views;
  std::vector<std::pair<const TensorSpec*, int>> places;
  for (const TensorSpec& spec : weights.specs()) {
    for (int expert = 0; spec.is_matrix() && expert < spec.copies(); ++expert) {
      if (weights.matrix(spec.key(), expert).residence != Residence::kDevice) continue;
      views.push_back(weights.matrix(spec.key(), expert));
      places.emplace_back(&spec, expert);
    }
  }
  const std::vector<ValueScan> scans = device.scan(views);
  for (size_t index = 0; index < scans.size(); ++index) {
    const auto [spec, expert] = places[index];
    if (!scans[index].is_finite) {
      fail("{}: the tensor {} holds a value that is not finite", kSource,
           tensor_name(Layout::kSafetensors, *spec, expert));
    }
    hashes[{spec->key(), expert}] = matrix_hash(scans[index].hash, views[index]);
  }
}

TowerTensors tower_tensors(const Tower& tower, std::span<const GivenTensor> tensors, Copies& copies, int threads) {
  TowerTensors own;
  for (const GivenTensor& given : tensors) {
    const std::optional<int> place = place_in_tower(tower, given);
    if (!place) continue;
    Tensor& tensor = own[*place] = given;
    const DType type = tower.tensors.at(*place).type;
    if (tensor.type != type && is_plain_float(tensor.type)) round_to(type, tensor, copies, threads);
  }
  return checked_tower_tensors(tower, std::move(own));
}

// Takes the head of with_head() out again. If it came alone, it is the embedding.
void tie_head(const Model& held, WeightUpdate& update) {
  const MatrixKey embedding{{kEmbedding.name}, 0};
  const auto head = update.hashes.extract({{kHead.name}, 0});
  const bool came_alone = head && update.hashes.emplace(embedding, head.mapped()).second;
  if (head && update.hashes.at(embedding) != head.mapped()) {
    fail("{}: lm_head.weight differs from the embedding, to which the model ties it", kSource);
  }
  struct Tied final : Overlay {
    Tied(const ModelWeights& untied, TensorKey table) : Overlay(untied), untied(untied), table(table) {}
    MatrixView matrix(const TensorSpec& spec, int expert) override {
      return untied.matrix(spec.name == kEmbedding.name ? table : spec.key(), expert);
    }
    const ModelWeights& untied;
    TensorKey table;
  } source(*update.weights, {came_alone ? kHead.name : kEmbedding.name});
  update.weights = std::make_shared<ModelWeights>(held.weights->specs(), source);
}

}  // namespace

WeightUpdate update_from_tensors(const Model& held, std::span<const GivenTensor> tensors, DeviceTensors* device,
                                 bool is_split, int threads) try {
  if (held.description.layout == Layout::kGguf) {
    fail("a GGUF model takes new weights only from another GGUF file; load the Hugging Face folder to give it tensors");
  }
  if (tensors.empty()) fail("{} has no tensors", kSource);
  Model merged = with_head(held);
  merged.path = kSource;
  const std::shared_ptr<const ModelWeights> before = merged.weights;
  const auto copies = std::make_shared<Copies>();
  std::vector<GivenTensor> placed(tensors.begin(), tensors.end());
  bring_to_host(placed, *before, device, is_split, *copies, threads);

  TensorOverlay overlay(*before, placed);
  merged.weights = std::make_shared<ModelWeights>(before->specs(), overlay);
  const auto memory = std::make_shared<std::array<std::shared_ptr<const void>, 2>>();
  *memory = {copies, overlay.source()};
  WeightUpdate update{.memory = memory, .weights = merged.weights, .layers = check_layers(*before, overlay.given())};
  overlay.given().refuse_leftovers(held);
  update.hashes = scan_matrices(merged, ScanFor::kUpdate, threads);
  if (device != nullptr) scan_on_device(*merged.weights, *device, update.hashes);
  if (held.tower) update.tower = tower_tensors(*held.tower, placed, *copies, threads);
  if (has_tied_head(held)) tie_head(held, update);
  return update;
} catch (const Error& refusal) {
  throw UsageError(refusal.what());
}

}  // namespace lockstep
