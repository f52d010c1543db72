#include "hub/hub.h"

#include <algorithm>
#include <cctype>
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "hub/snapshot.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHubPrefix = "hf:";

// A cached model must start quickly without a network, so it gets one short try for anything that it lacks.
HubSettings impatient(HubSettings settings) {
  constexpr int kSeconds = 3;
  settings.stall_seconds = kSeconds;
  settings.retries = 0;
  return settings;
}

fs::path from_cache(const HubSettings& settings, const HubReference& reference, HubFiles files) {
  const RepositoryCache cache(settings.cache, reference.repository);
  const std::string commit = cache.commit_of(reference.revision);
  if (commit.empty()) fail("it was never downloaded");
  const HubClient client(impatient(settings), reference);
  std::optional<Listing> listing = cache.saved_listing(commit);
  if (!listing) {
    // Another program cached these files, and only the hub's listing shows whether it left out some that we read.
    fs::path present = Snapshot(reference, cache, commit, cache.present_files(commit)).open(nullptr, files);
    if (settings.offline) return present;
    try {
      listing = client.fetch_listing(commit);
      cache.save_listing(commit, *listing);
    } catch (const Error& error) {
      log_warning("using the cached files of {} as they are: {}", reference.repository, error.what());
      return present;
    }
  }
  return Snapshot(reference, cache, commit, *listing).open(settings.offline ? nullptr : &client, files);
}

fs::path from_hub(const HubSettings& settings, const HubReference& reference, HubFiles files,
                  const DownloadChecks& checks) {
  const RepositoryCache cache(settings.cache, reference.repository);
  const HubClient client(settings, reference);
  const std::string commit = client.fetch_commit();
  const Listing listing = client.fetch_listing(commit);
  cache.save_listing(commit, listing);
  fs::path path = Snapshot(reference, cache, commit, listing).download(client, files, checks);
  cache.set_commit(reference.revision, commit);  // last, so that an interrupted update leaves the old model in use
  return path;
}

fs::path locate(const std::string& model, HubFiles files, const DownloadChecks& checks, bool wants_newest) {
  const HubReference reference = parse_hub_reference(model);
  const HubSettings settings = hub_settings_from_environment();
  try {
    if (settings.offline || !wants_newest) return from_cache(settings, reference, files);
  } catch (const Error& error) {
    if (settings.offline) {
      fail("{} is not in {} ({}), and HF_HUB_OFFLINE forbids downloading", model, settings.cache.string(),
           error.what());
    }
  }
  return from_hub(settings, reference, files, checks);
}

bool is_plain_path(std::string_view name) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return std::all_of(name.begin(), name.end(), is_plain) && stays_inside_folder(name);
}

}  // namespace

bool is_hub_reference(std::string_view model) { return model.starts_with(kHubPrefix); }

std::string resolve_model(const std::string& model, HubFiles files, const DownloadChecks& checks) {
  return is_hub_reference(model) ? locate(model, files, checks, false).string() : model;
}

std::string pull_model(const std::string& reference, const DownloadChecks& checks) {
  return locate(reference, HubFiles::kAll, checks, true);
}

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
