#include <bit>
#include <type_traits>

#include "base/error.h"
#include "base/integers.h"
#include "formats/gguf.h"
#include "formats/scalars.h"
#include "formats/untrusted.h"

namespace lockstep {
namespace {

constexpr uint64_t kMaxHeaderBytes = uint64_t{256} << 20;
constexpr uint64_t kMaxKeys = 1 << 16;
constexpr uint64_t kMaxNameBytes = 65535;
constexpr uint64_t kMaxValues = 1 << 23;  // in all arrays together
constexpr int kMaxArrayDepth = 4;
constexpr int64_t kMaxAlignment = 1 << 24;

struct NeedsMoreBytes : std::exception {};

class GgufParser {
 public:
  // `bytes` may be only the start of the file.
  GgufParser(std::span<const uint8_t> bytes, uint64_t file_size, std::string_view file)
      : bytes_(bytes), file_size_(file_size), file_(file) {}

  GgufMetadata read_metadata() {
    read_signature();
    tensor_count_ = read<uint64_t>();
    const uint64_t keys = read_count(kMaxKeys, "keys");
    GgufMetadata metadata;
    for (uint64_t i = 0; i < keys; ++i) {
      const std::string_view key = read_name();
      if (metadata.contains(key)) fail("{} is inconsistent: the key {} appears twice", file_, quote(key));
      metadata.set(key, read_value(key));
    }
    return metadata;
  }

  void read_tensors(const GgufMetadata& metadata, TensorTable& table) {
    check_count(tensor_count_, kMaxTensors, "tensors");
    const int64_t alignment = metadata.find_integer("general.alignment").value_or(kGgufDefaultAlignment);
    if (alignment > kMaxAlignment || alignment <= 0 || !std::has_single_bit(static_cast<uint64_t>(alignment))) {
      fail("{} is inconsistent: general.alignment is {}, not a power of two up to {}", file_, alignment, kMaxAlignment);
    }
    std::vector<ListedTensor> listed;
    for (uint64_t i = 0; i < tensor_count_; ++i) {
      Tensor tensor = read_tensor();
      const auto offset = read<uint64_t>();
      if (offset % alignment != 0) {
        fail("{} is inconsistent: tensor {} is not aligned to {} bytes", file_, quote(tensor.name), alignment);
      }
      const uint64_t bytes = tensor.unsupported_type.empty() ? tensor.bytes() : 0;
      listed.push_back({std::move(tensor), offset, bytes});
    }
    place_tensors(std::move(listed), bytes_, round_up<uint64_t>(position_, alignment), file_size_, file_, table);
  }

 private:
  const uint8_t* take(uint64_t count) {
    if (count > file_size_ - position_) {
      fail("{} is truncated: its header reaches past its end, at {} bytes; download it again", file_, file_size_);
    }
    if (count > kMaxHeaderBytes - position_) fail("{} has a header of more than {} bytes", file_, kMaxHeaderBytes);
    if (count > bytes_.size() - position_) throw NeedsMoreBytes();
    position_ += count;
    return bytes_.data() + position_ - count;
  }

  template <class T>
  T read() {
    return load_unaligned<T>(take(sizeof(T)));
  }

  void check_count(uint64_t count, uint64_t limit, std::string_view what) const {
    if (count > limit) fail("{} is damaged: it claims {} {}, and the limit is {}", file_, count, what, limit);
  }

  uint64_t read_count(uint64_t limit, std::string_view what) {
    const auto count = read<uint64_t>();
    check_count(count, limit, what);
    return count;
  }

  std::string_view read_text(uint64_t length) { return {reinterpret_cast<const char*>(take(length)), length}; }
  std::string_view read_name() { return read_text(read_count(kMaxNameBytes, "bytes for a name")); }

