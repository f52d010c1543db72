#include "hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/field.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOurListings = "lockstep";
constexpr const char* kSharedListings = "trees";
constexpr int kCachedListingVersion = 1;

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("cannot create {}: {}; HF_HOME chooses where models are cached", folder.string(), error.message());
}

bool has_size(const fs::path& path, uint64_t size) {
  std::error_code error;
  return fs::file_size(path, error) == size && !error;
}

// These two keep to huggingface_hub's format.
Listing read_cached_listing(const fs::path& path) {
  const Field tree = Field::read(path);
  if (tree["format_version"].integer_or(0) != kCachedListingVersion || !tree["files"]) tree.refuse("unknown format");
  Listing listing;
  for (const auto& [name, entry] : tree["files"].members()) {
    add_listed_file(name, {entry["size"].bits(), entry["blob_id"].string(), entry["lfs_sha256"].string_or("")},
                    path.string(), listing);
  }
  return listing;
}

std::string format_cached_listing(const Listing& listing) {
  Json::object_t files;
  for (const auto& [name, file] : listing) {
    Json entry = {{"size", file.size}, {"blob_id", file.git_id}};
    if (!file.sha256.empty()) entry.update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
    files.emplace_back(name, std::move(entry));
  }
  return dump_json({{"format_version", kCachedListingVersion}, {"files", std::move(files)}}, 1);
}

}  // namespace

RepositoryCache::RepositoryCache(const fs::path& root, const std::string& repository)
    : folder_(root / ("models--" + std::string(repository).replace(repository.find('/'), 1, "--"))) {}

std::string RepositoryCache::commit_of(const std::string& revision) const {
  if (is_commit_id(revision)) return revision;
  const fs::path path = folder_ / "refs" / revision;
  const std::string commit(fs::is_regular_file(path) ? trim(read_file(path)) : "");
  return is_commit_id(commit) ? commit : "";
}

void RepositoryCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path path = folder_ / "refs" / revision;
  make_folder(path.parent_path());
  write_file(path, commit);
}

std::optional<Listing> RepositoryCache::saved_listing(const std::string& commit) const {
  for (const char* owner : {kOurListings, kSharedListings}) {
    try {
      return read_cached_listing(folder_ / owner / (commit + ".json"));
    } catch (const Error&) {
      continue;
    }
  }
  return std::nullopt;
}

Listing RepositoryCache::present_files(const std::string& commit) const {
  Listing present;
  std::error_code no_snapshot;
  for (const auto& entry : fs::recursive_directory_iterator(snapshot(commit), no_snapshot)) {
    if (entry.is_regular_file()) present[entry.path().lexically_relative(snapshot(commit))] = {entry.file_size()};
  }
  return present;
}

void RepositoryCache::save_listing(const std::string& commit, const Listing& listing) const {
  const fs::path path = folder_ / kOurListings / (commit + ".json");
  if (fs::exists(path)) return;
  make_folder(path.parent_path());
  write_file(path, format_cached_listing(listing));
  // Version 1 of our cache kept the list in trees/. huggingface_hub's own are readable by their owner alone.
  const fs::path shared = folder_ / kSharedListings / path.filename();
  std::error_code ignored;
  if ((fs::status(shared, ignored).permissions() & fs::perms::group_read) != fs::perms::none)
    fs::remove(shared, ignored);
}

bool RepositoryCache::provide(const std::string& commit, const std::string& name, const ListedFile& file) const {
  const fs::path link = snapshot(commit) / name;
  if (has_size(link, file.size)) return true;
  if (!has_size(blob(file), file.size)) return false;
  make_folder(link.parent_path());
  std::error_code error;
  if (!has_size(link, file.size)) fs::remove(link, error);
  fs::create_symlink(blob(file).lexically_relative(link.parent_path()), link, error);
  if (error && error != std::errc::file_exists) fs::rename(blob(file), link);  // a file system without links
  return true;
}

void RepositoryCache::require_space(uint64_t bytes) const {
  make_folder(folder_ / "blobs");
  std::error_code unknown;
  const uint64_t available = fs::space(folder_ / "blobs", unknown).available;
  if (!unknown && available < bytes) {
    fail("the download needs {} but the disk of {} has {} free; free some space, or set HF_HOME to another disk",
         format_bytes(bytes), folder_.parent_path().string(), format_bytes(available));
  }
}

std::unique_ptr<File> RepositoryCache::lock(const std::string& name, const ListedFile& file) const {
  const fs::path locks = folder_.parent_path() / ".locks" / folder_.filename();
  make_folder(locks);
  const fs::path path = locks / (file.checksum() + ".lock");
  // Other users of a shared cache must be able to take the lock, whatever our umask, and we must be able to take
  // theirs.
  const bool is_closed = access(path.c_str(), W_OK) != 0 && errno == EACCES && fs::exists(path);
  auto lock = std::make_unique<File>(path, is_closed ? O_RDONLY : O_RDWR | O_CREAT);
  fchmod(lock->descriptor(), 0664);
  // Where the file system has no locks, the download goes on without one.
  if (flock(lock->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    log_info("Waiting for another process that is downloading {}", name);
    while (flock(lock->descriptor(), LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  return lock;
}

}  // namespace lockstep
