#include "model/weights/weights.h"

#include <span>
#include <utility>

#include "base/error.h"

namespace lockstep {

std::string TensorSpec::in_folder(std::string_view within, int expert) const {
  if (within.starts_with('/')) return std::string(within.substr(1));
  return prefix + fmt::format(fmt::runtime(within), expert);
}

std::string in_gguf(std::string_view name, int layer) {
  if (name.starts_with('/')) return std::string(name.substr(1));
  return layer == kNoLayer ? std::string(name) : fmt::format("blk.{}.{}", layer, name);
}

ModelWeights::ModelWeights(std::vector<TensorSpec> specs, WeightSource& source) : specs_(std::move(specs)) {
  for (const TensorSpec& spec : specs_) {
    if (!spec.is_matrix()) {
      vectors_.emplace(spec.key(), source.vector(spec));
      vector_types_.emplace(spec.key(), source.vector_type(spec));
      continue;
    }
    std::vector<MatrixView>& views = matrices_[spec.key()];
    for (int expert = 0; expert < spec.copies(); ++expert) {
      views.push_back(source.matrix(spec, expert));
      const auto storage = [](const MatrixView& view) { return std::pair(view.type, view.column_order != nullptr); };
      if (storage(views.back()) != storage(views.front())) {
        fail("expert {} of layer {} is stored in another type than expert 0", expert, spec.layer);
      }
    }
  }
}

std::vector<float> ModelWeights::floats(const std::vector<TensorKey>& keys) const {
  std::vector<float> values;
  for (const TensorKey& key : keys) {
    if (!has_matrix(key)) {
      values.insert(values.end(), vector(key).begin(), vector(key).end());
      continue;
    }
    const MatrixView& view = matrix(key);
    for (int row = 0; row < view.rows; ++row) {
      values.resize(values.size() + view.cols);
      dequantize_row(view, row, std::span(values).last(view.cols));
    }
    release_pages(view);
  }
  return values;
}

}  // namespace lockstep
