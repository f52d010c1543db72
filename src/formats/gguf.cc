#include "formats/gguf.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

GgufMetadata read_own_metadata(const std::filesystem::path& path) {
  return parse_gguf(MappedFile(path).bytes(), path.string(), nullptr);
}

int64_t part_count(const GgufMetadata& metadata) { return metadata.find_integer("split.count").value_or(1); }
int64_t part_index(const GgufMetadata& metadata) { return metadata.find_integer("split.no").value_or(0); }

// The path of part `index`, from 0, of the split model that `given` belongs to: STEM-00002-of-00003.gguf.
std::filesystem::path find_part(const std::filesystem::path& given, int64_t index, int64_t count) {
  constexpr size_t kDigits = 5;
  std::string name = given.filename();
  const std::string ending = fmt::format("-of-{:05}.gguf", count);
  const size_t number = name.size() - std::min(name.size(), kDigits + ending.size());
  if (!name.ends_with(ending) || number == 0 || name[number - 1] != '-' ||
      name.find_first_not_of("0123456789", number) != number + kDigits) {
    fail("{} is one of {} parts, so its name should end like -00001-of-{:05}.gguf; the others are found by that name",
         given.string(), count, count);
  }
  std::filesystem::path path = given.parent_path() / name.replace(number, kDigits, fmt::format("{:05}", index + 1));
  if (!std::filesystem::exists(path)) fail("part {} of {} is missing: {}", index + 1, count, path.string());
  return path;
}

GgufFile open_parts(const std::filesystem::path& given, int64_t count) {
  GgufFile model;
  for (int64_t index = 0; index < count; ++index) {
    const std::filesystem::path path = find_part(given, index, count);
    GgufMetadata metadata = parse_gguf(model.tensors.map_file(path), path.string(), &model.tensors);
    if (part_index(metadata) != index || part_count(metadata) != count) {
      fail("{} is inconsistent: it is named part {} of {}, but its header says otherwise", path.string(), index + 1,
           count);
    }
    if (index == 0) model.metadata = std::move(metadata);
  }
  const int64_t found = std::ssize(model.tensors.all());
  const int64_t expected = model.metadata.find_integer("split.tensors.count").value_or(found);
  if (found != expected) {
    fail("{} is inconsistent: its parts hold {} tensors, not {}", find_part(given, 0, count).string(), found, expected);
  }
  return model;
}

}  // namespace

GgufFile open_gguf(const std::filesystem::path& path) {
  GgufFile model;
  model.metadata = parse_gguf(model.tensors.map_file(path), path.string(), &model.tensors);
  if (part_count(model.metadata) > 1) return open_parts(path, part_count(model.metadata));
  return model;
}

GgufMetadata read_gguf_metadata(const std::filesystem::path& path) {
  GgufMetadata metadata = read_own_metadata(path);
  if (part_count(metadata) <= 1 || part_index(metadata) == 0) return metadata;
  return read_own_metadata(find_part(path, 0, part_count(metadata)));
}

}  // namespace lockstep
