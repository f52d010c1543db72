#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Many short strings in one buffer: a vocabulary loads without an allocation for each token.
class StringTable {
 public:
  size_t size() const { return spans_.size(); }
  std::string_view operator[](size_t index) const { return {bytes_.data() + spans_[index].begin, spans_[index].size}; }

  void push_back(std::string_view text) { set(size(), text); }
  // Entries that were skipped are empty.
  void set(size_t index, std::string_view text) {
    if (index >= spans_.size()) spans_.resize(index + 1);
    spans_[index] = {static_cast<uint32_t>(bytes_.size()), static_cast<uint32_t>(text.size())};
    bytes_ += text;
  }

 private:
  struct Span {
    uint32_t begin = 0;
    uint32_t size = 0;
  };
  std::string bytes_;
  std::vector<Span> spans_;
};

}  // namespace lockstep
