#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "base/field.h"
#include "text/bpe/regex.h"

namespace lockstep {

// What an adapter_config.json says of each module's update.
class PeftConfig {
 public:
  // Refuses, by name, every setting under which PEFT would compute something other than plain LoRA.
  explicit PeftConfig(const std::filesystem::path& path);

  // `module` is such as model.layers.0.self_attn.q_proj.
  int rank(std::string_view module) const { return static_cast<int>(value_for(module, ranks_, rank_)); }
  float scale(std::string_view module) const;

 private:
  struct Override {
    Regex modules;
    double value = 0;
  };

  static std::vector<Override> read_overrides(const Field& patterns, double (*read)(const Field&));
  static double value_for(std::string_view module, const std::vector<Override>& overrides, double usual);

  double rank_ = 0;
  double alpha_ = 0;
  bool is_rank_stabilized_ = false;
  std::vector<Override> ranks_;
  std::vector<Override> alphas_;
};

}  // namespace lockstep
