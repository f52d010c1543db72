#include "model/rope.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Rounded at the same points as in transformers.
float plain_frequency(float base, int pair, int rotary_size) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rotary_size);
  return 1 / static_cast<float>(std::pow(double{base}, double{exponent}));
}

// The divisor that slows a frequency by `factor` in the given share and keeps it in the rest.
double blended_divisor(double slowed_share, double factor) {
  const double share = std::clamp(slowed_share, 0.0, 1.0);
  return 1 / (share / factor + 1 - share);
}

// As in transformers, a value at the top of the config wins.
int original_context(const Field& config, const Field& settings) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return config[kKey].count(INT_MAX, settings[kKey].count(INT_MAX, config["max_position_embeddings"].integer_or(0)));
}

std::vector<float> llama3_divisors(const Field& config, const Field& settings, float base, int rotary_size) {
  const double slow = settings["low_freq_factor"].positive();
  const double fast = settings["high_freq_factor"].positive();
  if (fast <= slow) settings["high_freq_factor"].refuse("must exceed \"low_freq_factor\"");
  const int context = original_context(config, settings);
  std::vector<float> divisors;
  for (int pair = 0; pair < rotary_size / 2; ++pair) {
    const double turns = context * double{plain_frequency(base, pair, rotary_size)} / kTurn;
    divisors.push_back(
        static_cast<float>(blended_divisor((fast - turns) / (fast - slow), settings["factor"].positive())));
  }
  return divisors;
}

double yarn_divisor(const YarnScaling& yarn, float base, int pair, int rotary_size) {
  const auto pair_with = [&](double turns) {
    return rotary_size * std::log(yarn.original_context / (turns * kTurn)) / (2 * std::log(double{base}));
  };
  const double fast = pair_with(yarn.fast_turns);
  const double slow = pair_with(yarn.slow_turns);
  const double first = std::max(yarn.truncates ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn.truncates ? std::ceil(slow) : slow, rotary_size - 1.0);
  return blended_divisor((pair - first) / std::max(last - first, 1e-3), yarn.factor);
}

YarnScaling describe_yarn(const Field& config, const Field& settings) {
  if (settings.has("mscale_all_dim")) config.refuse("YaRN with \"mscale_all_dim\" is not supported");
  settings["extrapolation_factor"].expect("1");
  // transformers reads "attention_factor", never "attn_factor", and "mscale" only beside "mscale_all_dim".
  settings.ignore({"attn_factor", "mscale", "finetuned"});
  return {.factor = static_cast<float>(settings["factor"].positive()),
          .original_context = original_context(config, settings),
          .slow_turns = static_cast<float>(settings["beta_slow"].positive(1)),
          .fast_turns = static_cast<float>(settings["beta_fast"].positive(32)),
          .truncates = settings["truncate"].boolean_or(true)};
}

}  // namespace

float default_yarn_scale(float factor) { return static_cast<float>(1 + 0.1 * std::log(std::max(double{factor}, 1.0))); }

RopeDescription describe_rope(const Field& config, double rotary_share, AttentionShape& shape) {
  const Field parameters = config["rope_parameters"];
  const Field scaling = config["rope_scaling"];
  if (scaling.members().empty()) return describe_rope(config, parameters, rotary_share, shape);
  parameters.ignore({"*"});  // replaced, as in transformers
  return describe_rope(config, scaling, rotary_share, shape);
}

RopeDescription describe_rope(const Field& config, const Field& settings, double rotary_share, AttentionShape& shape) {
  // For text, the positions along M-RoPE's three axes are equal. The original context alone scales nothing.
  settings.ignore({"mrope_section", "mrope_interleaved", "original_max_position_embeddings"});
  config.ignore({"original_max_position_embeddings"});
  // Old files keep these at the top, and users add rope_scaling beside a new file's rope_parameters.
  const auto setting = [&](std::string_view key, double fallback) {
    return settings[key].positive(config["rope_parameters"][key].positive(config[key].positive(fallback)));
  };
  const double share = setting("partial_rotary_factor", rotary_share);
  const std::string type = settings["rope_type"].string_or(settings["type"].string_or("default"));
  const int turned = static_cast<int>(shape.head_size * std::min(share, 2.0) + 1e-6);
  shape.rotary_size = type == "proportional" ? shape.head_size : turned;
  if (shape.rotary_size < 2 || shape.rotary_size > shape.head_size || shape.rotary_size % 2 != 0) {
    config.refuse("RoPE cannot turn {} of a head's {} dimensions", shape.rotary_size, shape.head_size);
  }
  RopeDescription rope{.base = static_cast<float>(setting("rope_theta", 10000))};
  if (rope.base <= 1) config.refuse("\"rope_theta\" must exceed 1");

  if (type == "proportional") {
    // The whole head is paired, but only its fastest pairs turn.
    rope.linear_factor = static_cast<float>(settings["factor"].positive(1));
    rope.divisors.assign(turned / 2, 1);
    rope.divisors.resize(shape.rotary_size / 2, kUnturned);
  } else if (type == "linear") {
    rope.linear_factor = static_cast<float>(settings["factor"].positive());
  } else if (type == "llama3") {
    rope.divisors = llama3_divisors(config, settings, rope.base, shape.rotary_size);
  } else if (type == "yarn") {
    rope.yarn = describe_yarn(config, settings);
    shape.rotary_scale =
        static_cast<float>(settings["attention_factor"].positive(default_yarn_scale(rope.yarn->factor)));
  } else if (type == "default") {
    settings["factor"].expect("1");
  } else {
    config.refuse("the RoPE type \"{}\" is not supported; default, linear, llama3, yarn and proportional are", type);
  }
  return rope;
}

std::vector<float> rope_frequencies(const RopeDescription& rope, int rotary_size) {
  std::vector<float> frequencies;
  for (int pair = 0; pair < rotary_size / 2; ++pair) {
    double divisor = rope.linear_factor;
    if (pair < std::ssize(rope.divisors)) divisor *= rope.divisors[pair] < kUnturned ? rope.divisors[pair] : INFINITY;
    if (rope.yarn) divisor *= yarn_divisor(*rope.yarn, rope.base, pair, rotary_size);
    frequencies.push_back(static_cast<float>(plain_frequency(rope.base, pair, rotary_size) / divisor));
  }
  return frequencies;
}

}  // namespace lockstep
