#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/field.h"
#include "model/description.h"

namespace lockstep {

class GgufKeyReader;
class GgufKeyWriter;

// A family's own name for the tensor whose TensorKind has `name`. An empty one stays as usual.
struct TensorName {
  std::string_view name;
  std::string_view safetensors;
  std::string_view gguf;
};

// Reads a folder's tensor of 64-bit integers, named as in a text-only save. It gives none if the folder lacks it.
using FolderIntegers = std::function<std::vector<int64_t>(const std::string& name)>;

// All that sets one architecture apart.
struct Family {
  std::string_view name;
  std::string_view model_type;          // in config.json, less any "_text"
  std::string_view transformers_class;  // of the text model
  ModelDescription (*describe)(const Field& config);

  std::string_view gguf_architecture;
  std::string_view other_gguf_architecture;  // a second name that published files have
  // Translates the header's own keys into those that `describe` reads. Null where no file is read as this family.
  void (*read_gguf)(GgufKeyReader& header) = nullptr;
  // Null where GGUF cannot hold the family.
  void (*write_gguf)(const ModelDescription& model, GgufKeyWriter& header) = nullptr;

  std::span<const TensorName> names;
  void (*adjust)(TensorSpec& spec) = nullptr;  // for tensors that its files shape or encode in their own way
  // For a twin of the first `layers`: takes the others out of the settings that name layers by number.
  void (*cut_config)(const Field& whole, int layers, Json& cut) = nullptr;
  // For settings that a folder holds as tensors.
  void (*fit_to_folder)(const FolderIntegers& integers, ModelDescription& model) = nullptr;
  std::string_view text_model_type;  // of its `text_config`, where that names another family
};

// A family's file defines one of these, and nothing else need name it.
struct RegisterFamily : Family {
  explicit RegisterFamily(const Family& family);
};

// `source` is the file's name, for the Error about an unknown architecture.
const Family& gguf_family(std::string_view architecture, std::string_view source);
const Family& config_family(const Field& config);

// In the safetensors layout, and with whichever optional parts the config promises. Keys that the family neither reads
// nor ignores are left for the caller to refuse.
ModelDescription describe_model(const Field& config);

// Limits on what a file may claim. They keep every width within an int.
inline constexpr int kMaxLayers = 512;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadSize = 1024;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxContext = 1 << 24;

}  // namespace lockstep
