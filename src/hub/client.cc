#include "hub/client.h"

#include <optional>

#include "base/progress.h"
#include "hub/partial_file.h"

namespace lockstep {
namespace {

constexpr size_t kMaxAnswerBytes = size_t{64} << 20;
constexpr int kMaxListingPages = 100;  // of 1,000 files each

// The target of `Link: <URL>; rel="next"`.
std::string next_page(const HttpResponse& response) {
  const std::string links = response.header("link");
  const size_t end = links.find(">; rel=\"next\"");
  if (end == std::string::npos) return "";
  const size_t start = links.rfind('<', end) + 1;
  return links.substr(start, end - start);
}

}  // namespace

HubClient::HubClient(HubSettings settings, HubReference reference)
    : settings_(std::move(settings)), reference_(std::move(reference)) {}

std::string HubClient::fetch_commit() const {
  const std::string url = fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, reference_.repository,
                                      url_encode(reference_.revision));
  HttpResponse response;
  return parse_commit(fetch_text(url, response), "the hub's answer for " + reference_.repository);
}

Listing HubClient::fetch_listing(const std::string& commit) const {
  std::string url =
      fmt::format("{}/api/models/{}/tree/{}?recursive=true", settings_.endpoint, reference_.repository, commit);
  Listing listing;
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxListingPages) fail("the listing of {} has more than {} pages", reference_.repository, page);
    HttpResponse response;
    add_listing_page(fetch_text(url, response), "the listing of " + reference_.repository, listing);
    url = next_page(response);
  }
  return listing;
}

void HubClient::download(const std::string& commit, const std::string& name, const ListedFile& file,
                         const std::filesystem::path& target) const {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, reference_.repository, commit, url_encode(name, "-_.~/"));
  PartialFile partial(target, file);

  const auto attempt = [&] {
    const uint64_t offset = partial.size();
    std::optional<ProgressBar> progress;
    const auto append = [&](const HttpResponse& response, std::string_view bytes) {
      if (!progress) {
        if (response.status != 206) partial.clear();  // the server ignored the range
        progress.emplace(name, file.size, ProgressBar::Unit::kBytes, partial.size());
      }
      if (partial.size() + bytes.size() > file.size) {
        partial.clear();
        fail<TransientError>("{} is longer than its listed {} bytes", name, file.size);
      }
      partial.append(bytes);
      progress->advance(bytes.size());
    };
    if (offset < file.size) {
      const HttpResponse response = http_get(settings_, url, offset, append);
      if (response.status == 416) {
        partial.clear();
      } else {
        check_status(response, name + " in " + reference_.repository);
      }
    }
    if (partial.size() < file.size)
      fail<TransientError>("{} ended after {} of {} bytes", name, partial.size(), file.size);
    if (partial.commit_if_intact()) return;
    // Bytes kept from an earlier run may be the cause; otherwise the same download would fail the same way.
    if (offset > 0) fail<TransientError>("the resumed {} does not match its checksum", name);
    fail("{} from {} does not match its checksum, so it was discarded", name, reference_.repository);
  };
  with_retries(attempt, [&] { return partial.size(); });
}

std::string HubClient::fetch_text(const std::string& url, HttpResponse& response) const {
  std::string text;
  const auto append = [&](const HttpResponse& /*response*/, std::string_view bytes) {
    text += bytes;
    if (text.size() > kMaxAnswerBytes) fail("the hub's answer for {} is over 64 MiB", reference_.repository);
  };
  const auto attempt = [&] {
    text.clear();
    response = http_get(settings_, url, 0, append);
  };
  with_retries(attempt, [] { return 0; });
  check_status(response, reference_.repository);
  return text;
}

void HubClient::check_status(const HttpResponse& response, const std::string& subject) const {
  if (response.is_success()) return;
  const std::string code = response.header("x-error-code");
  if (code == "RevisionNotFound") fail("{} has no revision '{}'", reference_.repository, reference_.revision);
  const std::string_view access =
      settings_.token.empty() ? "set HF_TOKEN or run `hf auth login`" : "check that your token may read it";
  if (code == "GatedRepo") {
    fail("{0} is gated: accept its terms at {1}/{0} and {2}", reference_.repository, settings_.endpoint, access);
  }
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    fail("{} was not found or not allowed (status {}): check the name, and if the model is private, {}", subject,
         response.status, access);
  }
  fail("the hub answered with status {} for {}", response.status, subject);
}

}  // namespace lockstep
