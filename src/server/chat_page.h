#pragma once

#include <string_view>

namespace lockstep {

struct PageFile {
  std::string_view path;
  std::string_view content_type;
  std::string_view text;
};

// The files of src/server/page/, which the build embeds. Null for any other path.
const PageFile* find_page_file(std::string_view path);

}  // namespace lockstep
