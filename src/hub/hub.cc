#include "hub/hub.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/field.h"
#include "base/files.h"
#include "base/log.h"
#include "base/units.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "hub/reference.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr const char* kSingleWeights = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";

// The distinct files that an index names.
Names read_shard_names(const fs::path& index) {
  const Field weight_map = Field::read(index)["weight_map"];
  if (!weight_map) weight_map.refuse("is missing");
  std::set<std::string> names;
  for (const auto& [tensor, shard] : weight_map.members(SIZE_MAX)) names.insert(shard.string());
  return {names.begin(), names.end()};
}

// The files of one model at one commit, in the cache's snapshot folder.
class Snapshot {
 public:
  Snapshot(const HubReference& reference, const RepositoryCache& cache, std::string commit, Listing listing)
      : reference_(reference),
        cache_(cache),
        commit_(std::move(commit)),
        listing_(std::move(listing)),
        folder_(cache.snapshot(commit_)) {}

  // Fetches whatever is not cached, and returns the model's path.
  fs::path download(const HubClient& client, HubFiles files, const DownloadChecks& checks) const {
    if (!is_folder()) {
      Names parts = gguf_parts(files);
      if (checks.gguf && !absent(parts).empty()) checks.gguf(remote_files(client, parts));
      if (const auto head = draft_head(client, parts, checks)) parts.push_back(head->name);
      fetch(client, parts);
      fetch(client, mmproj(client, checks));
      return folder_ / parts[0];
    }
    Names texts = essential_texts();
    for (const Names& more : {optional_texts(), extra_templates(), processor_texts()}) {
      texts.insert(texts.end(), more.begin(), more.end());
    }
    fetch(client, texts);
    note_absent_templates();
    if (files == HubFiles::kTextOnly) return folder_;
    if (!listing_.contains(kSingleWeights)) fetch(client, {kShardIndex});
    const Names weights = absent(folder_weights());
    if (checks.folder && !weights.empty()) checks.folder(folder_);
    fetch(client, weights);
    return folder_;
  }

  HubModel preview(const HubClient& client, const DownloadChecks& checks) const {
    HubModel model{reference_.repository};
    if (is_folder()) {
      model.folder = download(client, HubFiles::kTextOnly, {});
      if (!listing_.contains(kSingleWeights)) fetch(client, {kShardIndex});
    }
    Names names = is_folder() ? folder_weights() : gguf_parts(HubFiles::kAll);
    if (!is_folder()) {
      model.draft_head = draft_head(client, names, checks);
      for (const std::string& name : mmproj(client, checks)) names.push_back(name);
    }
    model.weights = remote_files(client, names);
    if (model.draft_head) names.push_back(model.draft_head->name);
    model.bytes_to_download = bytes_left(absent(names));
    return model;
  }

  // The model's path, or an Error if its weights or its vocabulary are not cached. Other programs and earlier
  // releases leave out small files that we read; `client`, unless it is null, fetches those.
  fs::path open(const HubClient* client, HubFiles files) const {
    if (!is_folder()) {
      const Names parts = gguf_parts(files);
      require(parts);
      return folder_ / parts[0];
    }
    require(essential_texts());
    if (files == HubFiles::kAll) require(folder_weights());
    try {
      if (client != nullptr) download(*client, HubFiles::kTextOnly, {});
    } catch (const Error& error) {
      log_warning("{}", error.what());
    }
    require(optional_texts());
    note_absent_templates();
    return folder_;
  }

 private:
  bool is_folder() const {
    const bool has_weights = listing_.contains(kSingleWeights) || listing_.contains(kShardIndex);
    return reference_.quant.empty() && has_weights && listing_.contains("config.json");
  }

  Names gguf_parts(HubFiles files) const {
    Names parts = choose_gguf(listing_, reference_);
    if (files == HubFiles::kTextOnly) parts.resize(1);
    return parts;
  }

  // They must not outlive the client.
  std::vector<HubFile> remote_files(const HubClient& client, const Names& names) const {
    std::vector<HubFile> files;
    for (const std::string& name : names) {
      const auto read = [remote = client.remote_file(commit_, name)](uint64_t offset, uint64_t count) {
        return read_range(remote, offset, count);
      };
      files.push_back({name, listed(name).size, read});
    }
    return files;
  }

  std::optional<HubFile> draft_head(const HubClient& client, const Names& parts, const DownloadChecks& checks) const {
    const std::string name = choose_draft_head(listing_, parts[0]);
    if (name.empty() || !checks.takes_draft_head) return std::nullopt;
    HubFile head = remote_files(client, {name})[0];
    if (!absent({name}).empty() && !checks.takes_draft_head(remote_files(client, parts), head)) return std::nullopt;
    return head;
  }

  Names mmproj(const HubClient& client, const DownloadChecks& checks) const {
    const std::string name = choose_mmproj(listing_);
    if (name.empty() || !checks.takes_mmproj) return {};
    return absent({name}).empty() || checks.takes_mmproj(remote_files(client, {name})[0]) ? Names{name} : Names{};
  }

  // A model serves text without these.
  Names processor_texts() const {
    Names names = {"preprocessor_config.json", "processor_config.json"};
    std::erase_if(names, [&](const std::string& name) { return !listing_.contains(name); });
    return names;
  }

  Names essential_texts() const {
    const bool has_tiktoken = listing_.contains("tiktoken.model") && !listing_.contains("tokenizer.json");
    return {"config.json", has_tiktoken ? "tiktoken.model" : "tokenizer.json"};
  }

