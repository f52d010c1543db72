#include "hub/inventory.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"
#include "hub/cache.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Nothing if the folder is absent. Links to folders are not followed.
std::vector<fs::directory_entry> all_below(const fs::path& folder) {
  std::error_code absent;
  return {fs::recursive_directory_iterator(folder, absent), {}};
}

uint64_t bytes_in(const fs::path& folder) {
  uint64_t bytes = 0;
  for (const fs::directory_entry& entry : all_below(folder)) {
    if (!entry.is_symlink() && entry.is_regular_file()) bytes += entry.file_size();
  }
  return bytes;
}

std::vector<std::string> commits_of(const RepositoryCache& cache) {
  std::vector<std::string> commits;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(cache.folder() / "snapshots", absent)) {
    commits.push_back(entry.path().filename());
  }
  return commits;
}

Listing files_of(const RepositoryCache& cache, const std::vector<std::string>& commits) {
  Listing files;
  for (const std::string& commit : commits) files.merge(cache.present_files(commit));
  return files;
}

// The names of the blobs that some snapshot links to.
std::set<fs::path> linked_blobs(const RepositoryCache& cache) {
  std::set<fs::path> names;
  for (const fs::directory_entry& entry : all_below(cache.folder() / "snapshots")) {
    if (entry.is_symlink()) names.insert(fs::read_symlink(entry).filename());
  }
  return names;
}

void remove_snapshot(const RepositoryCache& cache, const std::string& commit) {
  for (const fs::directory_entry& ref : all_below(cache.folder() / "refs")) {
    if (ref.is_regular_file() && trim(read_file(ref)) == commit) fs::remove(ref);
  }
  fs::remove_all(cache.snapshot(commit));
}

void remove_part(const RepositoryCache& cache, const HubReference& reference, bool one_revision) {
  std::vector<std::string> commits = commits_of(cache);
  if (one_revision) {
    std::erase_if(commits, [&](const std::string& commit) { return commit != cache.commit_of(reference.revision); });
    if (commits.empty()) fail("revision {} of {} is not downloaded", reference.revision, reference.repository);
  }
  const std::set<fs::path> linked_before = linked_blobs(cache);
  if (reference.quant.empty()) {
    remove_snapshot(cache, commits.front());
  } else {
    for (const std::string& name : choose_gguf(files_of(cache, commits), reference)) {
      for (const std::string& commit : commits) fs::remove(cache.snapshot(commit) / name);
    }
  }
  const std::set<fs::path> still_linked = linked_blobs(cache);
  for (const fs::path& blob : linked_before) {
    if (!still_linked.contains(blob)) fs::remove(cache.folder() / "blobs" / blob);
  }
}

}  // namespace

std::vector<CachedModel> cached_models(const fs::path& cache) {
  constexpr std::string_view kPrefix = "models--";
  std::vector<CachedModel> models;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache, absent)) {
    const std::string name = entry.path().filename();
    const size_t slash = name.find("--", kPrefix.size());
    if (!name.starts_with(kPrefix) || slash == std::string::npos) continue;
    CachedModel model{std::string(name).replace(slash, 2, "/").substr(kPrefix.size()), entry, bytes_in(entry)};
    const RepositoryCache repository(cache, model.repository);
    const Listing files = files_of(repository, commits_of(repository));
    model.weights = gguf_names(files);
    if (std::ranges::any_of(files, [](const auto& file) { return file.first.ends_with(".safetensors"); })) {
      model.weights.insert(model.weights.begin(), "safetensors");
    }
    models.push_back(std::move(model));
  }
  std::ranges::sort(models, {}, [](const CachedModel& model) { return to_lower(model.repository); });
  return models;
}

uint64_t remove_cached_model(const fs::path& cache, const HubReference& reference, bool one_revision) {
  const RepositoryCache repository(cache, reference.repository);
  if (!fs::exists(repository.folder())) {
    std::vector<std::string> names;
    for (const CachedModel& model : cached_models(cache)) names.push_back(model.repository);
    fail("{} is not in {}{}", reference.repository, cache.string(), did_you_mean(reference.repository, names));
  }
  const uint64_t before = bytes_in(repository.folder());
  if (one_revision || !reference.quant.empty()) {
    remove_part(repository, reference, one_revision);
  } else {
    // The folder may be a link to another disk.
    for (const auto& entry : fs::directory_iterator(repository.folder())) fs::remove_all(entry);
    fs::remove(repository.folder());
  }
  return before - bytes_in(repository.folder());
}

}  // namespace lockstep
