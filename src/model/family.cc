#include "model/family.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/strings.h"

namespace lockstep {
namespace {

std::vector<const Family*>& families() {
  static std::vector<const Family*> registered;
  return registered;
}

template <class Spelling>
const Family& find_family(Spelling spelling, std::string_view wanted, std::string_view source) {
  std::vector<std::string> known;
  for (const Family* family : families()) {
    if (spelling(*family).empty()) continue;
    if (spelling(*family) == wanted) return *family;
    known.emplace_back(spelling(*family));
  }
  std::ranges::sort(known);
  fail("{}: the architecture \"{}\" is not supported; these are: {}", source, wanted, join(known, ", "));
}

}  // namespace

RegisterFamily::RegisterFamily(const Family& family) : Family(family) { families().push_back(this); }

const Family& gguf_family(std::string_view architecture, std::string_view source) {
  const auto readable = [&](const Family& family) {
    if (!architecture.empty() && architecture == family.other_gguf_architecture) return architecture;
    return family.read_gguf != nullptr ? family.gguf_architecture : "";
  };
  return find_family(readable, architecture, source);
}

const Family& config_family(const Field& config) {
  std::string type = config["model_type"].string();
  if (type.ends_with("_text")) type.erase(type.rfind('_'));
  return find_family([](const Family& family) { return family.model_type; }, type, config.source());
}

ModelDescription describe_model(const Field& config) {
  const Family& family = config_family(config);
  ModelDescription description = family.describe(config);
  description.family = &family;
  return description;
}

}  // namespace lockstep
