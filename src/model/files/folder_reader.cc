#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>

#include "formats/safetensors.h"
#include "model/families/family.h"
#include "model/files/folder_settings.h"
#include "model/files/open.h"
#include "model/files/tensor_reader.h"
#include "model/weights.h"

namespace lockstep {
namespace {

constexpr int kFp8Block = 128;
constexpr int kNvfp4Group = 16;

// Tensors that cannot change a reply to text.
constexpr std::array kIgnoredTensors = {
    // For quantising activations or the cache, and a buffer that old files saved.
    "*input_scale", "*input_global_scale", "*.[qkv]_scale", "*.[kv]_bias", "*.inv_freq",
    // Images and sound.
    "*visual.*", "*vision_tower.*", "*vision_model.*", "*embed_vision.*", "*audio_tower.*", "*embed_audio.*",
    // An MTP head only drafts.
    "mtp.*", "*.mtp.*"};

bool is_convolution(Role role) {
  return role == Role::kConv || role == Role::kQueryConv || role == Role::kKeyConv || role == Role::kValueConv;
}

// Lets go of the pages as it reads, so that a spare copy never becomes resident.
bool have_equal_values(const MatrixView& a, const MatrixView& b) {
  constexpr int kBandRows = 8 * kFp8Block;
  const bool is_plain = a.type == b.type && a.type != DType::kFp8 && a.type != DType::kNvfp4Planes;
  std::vector<float> a_row(a.cols);
  std::vector<float> b_row(b.cols);
  for (int row = 0; row < a.rows; ++row) {
    if (const int64_t bytes = row_bytes(a.type, a.cols); is_plain) {
      if (std::memcmp(a.data + row * bytes, b.data + row * bytes, bytes) != 0) return false;
    } else {
      dequantize_row(a, row, a_row);
      dequantize_row(b, row, b_row);
      if (a_row != b_row) return false;
    }
    if ((row + 1) % kBandRows != 0 && row + 1 != a.rows) continue;
    release_pages(a);
    release_pages(b);
  }
  return true;
}

// Each matrix's format follows from its type and its sibling tensors, because the lists in real configs mislead.
class FolderSource final : public WeightSource {
 public:
  FolderSource(const std::string& path, ModelDescription& description)
      : files_(open_safetensors(path)), reader_(files_.tensors, path) {
    for (const char* prefix : {"model.language_model.", "language_model.model."}) {
      if (reader_.has(prefix + std::string("norm.weight"))) trunk_prefix_ = prefix;
    }
    description_ = description;
    description.tied_embeddings = description.tied_embeddings && !has_own_head();
    has_draft_layers_ = description.draft_layer && description.family->draft_among_layers;
    if (description.draft_layer && !reader_.has(name_of({Role::kDraftFinalNorm, description.draft_index()}))) {
      description.draft_layer.reset();
    }
  }

  MatrixView matrix(const TensorSpec& spec) override {
    MatrixView view = stored_matrix(spec);
    if (spec.key.role == Role::kExpertDown) view.tensor_scale *= expert_scale(spec.key);
    return view;
  }

  std::vector<float> vector(const TensorSpec& spec) override {
    if (is_convolution(spec.key.role)) refuse_mlx_layout(name_of(spec.key));
    std::vector<float> values = reader_.take_vector(name_of(spec.key), spec);
    if (is_zero_centred(description_, spec.key.role)) {
      for (float& value : values) value += 1;
    } else if (spec.key.role == Role::kDecayRate) {
      for (float& value : values) value = -static_cast<float>(std::exp(double{value}));
    }
    return values;
  }

  void refuse_leftovers() const {
    const auto matters = [&](std::string_view name) {
      const auto matches = [name = std::string(name)](const char* pattern) {
        return fnmatch(pattern, name.c_str(), 0) == 0;
      };
      const bool is_draft =
          has_draft_layers_ && number_after(trunk_prefix_ + "layers.", name) == description_.draft_index();
      return !is_draft && std::ranges::none_of(kIgnoredTensors, matches);
    };
    reader_.refuse_leftovers(matters, description_.family->name);
  }

 private:
  // As in transformers, a stored head that differs from the embedding is used, though the config ties the two.
  bool has_own_head() {
    const std::string name = name_of({Role::kHead});
    if (!reader_.has(name) && !reader_.has(name + "_packed")) return false;
    const auto whole = [&](Role role) { return stored_matrix({{role}, description_.vocabulary, description_.hidden}); };
    return !have_equal_values(whole(Role::kEmbedding), whole(Role::kHead));
  }

  // MLX's converter moves the taps to the middle, and with that adds 1 to norms that are stored less one.
  void refuse_mlx_layout(const std::string& name) {
    const Tensor& tensor = reader_.take(name);
    if (tensor.shape.size() == 3 && tensor.shape[1] == kConvTaps && tensor.shape[2] == 1) {
      fail("{}: {} is laid out for MLX, whose conversions change other weights too; use the original model",
           reader_.source(), name);
    }
  }

  float expert_scale(const TensorKey& key) {
    const LayerDescription& layer = description_.layer(key.layer);
    if (!layer.experts || layer.feed_forward_width == 0) return 1;
    const std::string name = name_of({Role::kExpertScales, key.layer});
    return reader_.has(name) ? reader_.take_vector(name, {.rows = layer.experts->experts})[key.expert] : 1;
  }

