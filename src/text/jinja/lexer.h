#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::jinja {

struct Token {
  enum class Kind : uint8_t { kData, kPrintOpen, kBlockOpen, kClose, kName, kString, kInteger, kReal, kSymbol, kEnd };
  Kind kind;
  std::string text;  // For a string, with its escapes resolved.
  int line;
};

// Handles whitespace as transformers has Jinja do: trim_blocks, lstrip_blocks, and no final newline.
std::vector<Token> tokenize(std::string_view source);

}  // namespace lockstep::jinja