  Names optional_texts() const {
    Names names = {"generation_config.json",  "hf_quant_config.json", "modules.json",      "tokenizer_config.json",
                   "special_tokens_map.json", "chat_template.jinja",  "chat_template.json"};
    if (listing_.contains("modules.json")) {
      names.insert(names.end(), {"sentence_bert_config.json", "config_sentence_transformers.json",
                                 "1_Pooling/config.json", "1_LogitScore/config.json"});
    }
    std::erase_if(names, [&](const std::string& name) { return !listing_.contains(name); });
    return names;
  }

  Names extra_templates() const {
    Names names;
    for (const auto& [name, file] : listing_) {
      if (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja")) names.push_back(name);
    }
    return names;
  }

  // The single file, which the loader prefers as transformers does, unless all the shards are cached and it is not.
  // Shards are known only from their index, so until that is cached it is named in their place.
  Names folder_weights() const {
    const bool has_index = listing_.contains(kShardIndex) && absent({kShardIndex}).empty();
    if (!listing_.contains(kSingleWeights))
      return has_index ? read_shard_names(folder_ / kShardIndex) : Names{kShardIndex};
    if (has_index && !absent({kSingleWeights}).empty()) {
      Names shards = read_shard_names(folder_ / kShardIndex);
      if (std::all_of(shards.begin(), shards.end(), [&](const auto& name) { return fs::exists(folder_ / name); }))
        return shards;
    }
    return {kSingleWeights};
  }

  const ListedFile& listed(const std::string& name) const {
    if (!listing_.contains(name)) fail("{} has no file {}", reference_.repository, name);
    return listing_.at(name);
  }

  uint64_t bytes_left(const Names& names) const {
    uint64_t bytes = 0;
    for (const std::string& name : names) bytes += bytes_to_download(listed(name), cache_.blob(listed(name)));
    return bytes;
  }

  Names absent(const Names& names) const {
    Names missing;
    for (const std::string& name : names) {
      if (!cache_.provide(commit_, name, listed(name))) missing.push_back(name);
    }
    return missing;
  }

  void require(const Names& names) const {
    if (const Names missing = absent(names); !missing.empty()) fail("{} is missing", missing[0]);
  }

  void fetch(const HubClient& client, const Names& names) const {
    const Names missing = absent(names);
    if (missing.empty()) return;
    const uint64_t bytes = bytes_left(missing);
    cache_.require_space(bytes);
    log_info("Downloading {}{} from {} ({})", missing[0],
             missing.size() > 1 ? fmt::format(" and {} more", missing.size() - 1) : "", reference_.repository,
             format_bytes(bytes));
    for (const std::string& name : missing) {
      const ListedFile& file = listing_.at(name);
      const auto lock = cache_.lock(name, file);
      if (cache_.provide(commit_, name, file)) continue;  // the process that held the lock has fetched it
      download_file(client.remote_file(commit_, name), file, cache_.blob(file));
      cache_.provide(commit_, name, file);
    }
  }

  // A model that lacks one of its extra templates must refuse the requests that need it, and serve all others. So the
  // tokenizer finds NAME.missing in its place, a template that only raises an error.
  void note_absent_templates() const {
    for (const std::string& name : extra_templates()) {
      const fs::path stand_in = folder_ / (name + ".missing");
      std::error_code ignored;
      if (absent({name}).empty()) {
        fs::remove(stand_in, ignored);
        continue;
      }
      log_warning("{} of {} is not cached, so requests that need it will be refused", name, reference_.repository);
      if (fs::exists(stand_in)) continue;
      fs::create_directories(stand_in.parent_path(), ignored);
      write_file(stand_in,
                 "{{ raise_exception('the chat template for this request was never downloaded; "
                 "start once with the hub in reach') }}");
    }
  }

  const HubReference& reference_;
  const RepositoryCache& cache_;
  std::string commit_;
  Listing listing_;
  fs::path folder_;
};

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

// Nothing unless the cache has all that is needed.
std::optional<fs::path> find_cached(const HubSettings& settings, const std::string& model, HubFiles files) {
  const HubReference reference = parse_hub_reference(model);
  try {
    return from_cache(settings, reference, files);
  } catch (const Error& error) {
    if (!settings.offline) return std::nullopt;
    fail("{} is not in {} ({}), and HF_HUB_OFFLINE forbids downloading", model, settings.cache.string(), error.what());
  }
}

fs::path locate(const std::string& model, HubFiles files, const DownloadChecks& checks, bool wants_newest) {
  const HubSettings settings = hub_settings_from_environment();
  const auto cached = settings.offline || !wants_newest ? find_cached(settings, model, files) : std::nullopt;
  return cached ? *cached : from_hub(settings, parse_hub_reference(model), files, checks);
}

}  // namespace

std::string resolve_model(const std::string& model, HubFiles files, const DownloadChecks& checks) {
  return is_on_hub(model) ? locate(model, files, checks, false).string() : model;
}

std::optional<std::string> preview_model(const std::string& model, const DownloadChecks& checks,
                                         const std::function<void(const HubModel&)>& look) {
  if (!is_on_hub(model)) return model;
  const HubSettings settings = hub_settings_from_environment();
  if (const auto cached = find_cached(settings, model, HubFiles::kAll)) return cached->string();
  const HubReference reference = parse_hub_reference(model);
  const RepositoryCache cache(settings.cache, reference.repository);
  const HubClient client(settings, reference);
  const std::string commit = client.fetch_commit();
  look(Snapshot(reference, cache, commit, client.fetch_listing(commit)).preview(client, checks));
  return std::nullopt;
}

std::string pull_model(const std::string& reference, const DownloadChecks& checks) {
  return locate(reference, HubFiles::kAll, checks, true);
}

}  // namespace lockstep
