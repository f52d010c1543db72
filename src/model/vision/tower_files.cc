// Opens a tower: from the model's folder, from an mmproj file, or with a twin's random weights.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <filesystem>
#include <utility>

#include "base/log.h"
#include "base/parallel.h"
#include "formats/random_blocks.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "model/family.h"
#include "model/files/tensor_reader.h"
#include "model/programs.h"
#include "model/vision/mmproj.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::array kKinds = {&kQwenTower, &kGemma4Tower, &kSiglipTower};
constexpr PixelScale kUsualPixels{{127.5F, 127.5F, 127.5F}, {127.5F, 127.5F, 127.5F}};

// Why a model takes no images, where nothing is wrong with its files.
class NoTower : public Error {
 public:
  using Error::Error;
};

// Applies what the decoder and the options say, and declares the tensors.
void complete(const Model& model, const GgufMetadata* header, Tower& tower) {
  TowerShape& shape = tower.shape;
  if (shape.output_width != model.description.hidden) {
    fail("it is for a model with a hidden size of {}, not {}", shape.output_width, model.description.hidden);
  }
  if (shape.head_size < 4 || shape.head_size % 4 != 0) fail("heads of {} values are not supported", shape.head_size);
  if (shape.embedding_parts() > model.description.layers) fail("its deepstack needs a model with more layers");
  int pairs = 0;
  const CacheShape cache = make_blueprint(model.description, false).cache;
  for (const AttentionShape& layer : cache.attention_layers) pairs = std::max(pairs, layer.rotary_size / 2);
  for (const IndexedShape& layer : cache.indexed_layers) pairs = std::max(pairs, layer.attention.rotary_size / 2);
  shape.rules = tower.kind->rules({*model.config, header, pairs}, shape);
  tower.kind->limit_tokens(tower.options.max_tokens, shape);
  TowerBuilder builder(shape, tower.layout);
  tower.kind->build(builder);
  tower.blueprint = std::move(builder.blueprint);
}

// `table` has only tensors that a tower could own.
void take_tensors(const TensorTable& table, const std::string& source, Tower& tower) {
  TensorReader reader(table, source);
  for (const TowerTensor& wanted : tower.blueprint.tensors) {
    Tensor tensor = reader.take(wanted.name, wanted.shape);
    if (!is_plain_float(tensor.type) && tower.layout != Layout::kGguf) {
      fail("the tensor {} is {}, and a folder's tower must not be quantised", tensor.name, dtype_name(tensor.type));
    }
    tensor.shape = wanted.shape;
    check_shape(tensor, source);
    tower.tensors.emplace(static_cast<int>(tower.tensors.size()), std::move(tensor));
  }
  reader.refuse_leftovers([](std::string_view name) { return !name.ends_with(".inv_freq"); }, tower.kind->name);
}

void make_random_tensors(Tower& tower) {
  const auto memory = std::make_shared<std::deque<std::vector<uint8_t>>>();
  for (const TowerTensor& wanted : tower.blueprint.tensors) {
    Tensor tensor{{wanted.name, DType::kBF16, wanted.shape}};
    tensor.data = memory->emplace_back(tensor.bytes()).data();
    tower.tensors.emplace(static_cast<int>(tower.tensors.size()), std::move(tensor));
  }
  parallel_for(std::ssize(*memory), [&](int64_t place) {
    const TowerTensor& wanted = tower.blueprint.tensors[place];
    std::vector<uint8_t>& bytes = (*memory)[place];
    if (!wanted.is_small()) {
      const int64_t inputs = std::ssize(bytes) / 2 / wanted.shape.front();
      fill_random_blocks(DType::kBF16, 1 / std::sqrt(static_cast<float>(inputs)), place, bytes);
      return;
    }
    RandomBits random(place);
    const auto [low, high] = wanted.twin_range;
    for (size_t at = 0; at < bytes.size(); at += 2) {
      store_unaligned(&bytes[at], float_to_bf16(random.uniform(low, high)));
    }
  });
  tower.memory = memory;
}

// transformers 5 nests these settings in the processor's own file.
Field read_image_processor(const fs::path& folder) {
  if (const fs::path file = folder / "processor_config.json"; exists(file)) {
    if (Field nested = Field::read(file)["image_processor"]) return nested;
  }
  if (!exists(folder / "preprocessor_config.json")) {
    fail<NoTower>("its folder has no preprocessor_config.json, which says how to resize them");
  }
  return Field::read(folder / "preprocessor_config.json");
}

void open_from_config(const Model& model, const fs::path& path, Tower& tower) {
  const Field config = Field::read(is_directory(path) ? path / "config.json" : path);
  if (!config.has("vision_config")) fail<NoTower>("it has no vision tower");
  const std::string type = config["model_type"].string_or("");
  const auto kind = std::ranges::find_if(
      kKinds, [&](const TowerKind* one) { return std::ranges::count(one->model_types, type) > 0; });
  if (kind == kKinds.end()) fail<NoTower>("the vision tower of {} is not supported", model.description.family->name);
  tower.kind = *kind;
  tower.kind->read_config(config, model.is_twin() ? config["image_processor"] : read_image_processor(path),
                          tower.shape);
  complete(model, nullptr, tower);
  if (model.is_twin()) return make_random_tensors(tower);

  const auto files = std::make_shared<TensorTable>(open_safetensors(path));
  TensorTable own;
  for (Tensor tensor : files->all()) {
    tensor.name = std::string(tower_name(tensor.name));
    if (tower.kind->owns(tensor.name)) own.add(std::move(tensor), model.path);
  }
  if (own.all().empty()) fail<NoTower>("its weights were saved without the vision tower");
  take_tensors(own, model.path, tower);
  tower.memory = files;
}

