#include "hub/listing.h"

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

bool is_commit_id(std::string_view text) { return is_hex(text, 40); }

void add_listed_file(const std::string& path, ListedFile file, std::string_view source, Listing& listing) {
  if (!stays_inside_folder(path)) fail("{} names '{}', a path outside its folder", source, path);
  // The hub lists a gated repository to anyone, with stars in place of the checksums.
  if (file.checksum().starts_with('*')) {
    fail("{} hides its checksums, so the model is gated: accept its terms on its page and set HF_TOKEN", source);
  }
  if (!is_hex(file.checksum(), file.sha256.empty() ? 40 : 64)) fail("{} has no valid checksum for {}", source, path);
  listing[path] = std::move(file);
}

}  // namespace lockstep
