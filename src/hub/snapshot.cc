#include "hub/snapshot.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "hub/listing.h"
#include "hub/partial_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleWeights = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";

// The tokenizer reads this in place of a template that the repository has and the cache lacks.
fs::path stand_in_for(const fs::path& chat_template) { return chat_template.string() + ".missing"; }

}  // namespace

Snapshot::Snapshot(const HubReference& reference, const RepositoryCache& cache, std::string commit, Listing listing)
    : reference_(reference),
      cache_(cache),
      commit_(std::move(commit)),
      listing_(std::move(listing)),
      folder_(cache.snapshot(commit_)) {}

fs::path Snapshot::download(const HubClient& client, HubFiles files, const DownloadChecks& checks) const {
  if (!is_folder()) {
    const Names parts = gguf_parts(files);
    if (checks.gguf && !absent(parts).empty()) {
      std::vector<HubFile> remote;
      for (const std::string& name : parts) {
        const auto read = [&](uint64_t offset, uint64_t count) {
          return read_range(client.remote_file(commit_, name), offset, count);
        };
        remote.push_back({name, listing_.at(name).size, read});
      }
      checks.gguf(remote);
    }
    fetch(client, parts);
    return folder_ / parts[0];
  }
  Names texts = essential_texts();
  for (const Names& more : {optional_texts(), extra_templates()}) texts.insert(texts.end(), more.begin(), more.end());
  fetch(client, texts);
  note_absent_templates();
  if (files == HubFiles::kTextOnly) return folder_;
  if (!listing_.contains(kSingleWeights)) fetch(client, {kShardIndex});
  const Names weights = absent(folder_weights());
  if (checks.folder && !weights.empty()) checks.folder(folder_);
  fetch(client, weights);
  return folder_;
}

fs::path Snapshot::open(const HubClient* client, HubFiles files) const {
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

bool Snapshot::is_folder() const {
  const bool has_weights = listing_.contains(kSingleWeights) || listing_.contains(kShardIndex);
  return reference_.quant.empty() && has_weights && listing_.contains("config.json");
}

Snapshot::Names Snapshot::gguf_parts(HubFiles files) const {
  Names parts = choose_gguf(listing_, reference_);
  if (files == HubFiles::kTextOnly) parts.resize(1);
  return parts;
}

Snapshot::Names Snapshot::essential_texts() const {
  const bool has_tiktoken = listing_.contains("tiktoken.model") && !listing_.contains("tokenizer.json");
  return {"config.json", has_tiktoken ? "tiktoken.model" : "tokenizer.json"};
}

Snapshot::Names Snapshot::optional_texts() const {
  Names names = {"generation_config.json",  "hf_quant_config.json", "modules.json",      "tokenizer_config.json",
                 "special_tokens_map.json", "chat_template.jinja",  "chat_template.json"};
  std::erase_if(names, [&](const std::string& name) { return !listing_.contains(name); });
  return names;
}

Snapshot::Names Snapshot::extra_templates() const {
  Names names;
  for (const auto& [name, file] : listing_) {
    if (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja")) names.push_back(name);
  }
  return names;
}

// The loader, like transformers, prefers the single file, but shards that are cached without it still open.
Snapshot::Names Snapshot::folder_weights() const {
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

Snapshot::Names Snapshot::absent(const Names& names) const {
  Names missing;
  for (const std::string& name : names) {
    if (!listing_.contains(name)) fail("{} has no file {}", reference_.repository, name);
    if (!cache_.provide(commit_, name, listing_.at(name))) missing.push_back(name);
  }
  return missing;
}

void Snapshot::require(const Names& names) const {
  if (const Names missing = absent(names); !missing.empty()) fail("{} is missing", missing[0]);
}

void Snapshot::fetch(const HubClient& client, const Names& names) const {
  const Names missing = absent(names);
  if (missing.empty()) return;
  uint64_t bytes = 0;
  for (const std::string& name : missing) {
    const ListedFile& file = listing_.at(name);
    std::error_code not_started;
    const uint64_t kept = fs::file_size(PartialFile::path_for(cache_.blob(file)), not_started);
    bytes += file.size - (not_started || kept > file.size ? 0 : kept);
  }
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

// Without such a template the model still serves every request that does not need it, and must refuse the others.
void Snapshot::note_absent_templates() const {
  for (const std::string& name : extra_templates()) {
    const fs::path stand_in = stand_in_for(folder_ / name);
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

}  // namespace lockstep
