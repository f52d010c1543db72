#include <algorithm>
#include <cmath>

#include "base/parallel.h"
#include "base/progress.h"
#include "formats/quantize.h"
#include "formats/tensor_writer.h"
#include "model/family.h"
#include "model/files/gguf.h"
#include "model/files/gguf_keys.h"
#include "model/files/pooling_settings.h"
#include "model/files/relayout.h"
#include "model/programs.h"

namespace lockstep {
namespace {

constexpr int kBandValues = 1 << 23;
constexpr float kLargestF16 = 65504;

// The first and last eighth of the layers, and every third one between.
bool gets_more_bits(int layer, int layers) {
  const int eighth = layers / 8;
  return layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
}

bool is_promoted(const ModelDescription& description, const TensorSpec& spec) {
  if (spec.use == Use::kValues || spec.use == Use::kDown) {
    return gets_more_bits(spec.layer, description.layers + (description.draft ? 1 : 0));
  }
  return spec.use == Use::kHead || (spec.use == Use::kEmbedding && description.tied_embeddings);
}

// In the order in which GgufStream::write_model gives their bytes.
std::vector<TensorInfo> gguf_tensors(const Blueprint& blueprint, const std::vector<TensorSpec>& specs,
                                     const MatrixTypes& type_of) {
  std::vector<TensorInfo> tensors;
  for (const auto& [name, values] : blueprint.gguf_settings) {
    tensors.push_back({std::string(name), DType::kF32, {std::ssize(values)}});
  }
  for (const TensorSpec& spec : specs) {
    const std::string name = in_gguf(spec.gguf, spec.layer);
    const DType type = spec.is_matrix() ? type_of(spec) : DType::kF32;
    tensors.push_back({name, type, spec.gguf_shape});
    if (type != DType::kNvfp4) continue;
    tensors.push_back({name.substr(0, name.rfind('.')) + ".scale", DType::kF32, {spec.copies()}});
  }
  return tensors;
}

class GgufStream {
 public:
  GgufStream(const Model& model, TensorWriter writer, int64_t total_bytes, int threads)
      : model_(model),
        writer_(std::move(writer)),
        progress_("Writing", total_bytes, ProgressBar::Unit::kBytes),
        threads_(threads) {}

  void write_model(const Blueprint& blueprint, const std::vector<TensorSpec>& specs, const MatrixTypes& type_of) {
    for (const auto& [name, values] : blueprint.gguf_settings) write_floats(values);
    for (const TensorSpec& spec : specs) {
      if (spec.is_matrix()) {
        write_stack(spec, type_of(spec));
      } else {
        write_floats(Relayout(model_, spec, Layout::kGguf).read_vector());
      }
    }
    writer_.finish();
  }

 private:
  using RowVisitor = std::function<void(int row, std::span<float> values)>;

  void write(std::span<const uint8_t> bytes) {
    writer_.write(bytes);
    progress_.advance(bytes.size());
  }

  void write_floats(std::span<const float> values) {
    write({reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()});
  }

  // A layer's routed experts are one tensor.
  void write_stack(const TensorSpec& spec, DType type) {
    std::vector<float> scales;
    for (int expert = 0; expert < spec.copies(); ++expert) {
      scales.push_back(type == DType::kNvfp4 ? nvfp4_scale(spec, expert) : 1);
      write_matrix(spec, expert, type, scales.back());
    }
    if (type == DType::kNvfp4) write_floats(scales);
  }

  // Lets go of the source's pages after each band, so that resident memory does not grow with the model.
  static void for_each_band(const TensorSpec& spec, const MatrixView& source,
                            const std::function<void(int first, int rows)>& visit) {
    const int band_rows = std::max(1, kBandValues / spec.cols);
    for (int first = 0; first < spec.rows; first += band_rows) {
      visit(first, std::min(band_rows, spec.rows - first));
      release_pages(source);
    }
  }

  void read_rows(const TensorSpec& spec, const Relayout& relayout, int first, int rows, const RowVisitor& visit) const {
    const auto read_row = [&](int64_t index) {
      std::vector<float> values(spec.cols);
      relayout.read_row(first + static_cast<int>(index), values);
      visit(static_cast<int>(index), values);
    };
    parallel_for(rows, read_row, threads_);
  }

  float largest_storable(std::span<const float> values, const TensorSpec& spec, DType type) const {
    const float limit = type == DType::kF32 || type == DType::kBF16 ? std::numeric_limits<float>::max() : kLargestF16;
    float largest = 0;
    for (const float value : values) {
      if (!(std::abs(value) <= limit)) {
        fail("{}: {} holds the weight {}, which cannot be stored as {}", model_.path, in_gguf(spec.gguf, spec.layer),
             value, dtype_name(type));
      }
      largest = std::max(largest, std::abs(value));
    }
    return largest;
  }

