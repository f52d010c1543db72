// The keys of a GGUF header that lie under its architecture's name. They are given here without that name.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf_metadata.h"
#include "model/rope.h"

namespace lockstep {

// Translates them into a config.json, so that a family describes itself once, and notes which were used.
class GgufKeyReader {
 public:
  // Refuses adapters, encoders and embedding models, which share their architecture's name with models that write text.
  GgufKeyReader(const GgufMetadata& header, std::string_view architecture, std::string source);

  // Returns the whole key.
  std::string use(std::string_view key) { return *used_.insert(name(key)).first; }
  std::optional<double> real(std::string_view key) { return metadata.find_real(use(key)); }
  void pass_integer(std::string_view key, const char* config_key, bool is_required = false);
  // As `rope_parameters`.
  Json rope(double head_size);

  [[noreturn]] void refuse(std::string_view key, std::string_view problem) const;
  void refuse_unused_keys() const;

  const GgufMetadata& metadata;
  Json config;

 private:
  std::string name(std::string_view key) const { return prefix_ + std::string(key); }
  double yarn_scale(float usual);

  std::string prefix_;
  std::string source_;
  std::set<std::string> used_;
};

class GgufKeyWriter {
 public:
  GgufKeyWriter(GgufMetadata& header, std::string_view architecture)
      : metadata(header), prefix_(std::string(architecture) + ".") {}

  std::string name(std::string_view key) const { return prefix_ + std::string(key); }
  void integer(std::string_view key, int64_t value) { metadata.set_integer(name(key), value); }
  void real(std::string_view key, double value) { metadata.set_real(name(key), value); }
  void integers(std::string_view key, const std::vector<int64_t>& values, GgufType type = GgufType::kI32) {
    metadata.set_integers(name(key), values, type);
  }
  void rope(const RopeDescription& rope, const AttentionShape& shape);
  // For a setting of config.json that has no key.
  [[noreturn]] static void refuse(std::string_view setting);

  GgufMetadata& metadata;

 private:
  std::string prefix_;
};

}  // namespace lockstep