  MatrixView stored_matrix(const TensorSpec& spec) {
    const std::string name = name_of(spec.key);
    if (is_routed_expert(spec.key.role) && !reader_.has(name) && !reader_.has(name + "_packed")) {
      const std::string experts = name.substr(0, name.rfind(".experts.")) + ".experts.";
      if (reader_.has(experts + "down_proj")) return fused_expert(experts, spec);
    }
    if (reader_.has(name + "_packed")) {
      MatrixView view = nvfp4(name + "_packed", name + "_scale", spec);
      view.tensor_scale = 1 / scalar(name + "_global_scale");
      return view;
    }
    if (reader_.take(name).type == DType::kU8) {
      MatrixView view = nvfp4(name, name + "_scale", spec);
      view.tensor_scale = scalar(name + "_scale_2");
      return view;
    }
    MatrixView view = as_matrix(reader_.take(name, {spec.rows, spec.cols}));
    view.rows = spec.rows;
    view.cols = spec.cols;
    if (view.type == DType::kFp8) add_fp8_scales(name + (reader_.has(name + "_scale") ? "_scale" : "_scale_inv"), view);
    return view;
  }

  std::string name_of(const TensorKey& key) const {
    std::vector<std::string> names = safetensors_names(description_, key);
    for (std::string& name : names) {
      if (name.starts_with("model.")) name = trunk_prefix_ + name.substr(name.find('.') + 1);
      if (key.role == Role::kHead && reader_.has("language_model." + name)) name = "language_model." + name;
      if (reader_.has(name) || reader_.has(name + "_packed")) return name;
    }
    return names.front();
  }

  float scalar(const std::string& name) {
    const float value = reader_.take_vector(name, {.rows = 1})[0];
    if (!(value > 0)) fail("{}: the scale {} is {}", reader_.source(), name, value);
    return value;
  }

  MatrixView nvfp4(const std::string& codes_name, const std::string& scales_name, const TensorSpec& spec) {
    const Tensor& codes = reader_.take(codes_name, {spec.rows, spec.cols / 2});
    const Tensor& scales = reader_.take(scales_name, {spec.rows, spec.cols / kNvfp4Group});
    if (codes.type != DType::kU8 || scales.type != DType::kFp8 || spec.cols % kNvfp4Group != 0) {
      fail("{}: {} is packed, but not as NVFP4", reader_.source(), codes_name);
    }
    return {.type = DType::kNvfp4Planes,
            .rows = spec.rows,
            .cols = spec.cols,
            .data = codes.data,
            .scales = {scales.data, DType::kFp8, 1, kNvfp4Group},
            .file_backed = true};
  }

  void add_fp8_scales(const std::string& name, MatrixView& view) {
    const Tensor& scales = reader_.take(name);
    const std::vector<int64_t> blocks = {ceil_div(view.rows, kFp8Block), ceil_div(view.cols, kFp8Block)};
    if (scales.type == DType::kU8 || scales.type == DType::kFp8) {
      fail("{}: the scales {} must be F32, F16 or BF16", reader_.source(), name);
    }
    if (scales.elements() == 1) {
      view.tensor_scale = scalar(name);
    } else if (scales.shape == blocks) {
      view.scales = {scales.data, scales.type, kFp8Block, kFp8Block};
    } else if (scales.elements() == view.rows && scales.shape[0] == view.rows) {
      view.scales = {scales.data, scales.type, 1, view.cols};
    } else {
      reader_.refuse_shape(scales, "one scale, one per row, or one per block of 128 x 128");
    }
  }

  // [experts, gate rows then up rows, hidden] and [experts, hidden, width]
  MatrixView fused_expert(const std::string& prefix, const TensorSpec& spec) {
    const bool is_down = spec.key.role == Role::kExpertDown;
    const int rows = is_down ? spec.rows : 2 * spec.rows;
    const int experts = description_.layer(spec.key.layer).experts.value_or(ExpertShape{}).experts;
    const Tensor& tensor = reader_.take(prefix + (is_down ? "down_proj" : "gate_up_proj"), {experts, rows, spec.cols});
    MatrixView view = as_matrix(tensor);
    view.rows = rows;
    view.cols = spec.cols;
    view.data += int64_t{spec.key.expert} * rows * row_bytes(view.type, view.cols);
    if (view.type == DType::kFp8) {
      const int block_rows = ceil_div(rows, kFp8Block);
      const int block_cols = ceil_div(spec.cols, kFp8Block);
      const Tensor& scales = reader_.take(tensor.name + "_scale_inv", {experts, block_rows, block_cols});
      const int64_t offset = spec.key.expert * row_bytes(scales.type, int64_t{block_rows} * block_cols);
      view.scales = {scales.data + offset, scales.type, kFp8Block, kFp8Block};
    } else if (view.type == DType::kU8) {
      fail("{}: the fused experts {} are packed in a way that is not supported", reader_.source(), tensor.name);
    }
    return slice_rows(view, spec.key.role == Role::kExpertUp ? spec.rows : 0, spec.rows);
  }

  SafetensorsFiles files_;
  TensorReader reader_;
  std::string trunk_prefix_ = "model.";
  ModelDescription description_;
  bool has_draft_layers_ = false;
};

// The Hugging Face cache keeps owner/name in models--owner--name/snapshots/COMMIT.
std::string folder_name(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::canonical(path);
  std::string name = folder.parent_path().parent_path().filename();
  constexpr std::string_view kCachePrefix = "models--";
  if (folder.parent_path().filename() != "snapshots" || !name.starts_with(kCachePrefix)) return folder.filename();
  name.erase(0, kCachePrefix.size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  return name;
}

}  // namespace

Model open_folder_model(const std::string& path) {
  Model model = describe_folder(path);
  model.name = folder_name(path);
  const auto source = std::make_shared<FolderSource>(path, model.description);
  model.weights = std::make_shared<ModelWeights>(model.description, *source);
  source->refuse_leftovers();
  model.source = source;
  model.format = describe_format("safetensors", *model.weights);
  return model;
}

}  // namespace lockstep
