#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr int64_t kGgufDefaultAlignment = 32;

// The numbers are the file format's.
enum class GgufType : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

// Calls `visitor` with a zero of the C++ type that stores `type`, unless it is kString or kArray.
template <class Visitor>
void visit_gguf_number(GgufType type, Visitor&& visitor) {
  switch (type) {
    case GgufType::kI8:
      return visitor(int8_t{});
    case GgufType::kU16:
      return visitor(uint16_t{});
    case GgufType::kI16:
      return visitor(int16_t{});
    case GgufType::kU32:
      return visitor(uint32_t{});
    case GgufType::kI32:
      return visitor(int32_t{});
    case GgufType::kU64:
      return visitor(uint64_t{});
    case GgufType::kI64:
      return visitor(int64_t{});
    case GgufType::kF32:
      return visitor(float{});
    case GgufType::kF64:
      return visitor(double{});
    case GgufType::kU8:
    case GgufType::kBool:
      return visitor(uint8_t{});
    case GgufType::kString:
    case GgufType::kArray:
      return;
  }
}

// A scalar is a list of one. Only the list that suits `type` is filled; booleans are integers.
struct GgufValue {
  GgufType type = GgufType::kU32;  // of the elements; kArray for an array of arrays, whose contents are not kept
  bool is_array = false;
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::vector<std::string> strings;

  bool operator==(const GgufValue&) const = default;
};

// A GGUF file's keys and values. find_* and the list getters give nothing for an absent key, and get_* an Error.
// A value of the wrong kind is always an Error that names the key.
class GgufMetadata {
 public:
  using Entries = std::map<std::string, GgufValue, std::less<>>;

  const Entries& entries() const { return entries_; }
  bool contains(std::string_view key) const { return entries_.contains(key); }
  const GgufValue* find(std::string_view key) const;

  std::optional<int64_t> find_integer(std::string_view key) const;
  std::optional<double> find_real(std::string_view key) const;  // integers too
  std::optional<bool> find_bool(std::string_view key) const;
  std::optional<std::string> find_string(std::string_view key) const;
  int64_t get_integer(std::string_view key) const;
  double get_real(std::string_view key) const;

  // An array's elements, or a scalar as a list of one.
  std::span<const int64_t> integers(std::string_view key) const;
  std::span<const double> reals(std::string_view key) const;
  std::span<const std::string> strings(std::string_view key) const;

  // llama.cpp insists on each key's exact type; the defaults are those it most often wants.
  void set(std::string_view key, GgufValue value);
  void set_integer(std::string_view key, int64_t value, GgufType type = GgufType::kU32);
  void set_real(std::string_view key, double value);  // F32
  void set_bool(std::string_view key, bool value);
  void set_string(std::string_view key, std::string value);
  void set_integers(std::string_view key, std::vector<int64_t> values, GgufType type = GgufType::kI32);
  void set_reals(std::string_view key, std::vector<double> values);  // F32
  void set_strings(std::string_view key, std::vector<std::string> values);

 private:
  Entries entries_;
};

}  // namespace lockstep