  // With the source's own scale, the quantiser finds the source's values again.
  float nvfp4_scale(const TensorSpec& spec, int expert) const {
    const MatrixView& view = source_matrix(model_, spec, expert);
    if (view.type == DType::kNvfp4 || view.type == DType::kNvfp4Planes) return view.tensor_scale;
    const Relayout relayout(model_, spec, Layout::kGguf, expert);
    std::vector<float> largest(spec.rows);
    for_each_band(spec, view, [&](int first, int rows) {
      read_rows(spec, relayout, first, rows, [&](int row, std::span<float> values) {
        largest[first + row] = largest_storable(values, spec, DType::kNvfp4);
      });
    });
    return nvfp4_tensor_scale(*std::max_element(largest.begin(), largest.end()));
  }

  void write_matrix(const TensorSpec& spec, int expert, DType type, float scale) {
    const Relayout relayout(model_, spec, Layout::kGguf, expert);
    const MatrixView& view = source_matrix(model_, spec, expert);
    const size_t stride = row_bytes(type, spec.cols);
    const bool is_copy = view.type == type && view.tensor_scale == scale && !relayout.moves_values();
    std::vector<uint8_t> band;
    for_each_band(spec, view, [&](int first, int rows) {
      if (is_copy) return write({with_data(slice_rows(view, first, rows), band).data, rows * stride});
      band.resize(rows * stride);
      read_rows(spec, relayout, first, rows, [&](int row, std::span<float> values) {
        largest_storable(values, spec, type);
        if (scale != 1) std::for_each(values.begin(), values.end(), [&](float& value) { value /= scale; });
        quantize_row(type, values, &band[row * stride]);
      });
      write(band);
    });
  }

  const Model& model_;
  TensorWriter writer_;
  ProgressBar progress_;
  int threads_;
};

}  // namespace

GgufMetadata gguf_settings(const Model& model) {
  const ModelDescription& description = model.description;
  const Family& family = *description.family;
  if (family.write_gguf == nullptr) fail<UsageError>("{} models cannot be stored as GGUF", family.name);
  GgufMetadata metadata;
  metadata.set_string("general.architecture", std::string(family.gguf_architecture));
  metadata.set_string("general.name", model.name);
  metadata.set_integer("general.quantization_version", 2);
  GgufKeyWriter header(metadata, family.gguf_architecture);
  header.integer("block_count", description.layers + (description.draft ? 1 : 0));
  if (description.draft) header.integer("nextn_predict_layers", 1);
  header.integer("context_length", description.trained_context);
  header.integer("embedding_length", description.hidden);
  header.integer("vocab_size", description.vocabulary);
  header.real("attention.layer_norm_rms_epsilon", description.norm_epsilon);
  family.write_gguf(description, header);
  write_gguf_pooling(model.pooling, header);
  if (!metadata.contains(header.name("attention.key_length"))) {
    fail("GGUF cannot hold a model with no attention layer over all tokens");
  }
  return metadata;
}

DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec) {
  if (!spec.is_matrix() || spec.use == Use::kRouter) return DType::kF32;
  DType type = recipe.promote && is_promoted(description, spec) ? DType::kQ6_K : recipe.type;
  if (recipe.experts_only && spec.experts == 0) type = DType::kQ8_0;
  // llama.cpp refuses the scale tensor of an NVFP4 embedding.
  if (type == DType::kNvfp4 && spec.use == Use::kEmbedding && !description.tied_embeddings) type = DType::kQ8_0;
  // Its shards would each have a scale of their own.
  if (type == DType::kNvfp4 && spec.use == Use::kTable) type = DType::kQ8_0;
  return fitting_type(type, spec.cols);
}

void write_gguf_model(const Model& model, const GgufMetadata& metadata, const MatrixTypes& type_of,
                      const std::string& path, int threads) {
  const Blueprint blueprint = make_blueprint(model.description, true);
  const std::vector<TensorSpec> specs = tensor_specs(model.description, Layout::kGguf);
  const std::vector<TensorInfo> tensors = gguf_tensors(blueprint, specs, type_of);
  TensorWriter writer = TensorWriter::gguf(path, metadata, tensors);
  int64_t total_bytes = 0;
  for (const TensorInfo& tensor : tensors) total_bytes += tensor.bytes();
  model.source->prepare();
  GgufStream(model, std::move(writer), total_bytes, threads).write_model(blueprint, specs, type_of);
}

}  // namespace lockstep
