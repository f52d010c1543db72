#include "hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Names = std::initializer_list<const char*>;

std::string first_set(Names names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool is_true(Names names) {
  const std::string value = to_lower(first_set(names));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

fs::path home_folder() {
  if (const std::string home = first_set({"HOME"}); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : ".";
}

fs::path path_setting(Names names, const fs::path& fallback) {
  const std::string path = first_set(names, fallback);
  return path.starts_with("~/") ? home_folder() / path.substr(2) : fs::path(path);
}

std::string find_token(const fs::path& hf_home) {
  if (is_true({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_setting({"HF_TOKEN_PATH"}, hf_home / "token");
  if (token.empty() && access(file.c_str(), R_OK) == 0) token = read_text_file(file);
  token = std::string(trim(token));
  if (escape_controls(token) != token) fail("the Hugging Face token has a line break or control character inside it");
  return token;
}

}  // namespace

HubSettings hub_settings_from_environment() {
  const fs::path user_cache = path_setting({"XDG_CACHE_HOME"}, home_folder() / ".cache");
  const fs::path hf_home = path_setting({"HF_HOME"}, user_cache / "huggingface");
  HubSettings settings;
  settings.endpoint = first_set({"HF_ENDPOINT"}, "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.cache = path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home / "hub");
  settings.token = find_token(hf_home);
  settings.offline = is_true({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  const std::string timeout = first_set({"HF_HUB_DOWNLOAD_TIMEOUT"});
  std::from_chars(timeout.data(), timeout.data() + timeout.size(), settings.stall_seconds);
  settings.ca_bundle = first_set({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  settings.http_proxy = first_set({"http_proxy", "HTTP_PROXY"});
  return settings;
}

}  // namespace lockstep
