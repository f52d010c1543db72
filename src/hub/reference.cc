#include "hub/reference.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <optional>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHubPrefix = "hf:";

bool is_plain_path(std::string_view name) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return std::all_of(name.begin(), name.end(), is_plain) && stays_inside_folder(name);
}

// What could be a mistyped path is never sent to the hub, where anybody may have taken that name.
bool is_bare_repository(const std::string& model) {
  const fs::path name = model.substr(0, model.find_first_of("@:"));
  if (std::ranges::count(name.native(), '/') != 1 || model.starts_with('.') || !is_plain_path(name.native())) {
    return false;
  }
  const std::set<fs::path> file_types = {".gguf", ".json", ".safetensors", ".model"};
  std::error_code error;
  return name.has_filename() && !file_types.contains(name.extension()) &&
         fs::symlink_status(name.parent_path(), error).type() == fs::file_type::not_found;
}

// What follows the host in an address on the hub, with or without its scheme.
std::optional<std::string_view> path_on_hub(std::string_view text) {
  for (const std::string_view start : {"https://", "http://", "www."}) {
    if (text.starts_with(start)) text.remove_prefix(start.size());
  }
  for (const std::string_view host : {"huggingface.co/", "hf.co/"}) {
    if (text.starts_with(host)) return text.substr(host.size(), text.find_first_of("?#") - host.size());
  }
  return std::nullopt;
}

// owner/repo, perhaps followed by /tree/REVISION, or by /blob or /resolve and /REVISION/FILE.
HubReference parse_address(std::string_view path, std::string_view whole) {
  if (path.ends_with('/')) path.remove_suffix(1);
  const std::vector<std::string_view> parts = split(path, '/');
  if (parts.size() == 2) return parse_hub_reference(fmt::format("{}{}", kHubPrefix, path));
  if (parts.size() < 4 || !is_listed(parts[2], "tree blob resolve")) {
    fail<UsageError>("'{}' is not the address of a model, or of one of its files", whole);
  }
  HubReference reference =
      parse_hub_reference(fmt::format("{}{}/{}@{}", kHubPrefix, parts[0], parts[1], percent_decode(parts[3])));
  if (parts.size() == 4) return reference;
  const std::string file = percent_decode(path.substr(parts[4].data() - path.data()));
  if (to_lower(file).ends_with(".gguf")) {
    reference.quant = file;
  } else if (parts[2] == "tree" || parts.size() > 5) {
    fail<UsageError>("'{}' lies in a subfolder; give the address of a GGUF file, or of the model", whole);
  }
  return reference;
}

}  // namespace

bool is_on_hub(const std::string& model) {
  std::error_code unreadable;
  return model.starts_with(kHubPrefix) || is_bare_repository(model) ||
         (path_on_hub(model) && !fs::exists(model, unreadable));
}

HubReference parse_hub_reference(std::string_view text) {
  if (const std::optional<std::string_view> path = path_on_hub(text)) return parse_address(*path, text);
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
    fail<UsageError>("'{}' is not of the form [hf:]owner/repo[@revision][:quant]", text);
  }
  return reference;
}

}  // namespace lockstep