// Leaves out the tensors for sound. Early converters exchanged the names of the MLP's two matrices.
TensorTable vision_tensors(const GgufFile& file, const TowerShape& shape, const std::string& source) {
  const bool are_exchanged = gguf_extent(file, "v.blk.0.ffn_down.weight", 0) != shape.width;
  TensorTable own;
  for (Tensor tensor : file.tensors.all()) {
    std::string& name = tensor.name;
    if (name.starts_with("a.") || name.starts_with("mm.a.")) continue;
    if (const size_t at = name.find(".ffn_up."); are_exchanged && at != std::string::npos) {
      name.replace(at, std::string_view(".ffn_up").size(), ".ffn_down");
    } else if (const size_t down = name.find(".ffn_down."); are_exchanged && down != std::string::npos) {
      name.replace(down, std::string_view(".ffn_down").size(), ".ffn_up");
    }
    own.add(std::move(tensor), source);
  }
  return own;
}

void read_gguf_shape(const GgufFile& file, TowerShape& shape) {
  shape.layers = gguf_count(file, "block_count", kMaxLayers);
  shape.width = gguf_count(file, "embedding_length", kMaxTowerWidth);
  shape.heads = gguf_count(file, "attention.head_count", kMaxHeads);
  shape.head_size = shape.width / shape.heads;
  shape.patch_size = gguf_count(file, "patch_size", kMaxPatchSize);
  shape.output_width = gguf_count(file, "projection_dim", kMaxWidth);
  const int rows = gguf_extent(file, "v.blk.0.ffn_down.weight", 0);
  shape.mlp_width = rows != shape.width ? rows : gguf_extent(file, "v.blk.0.ffn_down.weight", 1);
  if (file.metadata.find_bool("clip.use_silu").value_or(false)) fail("its activation is not GELU");
  const std::span mean = file.metadata.reals("clip.vision.image_mean");
  const std::span deviation = file.metadata.reals("clip.vision.image_std");
  if (mean.size() != 3 || deviation.size() != 3 || !(std::ranges::min(deviation) > 0)) {
    fail("it needs a mean and a positive deviation for each of three colours");
  }
  for (int colour = 0; colour < 3; ++colour) {
    shape.preprocessing.pixels.mean[colour] = static_cast<float>(255 * mean[colour]);
    shape.preprocessing.pixels.deviation[colour] = static_cast<float>(255 * deviation[colour]);
  }
}

// A file that also holds a tower for sound names each one's projector apart.
std::string projector_of(const GgufMetadata& header) {
  return header.find_string("clip.vision.projector_type")
      .value_or(header.find_string("clip.projector_type").value_or(""));
}

void open_mmproj(const Model& model, const GgufMetadata* header, const std::string& path, Tower& tower) {
  const auto file = std::make_shared<GgufFile>(open_gguf(path));
  const std::string projector = projector_of(file->metadata);
  if (projector.empty()) fail("{} is not an mmproj file for images", path);
  const auto* const kind = std::ranges::find(kKinds, projector, &TowerKind::projector);
  if (kind == kKinds.end()) fail("the projector \"{}\" of {} is not supported", projector, path);
  tower.kind = *kind;
  tower.layout = Layout::kGguf;
  read_gguf_shape(*file, tower.shape);
  tower.kind->read_gguf(*file, tower.shape);
  complete(model, header, tower);
  take_tensors(vision_tensors(*file, tower.shape, path), path, tower);
  tower.memory = file;
}

void open_tower(const Model& model, const std::string& config_path, Tower& tower) {
  const std::string& named = tower.options.mmproj;
  if (model.is_twin() || model.description.layout != Layout::kGguf) {
    if (!named.empty()) return open_mmproj(model, nullptr, named, tower);
    return open_from_config(model, model.is_twin() ? config_path : model.path, tower);
  }
  const GgufMetadata header = read_gguf_metadata(model.path);
  const std::optional<fs::path> path = named.empty() ? find_mmproj(model.path, header) : named;
  if (!path) {
    fail<NoTower>(
        "a GGUF model's vision tower is a file of its own, and none was found beside it; name one with --mmproj, "
        "or get the hub's with lockstep pull");
  }
  open_mmproj(model, &header, *path, tower);
}

}  // namespace

bool is_supported_mmproj(const GgufMetadata& header) {
  return std::ranges::count(kKinds, projector_of(header), &TowerKind::projector) > 0;
}

void add_tower(Model& model, const TowerOptions& options, const std::string& config_path) {
  if (!options.images && !options.mmproj.empty()) fail<UsageError>("--mmproj and --no-images contradict each other");
  Tower tower{.options = options, .shape = {.preprocessing = {.pixels = kUsualPixels}}};
  try {
    if (!options.images) fail<NoTower>("it was loaded with --no-images");
    if (!model.pooling.generates()) fail<NoTower>("it does not generate text");
    open_tower(model, config_path, tower);
    model.tower = std::make_shared<Tower>(std::move(tower));
  } catch (const Error& error) {
    if (!options.mmproj.empty())
      fail("{} cannot serve {} as its vision tower: {}", options.mmproj, model.name, error.what());
    const bool is_fault = dynamic_cast<const NoTower*>(&error) == nullptr;
    model.tower_obstacle = fmt::format("{} takes no images: {}{}", model.name,
                                       is_fault ? "its vision tower cannot be used: " : "", error.what());
    if (is_fault && !model.is_twin()) log_warning("{}", model.tower_obstacle);
  }
}

}  // namespace lockstep
