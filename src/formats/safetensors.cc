#include "formats/safetensors.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "formats/scalars.h"
#include "formats/untrusted.h"

namespace lockstep {
namespace {

constexpr int kMaxHeaderNesting = 8;
constexpr size_t kMaxShards = 4096;
constexpr std::string_view kIndexName = "model.safetensors.index.json";
constexpr std::string_view kSingleName = "model.safetensors";

std::string_view header_text(std::span<const uint8_t> bytes, std::string_view file) {
  reject_placeholder(bytes, file);
  if (bytes.size() <= 8) fail("{} is truncated: it has only {} bytes; download it again", file, bytes.size());
  if (bytes[8] != '{') fail("{} is not a safetensors file", file);
  const auto length = load_unaligned<uint64_t>(bytes.data());
  if (length > kMaxSafetensorsHeaderBytes) {
    fail("{} is damaged: it claims a header of {} bytes, and the limit is {}", file, length,
         kMaxSafetensorsHeaderBytes);
  }
  if (length > bytes.size() - 8) {
    fail("{} is truncated: its header reaches past its end, at {} bytes; download it again", file, bytes.size());
  }
  return {reinterpret_cast<const char*>(bytes.data()) + 8, length};
}

std::vector<int64_t> sizes_in(const Json& entry, const char* key, const std::string& name, std::string_view file) {
  const auto is_size = [](const Json& item) { return item.is_number_integer() && item.get<int64_t>() >= 0; };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    fail("{} is damaged: the {} of tensor {} is not a list of sizes", file, key, quote(name));
  }
  return list->get<std::vector<int64_t>>();
}

ListedTensor read_entry(const std::string& name, const Json& entry, std::string_view file) {
  const auto stored = entry.find("dtype");
  if (stored == entry.end() || !stored->is_string()) fail("{} is damaged: tensor {} has no dtype", file, quote(name));
  Tensor tensor;
  tensor.name = name;
  tensor.shape = sizes_in(entry, "shape", name, file);
  if (const std::optional<DType> type = dtype_from_safetensors(stored->get<std::string>())) {
    tensor.type = *type;
  } else {
    tensor.unsupported_type = quote(stored->get<std::string>());
  }
  check_shape(tensor, file);

  const std::vector<int64_t> offsets = sizes_in(entry, "data_offsets", name, file);
  if (offsets.size() != 2 || offsets[1] < offsets[0]) {
    fail("{} is damaged: the data_offsets of tensor {} are not a start and an end", file, quote(name));
  }
  const int64_t bytes = offsets[1] - offsets[0];
  if (tensor.unsupported_type.empty() && bytes != tensor.bytes()) {
    fail("{} is inconsistent: tensor {} has {} bytes, but its shape and type need {}", file, quote(name), bytes,
         tensor.bytes());
  }
  return {std::move(tensor), static_cast<uint64_t>(offsets[0]), static_cast<uint64_t>(bytes)};
}

// Each shard's name, with the tensors that the index places in it.
std::map<std::string, std::vector<std::string>> read_index(const std::filesystem::path& path) {
  const std::string file = path.string();
  if (MappedFile(path).size() > kMaxSafetensorsHeaderBytes)
    fail("{} is larger than {} bytes", file, kMaxSafetensorsHeaderBytes);
  const Json index = read_json_file(path);
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty()) fail("{} has no weight_map", file);
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, shard] : weight_map->items()) {
    if (!shard.is_string()) fail("{} names no file for tensor {}", file, quote(tensor));
    const auto& name = shard.get_ref<const std::string&>();
    if (!stays_inside_folder(name)) fail("{} names a file outside its folder: {}", file, quote(name));
    shards[name].push_back(tensor);
    if (shards.size() > kMaxShards) fail("{} names more than {} files", file, kMaxShards);
  }
  return shards;
}

TensorTable open_shards(const std::filesystem::path& folder) {
  TensorTable table;
  for (const auto& [name, tensors] : read_index(folder / kIndexName)) {
    const std::filesystem::path path = folder / name;
    if (std::error_code error; !std::filesystem::exists(path, error)) {
      fail("{} is missing; {} lists it", path.string(), kIndexName);
    }
    parse_safetensors(table.map_file(path), path.string(), table);
    for (const std::string& tensor : tensors) {
      if (!table.contains(tensor)) {
        fail("{} lacks tensor {}, which {} places there", path.string(), quote(tensor), kIndexName);
      }
    }
  }
  return table;
}

}  // namespace

void parse_safetensors(std::span<const uint8_t> bytes, std::string_view file, TensorTable& tensors) {
  const std::string_view text = header_text(bytes, file);
  const Json header = parse_json(text, fmt::format("the header of {}", file), kMaxHeaderNesting);
  std::vector<ListedTensor> listed;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") listed.push_back(read_entry(name, entry, file));
  }
  place_tensors(std::move(listed), bytes, 8 + text.size(), bytes.size(), file, tensors);
}

TensorTable open_safetensors(const std::filesystem::path& path) {
  const bool is_folder = std::filesystem::is_directory(path);
  const std::filesystem::path single = is_folder ? path / kSingleName : path;
  if (is_folder && !std::filesystem::exists(single)) {  // transformers also prefers it to an index
    if (!std::filesystem::exists(path / kIndexName))
      fail("{} has neither {} nor {}", path.string(), kSingleName, kIndexName);
    return open_shards(path);
  }
  TensorTable table;
  parse_safetensors(table.map_file(single), single.string(), table);
  return table;
}

}  // namespace lockstep
