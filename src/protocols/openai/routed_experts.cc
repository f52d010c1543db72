#include "protocols/openai/routed_experts.h"

#include <fmt/core.h>

#include <string_view>

#include "base/integers.h"
#include "base/text_encoding.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagicAndVersion("\x93NUMPY\x01\x00", 8);
constexpr size_t kDataAlignment = 64;

void append_little_endian(std::string& bytes, size_t value, bool is_wide) {
  bytes += static_cast<char>(value & 0xFFU);
  if (is_wide) bytes += static_cast<char>(value >> 8U);
}

}  // namespace

std::string routed_experts_as_npy(std::span<const uint16_t> experts, const RoutingShape& shape) {
  const bool is_wide = shape.experts > 256;
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}, {}, {}), }}",
                                   is_wide ? "<u2" : "|u1", experts.size() / shape.width(), shape.layers, shape.active);
  const size_t before = kMagicAndVersion.size() + 2;
  header.resize(round_up(before + header.size() + 1, kDataAlignment) - before - 1, ' ');
  header += '\n';

  std::string file(kMagicAndVersion);
  append_little_endian(file, header.size(), true);
  file += header;
  for (const uint16_t expert : experts) append_little_endian(file, expert, is_wide);
  return encode_base64(file);
}

}  // namespace lockstep
