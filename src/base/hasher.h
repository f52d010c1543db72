#pragma once

#include <cstdint>
#include <optional>
#include <ranges>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

namespace lockstep {

// A 64-bit hash of a sequence of values. Lengths count too, so a value cannot pass for part of its neighbour.
// A struct takes part through LOCKSTEP_HASH_MEMBERS.
class Hasher {
 public:
  void add_bytes(const void* data, size_t size);

  template <class... Values>
  Hasher& add(const Values&... values) {
    (add_one(values), ...);
    return *this;
  }

  uint64_t value() const { return state_; }

 private:
  template <class Value>
  void add_one(const Value& value) {
    if constexpr (std::is_arithmetic_v<Value> || std::is_enum_v<Value>) {
      add_bytes(&value, sizeof(value));
    } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
      add_bytes(std::string_view(value).data(), std::string_view(value).size());
    } else if constexpr (std::ranges::sized_range<Value>) {
      add_one(std::ranges::size(value));
      for (const auto& item : value) add_one(item);
    } else {
      hash_members(*this, value);
    }
  }

  template <class Value>
  void add_one(const std::optional<Value>& value) {
    add_one(value.has_value());
    if (value) add_one(*value);
  }

  template <class First, class Second>
  void add_one(const std::pair<First, Second>& value) {
    add(value.first, value.second);
  }

  template <class... Values>
  void add_one(const std::variant<Values...>& value) {
    add_one(value.index());
    std::visit([this](const auto& held) { this->add_one(held); }, value);
  }

  uint64_t state_ = 0;
};

// Names every member of a struct, in order. One that is added later and left out here does not compile.
#define LOCKSTEP_HASH_MEMBERS(Type, ...)                        \
  inline void hash_members(Hasher& hasher, const Type& whole) { \
    const auto& [__VA_ARGS__] = whole;                          \
    hasher.add(__VA_ARGS__);                                    \
  }

}  // namespace lockstep
