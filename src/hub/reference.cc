#include "hub/reference.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

bool is_plain_path(std::string_view name) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return std::all_of(name.begin(), name.end(), is_plain) && stays_inside_folder(name);
}

}  // namespace

HubReference parse_hub_reference(std::string_view text) {
  HubReference reference;
  std::string_view rest = text.substr(text.starts_with(kHubPrefix) ? kHubPrefix.size() : 0);
  if (rest.starts_with("//")) rest.remove_prefix(2);
  const auto take_suffix = [&rest](char separator, std::string& part) {
    const size_t position = rest.find(separator);
    if (position == std::string_view::npos) return;
    part = rest.substr(position + 1);
    rest = rest.substr(0, position);
  };
  take_suffix(':', reference.quant);
  take_suffix('@', reference.revision);
  reference.repository = rest;
  if (std::count(rest.begin(), rest.end(), '/') != 1 || !is_plain_path(rest) || !is_plain_path(reference.revision)) {
    fail<UsageError>("'{}' is not of the form hf:owner/repo[@revision][:quant]", text);
  }
  return reference;
}

}  // namespace lockstep
