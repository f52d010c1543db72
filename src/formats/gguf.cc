#include "formats/gguf.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

// A file name of the form STEM-00002-of-00003.gguf.
struct SplitName {
  std::string stem;
  int count = 0;

  std::string of_part(int part) const { return fmt::format("{}-{:05}-of-{:05}.gguf", stem, part, count); }
};

std::optional<SplitName> parse_split_name(const std::string& name) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  if (name.size() < kPattern.size()) return std::nullopt;
  const size_t stem_size = name.size() - kPattern.size();
  const auto fits = [](char wanted, char got) { return wanted == '#' ? got >= '0' && got <= '9' : got == wanted; };
  if (!std::equal(kPattern.begin(), kPattern.end(), &name[stem_size], fits)) return std::nullopt;
  return SplitName{name.substr(0, stem_size), std::stoi(name.substr(stem_size + 10, 5))};
}

GgufMetadata read_own_metadata(const std::filesystem::path& path) {
  return parse_gguf(MappedFile(path).bytes(), path.string(), nullptr);
}

int64_t part_count(const GgufMetadata& metadata) { return metadata.find_integer("split.count").value_or(1); }
int64_t part_index(const GgufMetadata& metadata) { return metadata.find_integer("split.no").value_or(0); }

// The path of part `index`, from 0, of the split model that `given` belongs to.
std::filesystem::path find_part(const std::filesystem::path& given, int64_t index, int64_t count) {
  const std::optional<SplitName> name = parse_split_name(given.filename().string());
  if (!name || name->count != count) {
    fail("{} is one of {} parts, so its name should end like -00001-of-{:05}.gguf; the others are found by that name",
         given.string(), count, count);
  }
  std::filesystem::path path = given.parent_path() / name->of_part(static_cast<int>(index) + 1);
  if (!std::filesystem::exists(path)) fail("part {} of {} is missing: {}", index + 1, count, path.string());
  return path;
}

GgufMetadata add_part(const std::filesystem::path& path, GgufFile& model) {
  const auto& mapping = model.mappings.emplace_back(std::make_shared<MappedFile>(path));
  model.paths.push_back(path);
  return parse_gguf(mapping->bytes(), path.string(), &model.tensors);
}

GgufFile open_parts(const std::filesystem::path& given, int64_t count) {
  GgufFile model;
  for (int64_t index = 0; index < count; ++index) {
    const std::filesystem::path path = find_part(given, index, count);
    GgufMetadata metadata = add_part(path, model);
    if (part_index(metadata) != index || part_count(metadata) != count) {
      fail("{} is inconsistent: it is named part {} of {}, but its header says otherwise", path.string(), index + 1,
           count);
    }
    if (index == 0) model.metadata = std::move(metadata);
  }
  const int64_t found = std::ssize(model.tensors.all());
  const int64_t expected = model.metadata.find_integer("split.tensors.count").value_or(found);
  if (found != expected) {
    fail("{} is inconsistent: its parts hold {} tensors, not {}", model.paths.front().string(), found, expected);
  }
  return model;
}

}  // namespace

GgufFile open_gguf(const std::filesystem::path& path) {
  GgufFile model;
  model.metadata = add_part(path, model);
  if (const int64_t count = part_count(model.metadata); count > 1) model = open_parts(path, count);
  model.tensors.mark_file_backed();
  return model;
}

GgufMetadata read_gguf_metadata(const std::filesystem::path& path) {
  GgufMetadata metadata = read_own_metadata(path);
  if (part_count(metadata) <= 1 || part_index(metadata) == 0) return metadata;
  return read_own_metadata(find_part(path, 0, part_count(metadata)));
}

}  // namespace lockstep
