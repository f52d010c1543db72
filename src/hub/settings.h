#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

struct HubSettings {
  std::string endpoint;  // without a final slash
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  int stall_seconds = 30;
  int retries = 5;         // in a row, of a request that gets no further
  std::string ca_bundle;   // empty uses the system's
  std::string http_proxy;  // libcurl finds every other proxy variable itself
};

// From the variables and the token file that huggingface_hub reads.
HubSettings hub_settings_from_environment();

}  // namespace lockstep
