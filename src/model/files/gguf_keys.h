#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/field.h"
#include "formats/gguf_metadata.h"

namespace lockstep {

// Notes which keys of a GGUF header were used, so that the rest can be refused. Keys are given without the
// architecture in front, and returned whole.
class GgufKeys {
 public:
  // `metadata` must outlive this.
  GgufKeys(const GgufMetadata& metadata, std::string_view architecture, std::string source);

  std::string name(std::string_view key) const { return prefix_ + std::string(key); }
  std::string read(std::string_view key) { return pass(key, ""); }
  // For a key that is used only if the family reads `config_key`.
  std::string pass(std::string_view key, std::string_view config_key);

  // Adapters, encoders and embedding models share their architecture's name with models that write text.
  void refuse_other_kinds_of_model() const;
  // `config` is what the keys were passed to, once the family has read it.
  void refuse_unknown_keys(const Field& config) const;

 private:
  const GgufMetadata& metadata_;
  std::string prefix_;
  std::string source_;
  std::map<std::string, std::string> config_keys_;
};

}  // namespace lockstep
