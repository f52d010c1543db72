#include "hub/listing.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <tuple>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr std::string_view kExtension = ".gguf";

struct GgufModel {
  std::string first_path;
  std::string stem;  // the path without its part number and extension
  int parts = 0;     // 0 if it is not split
  std::string quant;
  std::string title;   // the file's name up to its quant, in lower case
  uint64_t bytes = 0;  // of all parts

  std::string part_path(int part) const { return fmt::format("{}-{:05}-of-{:05}{}", stem, part, parts, kExtension); }
};

// Where a word such as Q4_K_M, IQ4_XS or BF16 starts in a lower-case name.
bool quant_starts_at(std::string_view name, size_t position) {
  if (position > 0 && std::isalnum(static_cast<unsigned char>(name[position - 1])) != 0) return false;
  const std::string_view word = name.substr(position);
  const std::initializer_list<std::string_view> prefixes = {"q", "iq", "tq", "f", "fp", "bf", "mxfp", "nvfp"};
  return std::any_of(prefixes.begin(), prefixes.end(), [word](std::string_view prefix) {
    return word.starts_with(prefix) && word.find_first_of("0123456789") == prefix.size();
  });
}

std::string quant_in(const std::string& stem) {
  const std::string name = to_lower(stem);
  for (size_t start = name.size(); start-- > 0;) {
    if (!quant_starts_at(name, start)) continue;
    const size_t end = std::min(name.find_first_of("-./", start), name.size());
    if (std::string_view(name).substr(0, start).ends_with("-ud-")) start -= 3;  // Unsloth's dynamic recipes
    return stem.substr(start, end - start);
  }
  return "";
}

// Vision projectors and importance matrices are GGUF files too, but not models.
bool is_companion(const std::string& name) {
  const bool is_matrix = name.find("imatrix") != std::string::npos && quant_in(name).empty();
  return is_matrix || name.find("mmproj") != std::string::npos;
}

// Drafters for speculative decoding are named after their method, as in dflash-NAME, NAME-eagle3 or MTP/NAME.
bool names_a_drafter(const std::string& path) {
  const std::string lower = to_lower(path);
  for (size_t start = 0, end = 0; start < lower.size(); start = end + 1) {
    end = std::min(lower.find_first_of("-_./", start), lower.size());
    std::string word = lower.substr(start, end - start);
    // Further in, MTP marks a whole model that kept its draft head.
    if (word == "mtp" && (start == 0 || lower[start - 1] == '/')) return true;
    word.erase(word.find_last_not_of("0123456789") + 1);
    if (word == "dflash" || word == "dspark" || word == "eagle" || word == "draft" || word == "drafter") return true;
  }
  return false;
}

// Whatever its method is called, WORD-NAME or NAME-WORD beside a far larger NAME is an attachment to that model.
bool is_attachment(const GgufModel& file, const std::vector<GgufModel>& models) {
  uint64_t smallest = 0;
  for (const GgufModel& model : models) {
    if (!file.title.ends_with("-" + model.title) && !file.title.starts_with(model.title + "-")) continue;
    smallest = smallest == 0 ? model.bytes : std::min(smallest, model.bytes);
  }
  return file.bytes < smallest / 2;
}

std::vector<GgufModel> without_drafters(const std::vector<GgufModel>& models) {
  std::vector<GgufModel> kept = models;
  std::erase_if(
      kept, [&](const GgufModel& model) { return names_a_drafter(model.first_path) || is_attachment(model, models); });
  return kept.empty() ? models : kept;  // a small model may be published as a drafter, and still run alone
}

std::vector<GgufModel> list_models(const Listing& listing) {
  constexpr size_t kPartSuffixSize = std::string_view("-00001-of-00003").size();
  std::vector<GgufModel> models;
  for (const auto& [path, file] : listing) {
    const std::string name = to_lower(path.substr(path.rfind('/') + 1));
    if (!name.ends_with(kExtension) || is_companion(name)) continue;
    GgufModel model = {path, path.substr(0, path.size() - kExtension.size())};
    const size_t suffix = model.stem.size() - std::min(model.stem.size(), kPartSuffixSize);
    int part = 0;
    if (std::sscanf(model.stem.c_str() + suffix, "-%5d-of-%5d", &part, &model.parts) == 2) {
      if (part != 1) continue;
      model.stem.resize(suffix);
    }
    model.quant = quant_in(model.stem);
    model.title = to_lower(model.stem.substr(model.stem.rfind('/') + 1));
    model.title.resize(std::min(model.title.rfind(to_lower(model.quant)), model.title.size()));
    model.title.erase(model.title.find_last_not_of("-_.") + 1);
    model.bytes = file.size;
    for (int next = 2; next <= model.parts && listing.contains(model.part_path(next)); ++next) {
      model.bytes += listing.at(model.part_path(next)).size;
    }
    models.push_back(std::move(model));
  }
  return models;
}

