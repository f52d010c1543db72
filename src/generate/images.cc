#include "generate/images.h"

#include <algorithm>
#include <chrono>

#include "base/field.h"
#include "base/files.h"
#include "base/parallel.h"
#include "base/strings.h"
#include "base/units.h"
#include "hub/http.h"
#include "image/decode.h"

namespace lockstep {
namespace {

constexpr int kDecodingThreads = 4;
constexpr int kStallSeconds = 10;
constexpr std::chrono::seconds kLongestFetching{60};

using Clock = std::chrono::steady_clock;

// The whole authority must match, so that no parser of addresses can find another host in it.
void require_allowed(const ImageAccess& access, const std::string& url) {
  const std::string origin = origin_of(url);
  if (std::ranges::count(access.hosts, origin.substr(origin.find("//") + 2)) == 0) {
    fail("{:.200} is not among the hosts of --image-host; send the image itself, as a data URL", origin);
  }
}

std::string fetch(const ImageAccess& access, const std::string& url, Clock::time_point deadline) try {
  HubSettings settings = hub_settings_from_environment();
  settings.token.clear();
  settings.stall_seconds = kStallSeconds;
  const auto check_time = [&] {
    if (Clock::now() > deadline) fail("the request's images took over {} s", kLongestFetching.count());
  };
  const auto check_address = [&](const std::string& address) {
    check_time();
    require_allowed(access, address);
  };
  std::string bytes;
  const auto take = [&](const HttpResponse& /*response*/, std::string_view part) {
    check_time();
    if (std::ssize(bytes.append(part)) > kMaxImageBytes) fail("it is larger than {}", format_bytes(kMaxImageBytes));
  };
  const HttpResponse response = http_get(settings, {.url = url, .check_address = check_address}, take);
  if (!response.is_success()) fail("the answer has status {}", response.status);
  return bytes;
} catch (const Error& error) {
  fail("was not fetched: {}", error.what());
}

std::string read(const ImageAccess& access, std::string_view path) {
  if (!access.folder) fail("is a path, and there is no --image-folder; send the image itself, as a data URL");
  std::filesystem::path file;
  try {
    file = access.folder->resolve_file(path);
  } catch (const Error& error) {
    fail("was not read: {}", error.what());
  }
  std::error_code unknown;
  if (std::filesystem::file_size(file, unknown) > kMaxImageBytes)
    fail("is larger than {}", format_bytes(kMaxImageBytes));
  return read_file(file);
}

std::string bytes_at(const ImageAccess& access, const std::string& url, Clock::time_point deadline) {
  constexpr std::string_view kFileScheme = "file://";
  if (url.starts_with(kFileScheme)) return read(access, percent_decode(url.substr(kFileScheme.size())));
  return url.find("://") == std::string::npos ? read(access, url) : fetch(access, url, deadline);
}

}  // namespace

std::vector<std::shared_ptr<const Image>> load_images(const std::vector<ClientMessage>& messages,
                                                      const ImageAccess& access) {
  std::vector<const ImageSource*> sources;
  for (const ClientMessage& message : messages) {
    for (const PlacedImage& image : message.images) sources.push_back(image.source.get());
  }
  if (sources.size() > kMaxImages) {
    const std::string& name = sources[kMaxImages]->name;
    throw InvalidField(fmt::format("{} is beyond the limit of {} images in a request", name, kMaxImages), name);
  }
  std::vector<std::shared_ptr<const Image>> images(sources.size());
  std::atomic<int64_t> pixels = 0;
  const Clock::time_point deadline = Clock::now() + kLongestFetching;
  const auto load = [&](int64_t index) {
    const auto& [name, bytes, url] = *sources[index];
    try {
      images[index] = std::make_shared<const Image>(
          url.empty() ? decode_image(bytes, pixels) : decode_image(bytes_at(access, url, deadline), pixels));
    } catch (const Error& error) {
      throw InvalidField(fmt::format("{} {}", name, error.what()), name);
    }
  };
  parallel_for(std::ssize(sources), load, kDecodingThreads);
  return images;
}

}  // namespace lockstep
