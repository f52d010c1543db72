#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.h"
#include "model/description.h"
#include "model/pooling.h"
#include "model/sampling_options.h"

namespace lockstep {

class Field;
class ModelWeights;
struct Tower;
class WeightSource;

// What the model's publisher recommends; unset where the files are silent.
struct GenerationDefaults {
  SamplingOverrides sampling;
  std::optional<int> max_tokens;
  std::vector<TokenId> suppressed_tokens;
  std::vector<std::vector<TokenId>> bad_words;  // runs of two or more tokens that a reply never completes
  // From the configs or the GGUF metadata. Add the tokenizer's end-of-turn tokens, which those often leave out.
  std::vector<TokenId> stop_tokens;
};

// A model of a config's shapes with random weights.
struct TwinOptions {
  std::string format;  // one of twin_formats()
  int layers = 0;      // keeps only the first layers; 0 keeps all
  uint64_t seed = 0;
};

struct TowerOptions {
  bool images = true;  // false leaves the vision tower out
  std::string mmproj;  // the GGUF file that holds it; empty looks beside the model
  int max_tokens = 0;  // for one image; 0 is the model's own number, up to kUsualImageTokens
};

// An opened model. Opening reads headers and small tensors; a back end reads the matrices when it loads them.
struct Model {
  std::string path;  // the GGUF file or folder that also holds the tokenizer; empty for a twin
  std::string name;
  std::string format;  // for people, such as "GGUF, mostly Q4_K"
  ModelDescription description;
  GenerationDefaults generation;
  Pooling pooling;
  std::shared_ptr<const Field> config;   // for a GGUF file, its metadata under the keys of a config.json
  std::shared_ptr<WeightSource> source;  // owns the memory that `weights` points into
  std::shared_ptr<const ModelWeights> weights;
  std::shared_ptr<const Tower> tower;  // its vision tower, once add_tower has found one
  std::string tower_obstacle;          // for users: why it has none

  bool is_twin() const { return path.empty(); }
};

// `path` is a GGUF file or a Hugging Face folder.
Model open_model(const std::string& path);
// "KIND, mostly TYPE"
std::string describe_format(std::string_view kind, const ModelWeights& weights);
// `config_path` is a config.json. The weights are generated when a back end first loads them.
Model open_twin(const std::string& config_path, const TwinOptions& options);

}  // namespace lockstep