  void read_signature() {
    reject_placeholder(bytes_, file_);
    if (read_text(kGgufMagic.size()) != kGgufMagic) fail("{} is not a GGUF file", file_);
    const auto version = read<uint32_t>();
    if (version != 0 && version % 0x10000 == 0) fail("{} is a big-endian GGUF file, which is not supported", file_);
    if (version != 2 && version != 3) fail("{} has GGUF version {}; only 2 and 3 are supported", file_, version);
  }

  GgufType read_type(std::string_view key) {
    const auto id = read<uint32_t>();
    if (id > static_cast<uint32_t>(GgufType::kF64)) {
      fail("{} is damaged: the key {} has the unknown type {}", file_, quote(key), id);
    }
    return static_cast<GgufType>(id);
  }

  GgufValue read_value(std::string_view key) {
    const GgufType type = read_type(key);
    if (type == GgufType::kArray) return read_array(key, 1);
    GgufValue value{.type = type};
    read_elements(1, value);
    return value;
  }

  GgufValue read_array(std::string_view key, int depth) {
    if (depth > kMaxArrayDepth)
      fail("{}: the key {} nests arrays more than {} deep", file_, quote(key), kMaxArrayDepth);
    GgufValue value{.type = read_type(key), .is_array = true};
    const uint64_t count = read_count(kMaxValues, "values in an array");
    values_ += count;
    check_count(values_, kMaxValues, "values in its arrays");
    if (value.type == GgufType::kArray) {
      for (uint64_t i = 0; i < count; ++i) read_array(key, depth + 1);
    } else {
      read_elements(count, value);
    }
    return value;
  }

  // Lists grow with what is really there, never by what the count claims.
  void read_elements(uint64_t count, GgufValue& value) {
    if (value.type == GgufType::kString) {
      for (uint64_t i = 0; i < count; ++i) value.strings.emplace_back(read_text(read<uint64_t>()));
      return;
    }
    visit_gguf_number(value.type, [&]<class T>(T) {
      const uint8_t* data = take(count * sizeof(T));
      for (uint64_t i = 0; i < count; ++i) {
        if constexpr (std::is_floating_point_v<T>) {
          value.reals.push_back(load_unaligned<T>(data + i * sizeof(T)));
        } else {
          value.integers.push_back(static_cast<int64_t>(load_unaligned<T>(data + i * sizeof(T))));
        }
      }
    });
  }

  Tensor read_tensor() {
    Tensor tensor;
    tensor.name = read_name();
    const auto rank = read<uint32_t>();
    check_count(rank, kMaxTensorRank, "dimensions for a tensor");
    tensor.shape.resize(rank);
    for (auto extent = tensor.shape.rbegin(); extent != tensor.shape.rend(); ++extent) *extent = read<int64_t>();
    const auto type_id = read<uint32_t>();
    if (const std::optional<DType> type = dtype_from_ggml(type_id)) {
      tensor.type = *type;
    } else {
      tensor.unsupported_type = ggml_name(type_id);
    }
    check_shape(tensor, file_);
    return tensor;
  }

  std::span<const uint8_t> bytes_;
  uint64_t file_size_;
  std::string_view file_;
  uint64_t position_ = 0;
  uint64_t tensor_count_ = 0;
  uint64_t values_ = 0;
};

}  // namespace

GgufMetadata parse_gguf(std::span<const uint8_t> bytes, std::string_view file, TensorTable* tensors) {
  GgufParser parser(bytes, bytes.size(), file);
  GgufMetadata metadata = parser.read_metadata();
  if (tensors != nullptr) parser.read_tensors(metadata, *tensors);
  return metadata;
}

std::optional<GgufMetadata> parse_gguf_header(std::span<const uint8_t> start, uint64_t file_size, std::string_view file,
                                              TensorTable& tensors) {
  try {
    GgufParser parser(start, file_size, file);
    GgufMetadata metadata = parser.read_metadata();
    parser.read_tensors(metadata, tensors);
    return metadata;
  } catch (const NeedsMoreBytes&) {
    return std::nullopt;
  }
}

}  // namespace lockstep
