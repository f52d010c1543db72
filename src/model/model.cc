#include "model/model.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "model/files/folder.h"
#include "model/files/gguf.h"
#include "model/weights/weights.h"

namespace lockstep {

Model open_model(const std::string& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return open_folder_model(path);
  if (path.ends_with(".json"))
    fail<UsageError>("{} holds no weights: name the model's folder, or give --format for a twin", path);
  if (path.ends_with(".safetensors")) fail<UsageError>("name the folder that holds {} and its config.json", path);
  return open_gguf_model(path);
}

std::string describe_format(std::string_view kind, const ModelWeights& weights) {
  std::map<DType, int64_t> values;
  for (const TensorSpec& spec : weights.specs()) {
    if (spec.is_matrix()) values[weights.matrix(spec.key()).type] += spec.values();
  }
  const auto most =
      std::max_element(values.begin(), values.end(), [](const auto& a, const auto& b) { return a.second < b.second; });
  return fmt::format("{}, {}{}", kind, values.size() > 1 ? "mostly " : "", dtype_name(most->first));
}

}  // namespace lockstep
