#include "hub/hub.h"

#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "hub/gguf_choice.h"
#include "hub/partial_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr const char* kSingleWeights = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";

// Brings the files of one model at one commit into the cache's snapshot.
class SnapshotBuilder {
 public:
  // Without a client, a file that is not cached is an Error.
  SnapshotBuilder(const HubReference& reference, const RepositoryCache& cache, std::string commit, Listing listing,
                  const HubClient* client)
      : reference_(reference),
        cache_(cache),
        commit_(std::move(commit)),
        listing_(std::move(listing)),
        client_(client) {}

  fs::path build(HubFiles files) const {
    const bool has_weights = listing_.contains(kSingleWeights) || listing_.contains(kShardIndex);
    if (reference_.quant.empty() && has_weights && listing_.contains("config.json")) return build_folder(files);
    Names parts = choose_gguf(listing_, reference_);
    if (files == HubFiles::kTextOnly) parts.resize(1);
    obtain(parts);
    return cache_.snapshot(commit_) / parts[0];
  }

 private:
  fs::path build_folder(HubFiles files) const {
    const bool has_tiktoken = listing_.contains("tiktoken.model") && !listing_.contains("tokenizer.json");
    Names texts = {"config.json", has_tiktoken ? "tiktoken.model" : "tokenizer.json"};
    for (const char* name : {"generation_config.json", "hf_quant_config.json", "tokenizer_config.json",
                             "special_tokens_map.json", "chat_template.jinja", "chat_template.json"}) {
      if (listing_.contains(name)) texts.emplace_back(name);
    }
    obtain(texts);
    fs::path folder = cache_.snapshot(commit_);
    if (files == HubFiles::kTextOnly) return folder;
    const bool is_sharded = listing_.contains(kShardIndex);
    obtain({is_sharded ? kShardIndex : kSingleWeights});
    if (is_sharded) obtain(read_shard_names(folder / kShardIndex));
    return folder;
  }

  void obtain(const Names& names) const {
    Names absent;
    uint64_t bytes = 0;
    for (const std::string& name : names) {
      if (!listing_.contains(name)) fail("{} has no file {}", reference_.repository, name);
      const ListedFile& file = listing_.at(name);
      if (cache_.provide(commit_, name, file)) continue;
      if (client_ == nullptr) fail("{} is missing", name);
      absent.push_back(name);
      std::error_code not_started;
      const uint64_t kept = fs::file_size(PartialFile::path_for(cache_.blob(file)), not_started);
      bytes += file.size - (not_started || kept > file.size ? 0 : kept);
    }
    if (absent.empty()) return;
    cache_.require_space(bytes);
    log_info("Downloading {}{} from {} ({})", absent[0],
             absent.size() > 1 ? fmt::format(" and {} more", absent.size() - 1) : "", reference_.repository,
             format_bytes(bytes));
    for (const std::string& name : absent) download(name, listing_.at(name));
  }

  void download(const std::string& name, const ListedFile& file) const {
    const auto lock = cache_.lock(name, file);
    if (cache_.provide(commit_, name, file)) return;  // the process that held the lock has fetched it
    client_->download(commit_, name, file, cache_.blob(file));
    cache_.provide(commit_, name, file);
  }

  const HubReference& reference_;
  const RepositoryCache& cache_;
  std::string commit_;
  Listing listing_;
  const HubClient* client_;
};

fs::path from_cache(const HubSettings& settings, const HubReference& reference, HubFiles files) {
  const RepositoryCache cache(settings.cache, reference.repository);
  const std::string commit = cache.commit_of(reference.revision);
  if (commit.empty()) fail("it was never downloaded");
  return SnapshotBuilder(reference, cache, commit, cache.listing(commit), nullptr).build(files);
}

fs::path from_hub(const HubSettings& settings, const HubReference& reference, HubFiles files) {
  const RepositoryCache cache(settings.cache, reference.repository);
  const HubClient client(settings, reference);
  const std::string commit = client.fetch_commit();
  const Listing listing = client.fetch_listing(commit);
  cache.save_listing(commit, listing);
  fs::path path = SnapshotBuilder(reference, cache, commit, listing, &client).build(files);
  cache.set_commit(reference.revision, commit);  // last, so that an interrupted update leaves the old model in use
  return path;
}

fs::path locate(const std::string& model, HubFiles files, bool wants_newest) {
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
  return from_hub(settings, reference, files);
}

}  // namespace

bool is_hub_reference(std::string_view model) { return model.starts_with(kHubPrefix); }

std::string resolve_model(const std::string& model, HubFiles files) {
  return is_hub_reference(model) ? locate(model, files, false).string() : model;
}

std::string pull_model(const std::string& reference) { return locate(reference, HubFiles::kAll, true); }

}  // namespace lockstep
