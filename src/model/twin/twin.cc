#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <filesystem>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/parallel.h"
#include "base/units.h"
#include "formats/random_blocks.h"
#include "formats/scalars.h"
#include "model/family.h"
#include "model/files/folder.h"
#include "model/files/gguf.h"
#include "model/model.h"
#include "model/programs.h"
#include "model/twin/twin_files.h"

namespace lockstep {
namespace {

constexpr int kNvfp4Group = 16;

// Released safetensors checkpoints keep these in BF16.
bool stays_bf16(DType type, const TensorSpec& spec, bool tied) {
  const Use use = spec.use;
  if (use == Use::kRouter || use == Use::kGrouped || use == Use::kTable) return true;
  if (spec.cols % block_values(type) != 0) return true;
  if (type == DType::kNvfp4Planes) return (use == Use::kEmbedding && !tied) || spec.cols % kNvfp4Group != 0;
  return use == Use::kEmbedding || use == Use::kHead || use == Use::kGate || use == Use::kSmall;
}

// Lays the matrices out in address space that takes memory only once prepare() fills it.
class TwinSource final : public WeightSource {
 public:
  TwinSource(ModelDescription description, const std::vector<TensorSpec>& specs, const TwinFormat& format,
             uint64_t seed)
      : description_(std::move(description)), format_(format), seed_(seed) {
    for (const TensorSpec& spec : specs) {
      if (spec.is_matrix()) size_ += spec.copies() * reserved_bytes(shape_of(spec));
    }
    void* memory = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fail("cannot reserve {} for a twin", format_bytes(size_));
    madvise(memory, size_, MADV_HUGEPAGE);
    memory_ = static_cast<uint8_t*>(memory);
  }
  TwinSource(const TwinSource&) = delete;
  TwinSource& operator=(const TwinSource&) = delete;
  ~TwinSource() override { munmap(memory_, size_); }

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    MatrixView view = shape_of(spec);
    const float deviation = spec.twin_gain / std::sqrt(static_cast<float>(spec.cols));
    const int64_t value_bytes = view.rows * row_bytes(view.type, view.cols);
    uint8_t* data = memory_ + used_;
    used_ += reserved_bytes(view);
    view.data = data;
    view.tensor_scale = fill_random_blocks(view.type, deviation, 0, {});

    const int64_t piece = int64_t{block_bytes(view.type)} * ((1 << 21) / block_bytes(view.type));
    RandomBits seeds(seed_of(spec, expert));
    for (int64_t start = 0; start < value_bytes; start += piece) {
      const std::span<uint8_t> out(data + start, std::min(piece, value_bytes - start));
      fills_.emplace_back(
          [=, type = view.type, seed = seeds.next()] { fill_random_blocks(type, deviation, seed, out); });
    }
    if (format_.has_act_order && is_block_type(view.type)) view.column_order = act_order(spec, expert);
    if (const int64_t bytes = scale_bytes(view); bytes > 0) {
      add_scales({data + round_up(value_bytes, kAlignment), static_cast<size_t>(bytes)}, seeds.next(), view);
    }
    return view;
  }

  std::vector<float> vector(const TensorSpec& spec) override {
    RandomBits random(seed_of(spec, 0));
    const auto [low, high] = spec.twin_range;
    std::vector<float> values(spec.values());
    for (float& value : values) value = round_to_bf16(random.uniform(low, high));
    return values;
  }

  void prepare() override {
    std::call_once(filled_, [&] { parallel_for(std::ssize(fills_), [&](int64_t index) { fills_[index](); }); });
  }

 private:
  static constexpr int64_t kAlignment = 64;

  uint64_t seed_of(const TensorSpec& spec, int expert) const {
    const int layer = spec.layer == description_.draft_index() ? kMaxLayers : spec.layer;
    const uint64_t place =
        (static_cast<uint64_t>(spec.twin_seed) << 48) | (static_cast<uint64_t>(layer + 1) << 24) | expert;
    return RandomBits(RandomBits(seed_).next() ^ place).next();
  }

