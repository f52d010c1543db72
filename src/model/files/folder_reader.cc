#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <filesystem>
#include <optional>
#include <utility>

#include "formats/safetensors.h"
#include "formats/transposing_repacker.h"
#include "model/family.h"
#include "model/files/folder.h"
#include "model/files/named_tensors.h"
#include "model/files/packed_matrices.h"
#include "model/files/tensor_reader.h"
#include "model/programs.h"

namespace lockstep {
namespace {

constexpr int kFp8Block = 128;
constexpr int kNvfp4Group = 16;

// Tensors that cannot change a reply to text.
constexpr std::array kIgnoredTensors = {
    // For quantising activations or the cache, and a buffer that old files saved.
    "*input_scale", "*input_zero_point", "*input_global_scale", "*.[qkv]_scale", "*.[kv]_bias", "*.inv_freq",
    // What the shapes of other tensors say already.
    "*.weight_shape",
    // Images and sound.
    "*visual.*", "*vision_tower.*", "*vision_model.*", "*connector.*", "*embed_vision.*", "*audio_tower.*",
    "*embed_audio.*", "*vision_embedder.*", "*multi_modal_projector.*",
    // Statistics of a table of n-grams, and its hash where an update repeats that.
    "*.hashstats_*", "*.token_lookup", "*.layer_multipliers", "*.ngram_heads_*",
    // An MTP head only drafts.
    "mtp.*", "*.mtp.*"};

// Lets go of the pages as it reads, so that a spare copy never becomes resident.
bool have_equal_values(const MatrixView& a, const MatrixView& b) {
  constexpr int kBandRows = 8 * kFp8Block;
  const bool is_plain = a.type == b.type && dtype_info(a.type).has_quantizer;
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
class FolderSource final : public NamedTensors {
 public:
  FolderSource(TensorTable tensors, std::string source, IntegerSettings integers = {})
      : tensors_(std::move(tensors)), reader_(tensors_, std::move(source)), packed_(reader_, std::move(integers)) {
    for (const std::string prefix :
         {"", "language_model.", "model.language_model.", "language_model.model.", "model.text_model."}) {
      // An update may bring any one part of the trunk.
      for (const char* part : {"norm.weight", "embed_tokens.", "layers."}) {
        const auto is_part = [start = prefix + part](const Tensor& tensor) { return tensor.name.starts_with(start); };
        if (std::ranges::any_of(tensors_.all(), is_part)) trunk_prefix_ = prefix;
      }
    }
  }

  // A config may promise an MTP head that the files lack. And as in transformers, a stored LM head that differs from
  // the embedding is used, though the config ties the two.
  void complete(ModelDescription& description) {
    const bool is_tied = std::exchange(description.tied_embeddings, false);
    const std::vector<TensorSpec> specs = tensor_specs(description, Layout::kSafetensors);
    const auto spec = [&](const TensorKind& kind) { return *std::ranges::find(specs, kind.name, &TensorSpec::name); };
    description.tied_embeddings = is_tied;
    if (is_tied && holds(name_of(spec(kHead)))) {
      const std::array both = {matrix(spec(kEmbedding), 0), matrix(spec(kHead), 0)};
      prepare();
      description.tied_embeddings = have_equal_values(both[0], both[1]);
    }
    if (!description.draft) return;
    draft_prefix_ = in_files(description.draft->prefix);
    if (!holds(name_of(spec(kDraftJoin)))) description.drop_draft();
  }

  std::vector<int64_t> integers(const std::string& name) {
    return reader_.has(in_files(name)) ? reader_.take_integers(in_files(name)) : std::vector<int64_t>();
  }

  MatrixView matrix(const TensorSpec& spec, int expert) override {
    MatrixView view = stored_matrix(spec, expert);
    view.tensor_scale *= expert_scale(spec, expert);
    return view;
  }

  const Tensor* find(const TensorSpec& spec, int expert) const override {
    const std::string name = name_of(spec, expert);
    if (spec.experts > 0 && !holds(name)) return tensors_.find(fused_name(name, spec));
    return tensors_.find(stored_name(name));
  }

  const Tensor* find_expert_scales(const TensorSpec& spec) const override {
    return spec.expert_scales.empty() ? nullptr : tensors_.find(in_files(spec.in_folder(spec.expert_scales)));
  }

  float expert_scale(const TensorSpec& spec, int expert) override {
    const Tensor* scales = find_expert_scales(spec);
    return scales == nullptr ? 1 : reader_.take_vector(scales->name, spec.experts)[expert];
  }

  DType vector_type(const TensorSpec& spec) override { return reader_.take(name_of(spec)).type; }

  std::vector<float> vector(const TensorSpec& spec) override {
    if (spec.use == Use::kConvolution) refuse_mlx_layout(name_of(spec));
    if (spec.fused.alternate) return alternate_values(spec);
    std::vector<float> values = reader_.take_vector(name_of(spec), spec.rows, spec.cols);
    for (float& value : values) {
      if (spec.saved_as == SavedAs::kLessOne) value += 1;
      if (spec.saved_as == SavedAs::kLogOfNegative) value = -static_cast<float>(std::exp(double{value}));
    }
    return values;
  }

  void prepare() override { packed_.prepare(); }

  void refuse_leftovers(const Model& model) override {
    for (const TensorSpec& spare : make_blueprint(model.description, false).spare_tensors) {
      reader_.pass_over(name_of(spare));
    }
    const auto matters = [&](std::string_view name) {
      if (!model.pooling.generates() && name.ends_with(kHead.safetensors)) return false;
      const auto matches = [name = std::string(name)](const char* pattern) {
        return fnmatch(pattern, name.c_str(), 0) == 0;
      };
      return !(draft_prefix_ && name.starts_with(*draft_prefix_)) && std::ranges::none_of(kIgnoredTensors, matches);
    };
    reader_.refuse_leftovers(matters, model.description.family->name);
  }

 private:
  // MLX's converter moves the taps to the middle, and with that adds 1 to norms that are stored less one.
  void refuse_mlx_layout(const std::string& name) {
    const Tensor& tensor = reader_.take(name);
    if (tensor.shape.size() == 3 && tensor.shape[1] == kConvTaps && tensor.shape[2] == 1) {
      fail("{}: {} is laid out for MLX, whose conversions change other weights too; use the original model",
           reader_.source(), name);
    }
  }

  MatrixView stored_matrix(const TensorSpec& spec, int expert) {
    const std::string name = name_of(spec, expert);
    if (spec.shards > 0 && name == in_files(spec.in_folder(spec.other_safetensors))) {
      TensorSpec whole = spec;
      whole.rows *= std::exchange(whole.shards, 0);
      return slice_rows(stored_matrix(whole, 0), expert * spec.rows, spec.rows);
    }
    if (spec.experts > 0 && !holds(name) && reader_.has(fused_name(name, spec))) {
      return fused_expert(fused_name(name, spec), spec, expert);
    }
    if (spec.experts > 0 && !holds(name) && reader_.has(fused_name(name, spec) + "_blocks")) {
      const int parts = spec.use == Use::kDown ? 1 : 2;
      return packed_.take_stacked_mxfp4(fused_name(name, spec), spec.rows, spec.cols,
                                        {spec.experts, expert, parts, spec.gguf_stack.first_row / spec.rows});
    }
    if (const std::optional<MatrixView> view = packed_.take(name, spec.rows, spec.cols)) {
      if (spec.use == Use::kEmbedding && view->column_order != nullptr) {
        fail("{}: the embedding {} has its columns in act-order, which is not supported", reader_.source(), name);
      }
      return *view;
    }
    if (reader_.has(name + "_packed")) {
      MatrixView view = nvfp4(name + "_packed", name + "_scale", spec);
      view.tensor_scale = 1 / scalar(name + "_global_scale");
      return view;
    }
    if (reader_.take(name).type == DType::kU8) {
      MatrixView view = nvfp4(name, name + "_scale", spec);
      view.tensor_scale = scalar(shared_scale(name + "_scale_2"));
      return view;
    }
    MatrixView view = as_matrix(reader_.take(name, {spec.rows, spec.cols}));
    view.rows = spec.rows;
    view.cols = spec.cols;
    if (!is_weight_type(view.type))
      fail("{}: the weights {} cannot be {}", reader_.source(), name, dtype_name(view.type));
    if (view.type == DType::kFp8) {
      const std::string scale = shared_scale(name + "_scale");
      add_fp8_scales(reader_.has(scale) ? scale : name + "_scale_inv", view);
    }
    return view;
  }

  // Of the tensor with the matrix's values or codes.
  std::string stored_name(const std::string& name) const {
    for (const std::string& packed : {name + "_packed", PackedMatrices::qweight_name(name)}) {
      if (reader_.has(packed)) return packed;
    }
    return name;
  }

  bool holds(const std::string& name) const { return reader_.has(stored_name(name)); }

  // A multimodal save nests the text model, and a save without a head leaves "model." out.
  std::string in_files(const std::string& name) const {
    if (name.starts_with("model.")) return trunk_prefix_ + name.substr(name.find('.') + 1);
    return reader_.has("language_model." + name) ? "language_model." + name : name;
  }

  std::string name_of(const TensorSpec& spec, int expert = 0) const {
    std::string usual = in_files(spec.in_folder(spec.safetensors, expert));
    if (spec.other_safetensors.empty() || holds(usual)) return usual;
    std::string other = in_files(spec.in_folder(spec.other_safetensors, expert));
    return holds(other) ? other : usual;
  }

  // The shards of a table may have one scale, under the name of the whole.
  std::string shared_scale(std::string name) const {
    const size_t shard = name.find(".shard_");
    if (shard != std::string::npos && !reader_.has(name)) name.erase(shard, name.find('.', shard + 1) - shard);
    return name;
  }

  float scalar(const std::string& name) {
    const float value = reader_.take_vector(name, 1)[0];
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
            .file_backed = codes.file_backed};
  }

  void add_fp8_scales(const std::string& name, MatrixView& view) {
    const Tensor& scales = reader_.take(name);
    const std::vector<int64_t> blocks = {ceil_div(view.rows, kFp8Block), ceil_div(view.cols, kFp8Block)};
    if (!is_weight_type(scales.type) || scales.type == DType::kFp8) {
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

  std::vector<float> alternate_values(const TensorSpec& spec) {
    const std::vector<float> both = reader_.take_vector(name_of(spec), spec.rows, 2 * spec.cols);
    std::vector<float> values(spec.values());
    for (size_t i = 0; i < values.size(); ++i) values[i] = both[2 * i + spec.fused.alternate.value_or(0)];
    return values;
  }

  // [experts, inputs, outputs]
  MatrixView transposed_expert(const std::string& name, const TensorSpec& spec, int outputs, int expert) {
    MatrixView stored = as_matrix(reader_.take(name, {spec.experts, spec.cols, outputs}));
    if (!TransposingRepacker::takes(stored.type)) {
      fail("{}: the transposed experts {} must be F32, F16 or BF16, not {}", reader_.source(), name,
           dtype_name(stored.type));
    }
    stored.cols = outputs;
    const std::optional<int> alternate = spec.fused.alternate;
    return transposed_
        .emplace_back(slice_rows(stored, expert * spec.cols, spec.cols), spec.rows,
                      alternate.value_or(spec.gguf_stack.first_row), alternate ? 2 : 1)
        .view();
  }

  // [experts, gate rows then up rows, hidden], stacked as in GGUF, and [experts, hidden, width]
  MatrixView fused_expert(const std::string& name, const TensorSpec& spec, int expert) {
    const bool is_down = spec.use == Use::kDown;
    const int rows = is_down ? spec.rows : 2 * spec.rows;
    const int experts = spec.experts;
    // As in transformers, a shape that fits only the other way round is taken so.
    const bool looks_transposed =
        rows != spec.cols && reader_.take(name).shape == std::vector<int64_t>{experts, spec.cols, rows};
    if (spec.fused.transposed || looks_transposed) return transposed_expert(name, spec, rows, expert);
    const Tensor& tensor = reader_.take(name, {experts, rows, spec.cols});
    MatrixView view = as_matrix(tensor);
    view.rows = rows;
    view.cols = spec.cols;
    view.data += int64_t{expert} * rows * row_bytes(view.type, view.cols);
    if (view.type == DType::kFp8) {
      const int block_rows = ceil_div(rows, kFp8Block);
      const int block_cols = ceil_div(spec.cols, kFp8Block);
      const Tensor& scales = reader_.take(tensor.name + "_scale_inv", {experts, block_rows, block_cols});
      const int64_t offset = expert * row_bytes(scales.type, int64_t{block_rows} * block_cols);
      view.scales = {scales.data + offset, scales.type, kFp8Block, kFp8Block};
    } else if (!is_weight_type(view.type)) {
      fail("{}: the fused experts {} are packed in a way that is not supported", reader_.source(), tensor.name);
    }
    return slice_rows(view, spec.gguf_stack.first_row, spec.rows);
  }

  TensorTable tensors_;
  TensorReader reader_;
  PackedMatrices packed_;
  std::deque<TransposingRepacker> transposed_;
  std::string trunk_prefix_ = "model.";
  std::optional<std::string> draft_prefix_;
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

std::string fused_name(const std::string& name, const TensorSpec& spec) {
  return name.substr(0, name.rfind(".experts.")) + ".experts." +
         (spec.use == Use::kDown ? "down_proj" : "gate_up_proj");
}

std::unique_ptr<NamedTensors> read_named_tensors(TensorTable tensors, std::string source) {
  return std::make_unique<FolderSource>(std::move(tensors), std::move(source));
}

Model open_folder_model(const std::string& path) {
  Model model = describe_folder(path);
  model.name = folder_name(path);
  const auto source = std::make_shared<FolderSource>(open_safetensors(path), path,
                                                     read_integer_settings((*model.config)["quantization_config"]));
  if (const auto fit = model.description.family->fit_to_folder) {
    fit([&](const std::string& name) { return source->integers(name); }, model.description);
  }
  if (model.pooling.generates()) source->complete(model.description);
  std::vector<TensorSpec> specs = tensor_specs(model.description, Layout::kSafetensors);
  if (const auto labels = static_cast<int>(model.pooling.labels.size()); labels > 0) {
    specs.push_back({kClassifier, kNoLayer, labels, model.description.hidden});
    specs.back().safetensors_shape = {labels, model.description.hidden};
  }
  model.weights = std::make_shared<ModelWeights>(std::move(specs), *source);
  source->refuse_leftovers(model);
  model.source = source;
  model.format = describe_format("safetensors", *model.weights);
  return model;
}

}  // namespace lockstep
