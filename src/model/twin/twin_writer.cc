#include <algorithm>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "formats/quantize.h"
#include "formats/recipes.h"
#include "formats/tensor_writer.h"
#include "formats/transposing_repacker.h"
#include "model/family.h"
#include "model/files/folder.h"
#include "model/files/gguf.h"
#include "model/files/relayout.h"
#include "model/programs.h"
#include "model/twin/integer_tensors.h"
#include "model/twin/twin_files.h"

namespace lockstep {
namespace {

// A safetensors file's tensors, and the work that produces their bytes in order.
class TensorList {
 public:
  TensorList(const Model& model, bool dequantize) : model_(model), dequantize_(dequantize) {}

  const std::vector<TensorInfo>& infos() const { return infos_; }
  DType type_of(const TensorSpec& spec) const { return dequantize_ ? DType::kF32 : source_matrix(model_, spec).type; }

  void declare(TensorInfo info) { infos_.push_back(std::move(info)); }

  void add_floats(std::string name, std::vector<int64_t> shape, std::vector<float> values) {
    declare({std::move(name), DType::kF32, std::move(shape)});
    writes_.emplace_back([values = std::move(values)](const Sink& sink) {
      sink({reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(float)});
    });
  }

  void add_vector(std::string name, const TensorSpec& spec) {
    add_floats(std::move(name), spec.safetensors_shape, Relayout(model_, spec, Layout::kSafetensors).read_vector());
  }

  void add_computed(TensorInfo info, std::function<std::vector<uint8_t>()> compute) {
    declare(std::move(info));
    writes_.emplace_back([compute = std::move(compute)](const Sink& sink) { sink(compute()); });
  }

  void append_bytes(const uint8_t* data, int64_t size) {
    writes_.emplace_back([=](const Sink& sink) { sink({data, static_cast<size_t>(size)}); });
  }

  void append_matrix(const TensorSpec& spec, int expert) {
    const MatrixView& view = source_matrix(model_, spec, expert);
    writes_.emplace_back([this, view, &spec, expert, type = type_of(spec)](const Sink& sink) {
      const Relayout relayout(model_, spec, Layout::kSafetensors, expert);
      if (!dequantize_ && !relayout.moves_values()) {
        return sink({view.data, static_cast<size_t>(view.rows * row_bytes(view.type, view.cols))});
      }
      constexpr int kBandRows = 2048;
      const int64_t stride = row_bytes(type, spec.cols);
      std::vector<uint8_t> band;
      for (int first = 0; first < spec.rows; first += kBandRows) {
        const int rows = std::min(kBandRows, spec.rows - first);
        band.resize(rows * stride);
        parallel_for(rows, [&](int64_t row) {
          std::vector<float> values(spec.cols);
          relayout.read_row(first + static_cast<int>(row), values);
          quantize_row(type, values, &band[row * stride]);
        });
        sink(band);
      }
    });
  }

  // `parts` are gate and up, which take turns, or down alone.
  void add_fused_vector(std::span<const TensorSpec> parts) {
    std::vector<float> values(parts.size() * parts[0].values());
    for (size_t part = 0; part < parts.size(); ++part) {
      const std::vector<float>& own = model_.weights->vector(parts[part].key());
      for (size_t i = 0; i < own.size(); ++i) values[i * parts.size() + part] = own[i];
    }
    add_floats(parts[0].in_folder(parts[0].safetensors), {parts[0].rows, std::ssize(parts) * parts[0].cols}, values);
  }

  // The same for plain floats that are stored transposed.
  void add_fused_matrix(std::span<const TensorSpec> parts) {
    const TensorSpec& spec = parts[0];
    const auto count = static_cast<int>(parts.size());
    const DType type = type_of(spec);
    declare({fused_name(spec.in_folder(spec.safetensors), spec),
             type,
             {spec.experts, spec.cols, int64_t{count} * spec.rows}});
    for (int expert = 0; expert < spec.experts; ++expert) {
      writes_.emplace_back([=, this, rows = count * spec.rows, cols = spec.cols](const Sink& sink) {
        std::vector<uint8_t> bytes(rows * row_bytes(type, cols));
        parallel_for(rows, [&](int64_t row) {
          std::vector<float> values(cols);
          dequantize_row(source_matrix(model_, parts[row % count], expert), static_cast<int>(row / count), values);
          quantize_row(type, values, &bytes[row * row_bytes(type, cols)]);
        });
        std::vector<uint8_t> transposed(bytes.size());
        const TransposingRepacker columns({type, rows, cols, bytes.data()}, cols, 0, 1);
        constexpr int kBandRows = 64;
        parallel_for(ceil_div(cols, kBandRows), [&](int64_t band) {
          const int first = static_cast<int>(band) * kBandRows;
          columns.read_rows(first, std::min(kBandRows, cols - first), &transposed[first * row_bytes(type, rows)]);
        });
        sink(transposed);
      });
    }
  }

  void write(TensorWriter writer) const {
    int64_t total = 0;
    for (const TensorInfo& info : infos_) total += info.bytes();
    model_.source->prepare();
    ProgressBar progress("Writing", total, ProgressBar::Unit::kBytes);
    const Sink sink = [&](std::span<const uint8_t> bytes) {
      writer.write(bytes);
      progress.advance(bytes.size());
    };
    for (const auto& write : writes_) write(sink);
    writer.finish();
  }

 private:
  using Sink = std::function<void(std::span<const uint8_t>)>;