std::vector<GgufModel> matching(std::vector<GgufModel> models, const std::string& wanted) {
  std::erase_if(models, [lower = to_lower(wanted)](const GgufModel& model) {
    return to_lower(model.quant) != lower && to_lower(model.first_path) != lower;
  });
  return models;
}

// Each model's quant, or its path where the quant does not single it out.
std::vector<std::string> names_of(const std::vector<GgufModel>& models) {
  std::map<std::string, int> uses;
  for (const GgufModel& model : models) ++uses[to_lower(model.quant)];
  std::vector<std::string> names;
  names.reserve(models.size());
  for (const GgufModel& model : models) {
    names.push_back(!model.quant.empty() && uses[to_lower(model.quant)] == 1 ? model.quant : model.first_path);
  }
  return names;
}

GgufModel choose(const std::vector<GgufModel>& files, const HubReference& reference) {
  for (const GgufModel& file : files) {
    if (file.first_path == reference.quant) return file;
  }
  const std::vector<GgufModel> models = without_drafters(files);
  const std::vector<std::string> names = names_of(models);
  if (reference.quant.empty()) {
    if (models.size() == 1) return models[0];
    for (const char* usual : {"Q4_K_M", "UD-Q4_K_M", "Q4_0", "Q8_0"}) {
      if (const auto found = matching(models, usual); found.size() == 1) return found[0];
    }
    fail("{} has several models; add one of these after a colon: {}", reference.repository, join(names, ", "));
  }
  const std::vector<GgufModel> found = matching(models, reference.quant);
  if (found.empty()) {
    fail("{} has no quant '{}'{}; it has {}", reference.repository, reference.quant,
         did_you_mean(reference.quant, names), join(names, ", "));
  }
  if (found.size() > 1) {
    fail("{} has several {} models; put one of these after the colon: {}", reference.repository, reference.quant,
         join(names_of(found), ", "));
  }
  return found[0];
}

int bits_in(const std::string& quant) {
  const size_t digits = quant.find_first_of("0123456789");
  int bits = 16;
  if (digits != std::string::npos) std::from_chars(&quant[digits], quant.data() + quant.size(), bits);
  return bits;
}

}  // namespace

std::vector<std::string> gguf_names(const Listing& listing) { return names_of(without_drafters(list_models(listing))); }

std::vector<std::string> choose_gguf(const Listing& listing, const HubReference& reference) {
  const std::vector<GgufModel> models = list_models(listing);
  if (models.empty() && reference.quant.empty()) {
    fail("{} holds neither GGUF files nor a config.json with safetensors weights", reference.repository);
  }
  if (models.empty()) fail("{} holds no GGUF files; leave out :{}", reference.repository, reference.quant);
  const GgufModel model = choose(models, reference);
  std::vector<std::string> paths = {model.first_path};
  for (int part = 2; part <= model.parts; ++part) paths.push_back(model.part_path(part));
  return paths;
}

std::string choose_draft_head(const Listing& listing, const std::string& model) {
  std::vector<GgufModel> files = list_models(listing);
  const auto found = std::ranges::find(files, model, &GgufModel::first_path);
  if (found == files.end()) return "";
  const GgufModel trunk = *found;
  std::erase_if(files, [&](const GgufModel& file) { return file.title != "mtp-" + trunk.title || file.parts > 0; });
  const auto distance = [&](const GgufModel& head) {
    return std::tuple(to_lower(head.quant) != to_lower(trunk.quant),
                      std::abs(bits_in(head.quant) - bits_in(trunk.quant)), head.bytes);
  };
  return files.empty() ? "" : std::ranges::min(files, {}, distance).first_path;
}

std::string choose_mmproj(const Listing& listing) {
  constexpr std::array<std::string_view, 3> kBest = {"bf16", "f16", "f32"};
  std::vector<std::pair<int64_t, std::string>> ranked;
  for (const auto& [path, file] : listing) {
    const std::string name = to_lower(path);
    const bool is_mmproj = name.ends_with(kExtension) && name.find("mmproj") != std::string::npos;
    if (!is_mmproj || name.find('/') != std::string::npos) continue;
    ranked.emplace_back(std::ranges::find(kBest, quant_in(name)) - kBest.begin(), path);
  }
  return ranked.empty() ? "" : std::ranges::min(ranked).second;
}

}  // namespace lockstep