  // GPTQ orders columns by their inputs, so the matrices of a layer that read the same ones share an order.
  const int32_t* act_order(const TensorSpec& spec, int expert) {
    const uint64_t inputs = spec.use == Use::kDown || spec.use == Use::kOutput ? seed_of(spec, expert) : expert;
    return orders_.emplace_back(random_order(spec.cols, inputs + (static_cast<uint64_t>(spec.layer + 1) << 24))).data();
  }

  // A view without its addresses.
  MatrixView shape_of(const TensorSpec& spec) const {
    MatrixView view{.type = format_.recipe.type, .rows = spec.rows, .cols = spec.cols};
    if (format_.fits_gguf()) {
      view.type = gguf_type(format_.recipe, description_, spec);
    } else if (stays_bf16(view.type, spec, description_.tied_embeddings)) {
      view.type = DType::kBF16;
    } else if (view.type == DType::kNvfp4Planes) {
      view.scales = {nullptr, DType::kFp8, 1, kNvfp4Group};
    } else if (format_.scale_rows > 0) {
      view.scales = {nullptr, DType::kBF16, format_.scale_rows,
                     format_.scale_rows == 1 ? spec.cols : format_.scale_rows};
    }
    return view;
  }

  static int64_t scale_bytes(const MatrixView& view) {
    const ScalePlane& scales = view.scales;
    if (scales.block_cols == 1) return 0;
    return ceil_div(view.rows, scales.block_rows) * row_bytes(scales.type, ceil_div(view.cols, scales.block_cols));
  }

  static int64_t reserved_bytes(const MatrixView& view) {
    return round_up(view.rows * row_bytes(view.type, view.cols), kAlignment) + round_up(scale_bytes(view), kAlignment);
  }

  void add_scales(std::span<uint8_t> out, uint64_t seed, MatrixView& view) {
    view.scales.data = out.data();
    if (view.type == DType::kNvfp4Planes) {
      fills_.emplace_back([=] {
        RandomBits random(seed);
        for (uint8_t& scale : out) scale = 0x30 + (random.next() >> 60);  // E4M3 from 0.5 to 1.875
      });
      return;
    }
    fills_.emplace_back([=, factor = view.tensor_scale] {
      RandomBits random(seed);
      for (size_t at = 0; at < out.size(); at += sizeof(uint16_t)) {
        store_unaligned(&out[at], float_to_bf16(factor * random.uniform(0.5F, 1.5F)));
      }
    });
    view.tensor_scale = 1;
  }

  ModelDescription description_;
  TwinFormat format_;
  uint64_t seed_;
  uint8_t* memory_ = nullptr;
  size_t size_ = 0;
  int64_t used_ = 0;
  std::vector<std::function<void()>> fills_;
  std::deque<std::vector<int32_t>> orders_;
  std::once_flag filled_;
};

}  // namespace

Model open_twin(const std::string& config_path, const TwinOptions& options) {
  const TwinFormat& format = find_twin_format(options.format);
  std::filesystem::path path = config_path;
  if (is_directory(path)) path /= "config.json";
  Json settings = read_text_config(path).json();
  settings["eos_token_id"] = kTwinEndOfTurn;  // which a table of n-grams goes by
  const Field whole(std::move(settings), path);
  const std::filesystem::path named =
      path.stem() == "config" ? canonical(absolute(path).parent_path()).filename() : path.stem();

  Model model{.name = named.string() + "-twin", .format = fmt::format("twin {}, seed {}", format.name, options.seed)};
  model.config = std::make_shared<Field>(options.layers == 0 ? whole : first_layers(whole, options.layers));
  model.config->ignore({"quantization_config", "quantization"});  // `format` replaces them
  apply_config(model);
  if (!model.pooling.generates())
    fail<UsageError>("a twin is made of a language model, not of {}", model.pooling.summary());
  model.generation = {};  // They concern another vocabulary.
  if (!format.fits_safetensors()) model.description.layout = Layout::kGguf;
  const std::vector<TensorSpec> specs = tensor_specs(model.description, model.description.layout);
  model.source = std::make_shared<TwinSource>(model.description, specs, format, options.seed);
  model.weights = std::make_shared<ModelWeights>(specs, *model.source);
  return model;
}

}  // namespace lockstep