  const Model& model_;
  bool dequantize_;
  std::vector<TensorInfo> infos_;
  std::vector<std::function<void(const Sink&)>> writes_;
};

void write_gguf(const Model& model, const GgufRecipe& recipe, const std::string& path, bool dequantize) {
  GgufMetadata metadata = gguf_settings(model);
  metadata.set_integer("general.file_type", gguf_file_type(dequantize ? GgufRecipe{DType::kF32} : recipe));
  add_twin_vocabulary(model.description.vocabulary, metadata);
  const auto type_of = [&](const TensorSpec& spec) {
    return dequantize ? DType::kF32 : source_matrix(model, spec).type;
  };
  write_gguf_model(model, metadata, type_of, path);
}

// With its scales under the names that ModelOpt, compressed-tensors and block FP8 files use.
void add_safetensors_matrix(const std::string& name, const MatrixView& view, const TensorSpec& spec, int expert,
                            TensorList& tensors) {
  const DType type = tensors.type_of(spec);
  if (is_block_type(type)) {
    for (ComputedTensor& part : pack_quantized_tensors(name, view)) tensors.add_computed(part.info, part.compute);
    return;
  }
  const bool is_nvfp4 = type == DType::kNvfp4Planes;
  tensors.declare({name, is_nvfp4 ? DType::kU8 : type, {spec.rows, is_nvfp4 ? spec.cols / 2 : spec.cols}});
  tensors.append_matrix(spec, expert);
  if (type != DType::kFp8 && !is_nvfp4) return;
  const ScalePlane& scales = view.scales;
  if (scales.data != nullptr) {
    tensors.declare({name + (scales.block_rows > 1 ? "_scale_inv" : "_scale"),
                     scales.type,
                     {ceil_div(spec.rows, scales.block_rows), ceil_div(spec.cols, scales.block_cols)}});
    tensors.append_bytes(scales.data, tensors.infos().back().bytes());
  }
  if (is_nvfp4 || scales.data == nullptr) {
    tensors.add_floats(name + (is_nvfp4 ? "_scale_2" : "_scale"), {1}, {view.tensor_scale});
  }
}

// False for a tensor that is stored by itself. The spec of up follows that of gate, and is written with it.
bool add_fused(const TensorSpec& spec, TensorList& tensors) {
  const bool is_fused = spec.is_matrix() ? spec.fused.transposed && TransposingRepacker::takes(tensors.type_of(spec))
                                         : spec.fused.alternate.has_value();
  if (!is_fused || spec.fused.alternate == 1) return is_fused;
  const std::span parts(&spec, spec.fused.alternate ? 2 : 1);
  spec.is_matrix() ? tensors.add_fused_matrix(parts) : tensors.add_fused_vector(parts);
  return true;
}

void write_folder(const Model& model, const TwinFormat& format, const std::filesystem::path& folder, bool dequantize) {
  const std::vector<TensorSpec> specs = tensor_specs(model.description, Layout::kSafetensors);
  TensorList tensors(model, dequantize);
  for (const TensorSpec& spec : specs) {
    if (add_fused(spec, tensors)) continue;
    if (!spec.is_matrix()) tensors.add_vector(spec.in_folder(spec.safetensors), spec);
    for (int expert = 0; spec.is_matrix() && expert < spec.copies(); ++expert) {
      add_safetensors_matrix(spec.in_folder(spec.safetensors, expert), source_matrix(model, spec, expert), spec, expert,
                             tensors);
    }
  }
  Json config = model.config->json();
  for (const char* key : {"quantization_config", "bos_token_id", "pad_token_id"}) config.erase(key);
  if (format.recipe.type == DType::kFp8 && !dequantize) {
    // So that the folder gets the twin's own default of --activations.
    config["quantization_config"] = {{"quant_method", "fp8"}, {"activation_scheme", "dynamic"}};
    if (format.scale_rows > 1)
      config["quantization_config"]["weight_block_size"] = {format.scale_rows, format.scale_rows};
  }
  if (is_block_type(format.recipe.type) && !dequantize) {
    config["quantization_config"] = {{"quant_method", "compressed-tensors"}, {"format", "pack-quantized"}};
  }
  config["architectures"] = {model.description.family->transformers_class};

  std::error_code error;
  if (exists(folder) && !is_empty(folder)) fail("{} exists already; name a new or empty folder", folder.string());
  if (create_directories(folder, error); error) fail("cannot create {}: {}", folder.string(), error.message());
  write_twin_tokenizer(model.description.vocabulary, folder);
  tensors.write(TensorWriter::safetensors(folder / "model.safetensors", tensors.infos()));
  write_file(folder / "config.json", dump_json(config, 2) + "\n");
}

}  // namespace

void write_twin(const std::string& config_path, const TwinOptions& options, const std::string& output,
                bool dequantize) {
  const TwinFormat& format = find_twin_format(options.format);
  const bool is_gguf = output.ends_with(".gguf");
  if (!dequantize && is_gguf && !format.fits_gguf()) {
    fail<UsageError>("GGUF cannot hold {}: name a folder as the output", format.name);
  }
  if (!dequantize && !is_gguf && !format.fits_safetensors()) {
    fail<UsageError>("safetensors cannot hold {}: name a .gguf file as the output, or add --dequantize", format.name);
  }
  const Model model = open_twin(config_path, options);
  if (is_gguf) {
    write_gguf(model, format.recipe, output, dequantize);
  } else {
    write_folder(model, format, output, dequantize);
  }
}

}  // namespace lockstep
