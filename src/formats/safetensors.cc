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

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit, which we apply to an index too
constexpr int kMaxHeaderNesting = 8;
constexpr size_t kMaxShards = 4096;
constexpr std::string_view kIndexName = "model.safetensors.index.json";
constexpr std::string_view kSingleName = "model.safetensors";

std::string_view header_text(std::span<const uint8_t> bytes, std::string_view file) {
  reject_placeholder(bytes, file);
  if (bytes.size() <= 8) fail("{} is truncated: it has only {} bytes; download it again", file, bytes.size());
  if (bytes[8] != '{') fail("{} is not a safetensors file", file);
  const auto length = load_unaligned<uint64_t>(bytes.data());
  if (length > kMaxHeaderBytes) {
    fail("{} is damaged: it claims a header of {} bytes, and the limit is {}", file, length, kMaxHeaderBytes);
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

Tensor describe_tensor(const std::string& name, const Json& entry, std::string_view file) {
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
  return tensor;
}

DataRange locate_tensor(const Tensor& tensor, const Json& entry, std::string_view file) {
  const std::vector<int64_t> offsets = sizes_in(entry, "data_offsets", tensor.name, file);
  if (offsets.size() != 2 || offsets[1] < offsets[0]) {
    fail("{} is damaged: the data_offsets of tensor {} are not a start and an end", file, quote(tensor.name));
  }
  const int64_t bytes = offsets[1] - offsets[0];
  if (tensor.unsupported_type.empty() && bytes != tensor.bytes()) {
    fail("{} is inconsistent: tensor {} has {} bytes, but its shape and type need {}", file, quote(tensor.name), bytes,
         tensor.bytes());
  }
  return {tensor.name, static_cast<uint64_t>(offsets[0]), static_cast<uint64_t>(bytes)};
}

void add_file(const std::filesystem::path& path, SafetensorsFiles& model) {
  const auto& mapping = model.mappings.emplace_back(std::make_shared<MappedFile>(path));
  model.paths.push_back(path);
  parse_safetensors(mapping->bytes(), path.string(), model.tensors);
}

// Each shard's name, with the tensors that the index places in it.
std::map<std::string, std::vector<std::string>> read_index(const std::filesystem::path& path) {
  const std::string file = path.string();
  if (MappedFile(path).size() > kMaxHeaderBytes) fail("{} is larger than {} bytes", file, kMaxHeaderBytes);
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

void add_shards(const std::filesystem::path& folder, SafetensorsFiles& model) {
  for (const auto& [name, tensors] : read_index(folder / kIndexName)) {
    const std::filesystem::path path = folder / name;
    if (std::error_code error; !std::filesystem::exists(path, error)) {
      fail("{} is missing; {} lists it", path.string(), kIndexName);
    }
    add_file(path, model);
    for (const std::string& tensor : tensors) {
      if (!model.tensors.contains(tensor)) {
        fail("{} lacks tensor {}, which {} places there", path.string(), quote(tensor), kIndexName);
      }
    }
  }
}

}  // namespace

void parse_safetensors(std::span<const uint8_t> bytes, std::string_view file, TensorTable& tensors) {
  const std::string_view text = header_text(bytes, file);
  const Json header = parse_json(text, fmt::format("the header of {}", file), kMaxHeaderNesting);
  std::vector<Tensor> described;
  std::vector<DataRange> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    ranges.push_back(locate_tensor(described.emplace_back(describe_tensor(name, entry, file)), entry, file));
  }
  const size_t data_start = 8 + text.size();
  check_ranges(ranges, data_start, bytes.size(), file);
  for (size_t i = 0; i < described.size(); ++i) {
    described[i].data = bytes.data() + data_start + ranges[i].offset;
    tensors.add(std::move(described[i]), file);
  }
}

SafetensorsFiles open_safetensors(const std::filesystem::path& path) {
  SafetensorsFiles model;
  if (!std::filesystem::is_directory(path)) {
    add_file(path, model);
  } else if (std::filesystem::exists(path / kSingleName)) {  // transformers also prefers it to an index
    add_file(path / kSingleName, model);
  } else if (std::filesystem::exists(path / kIndexName)) {
    add_shards(path, model);
  } else {
    fail("{} has neither {} nor {}", path.string(), kSingleName, kIndexName);
  }
  model.tensors.mark_file_backed();
  return model;
}

}  // namespace lockstep
