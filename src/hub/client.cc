#include "hub/client.h"

#include <nlohmann/json.hpp>

#include "base/field.h"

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

std::string HubClient::fetch_commit() const {
  const std::string url = fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, reference_.repository,
                                      url_encode(reference_.revision));
  HttpResponse response;
  const std::string source = "the hub's answer for " + reference_.repository;
  std::string commit = Field(parse_json(fetch_text(url, response), source), source)["sha"].string();
  if (!is_commit_id(commit)) fail("{} has no valid commit id", source);
  return commit;
}

Listing HubClient::fetch_listing(const std::string& commit) const {
  std::string url =
      fmt::format("{}/api/models/{}/tree/{}?recursive=true", settings_.endpoint, reference_.repository, commit);
  const std::string source = "the listing of " + reference_.repository;
  Listing listing;
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxListingPages) fail("{} has more than {} pages", source, page);
    HttpResponse response;
    const Field answer(Json::object({{"files", parse_json(fetch_text(url, response), source)}}), source);
    for (const Field& entry : answer["files"].items()) {
      if (entry["type"].string() != "file") continue;
      const std::string sha256 = entry["lfs"] ? entry["lfs"]["oid"].string() : "";
      add_listed_file(entry["path"].string(),
                      {entry["size"].bits(), entry["oid"].string(), sha256, entry["xetHash"].string_or("")}, source,
                      listing);
    }
    url = next_page(response);
  }
  return listing;
}

RemoteFile HubClient::remote_file(const std::string& commit, const std::string& name) const {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, reference_.repository, commit, url_encode(name, "-_.~/"));
  const auto get = [this, url, name](const std::string& range, const std::stop_token& stop, const BodySink& sink) {
    const HttpResponse response = http_get(settings_, {url, range, stop}, sink);
    check_status(response, name + " in " + reference_.repository);
  };
  return {name, reference_.repository, settings_.retries, get};
}

std::string HubClient::fetch_text(const std::string& url, HttpResponse& response) const {
  std::string text;
  const auto append = [&](const HttpResponse& /*response*/, std::string_view bytes) {
    text += bytes;
    if (text.size() > kMaxAnswerBytes) fail("the hub's answer for {} is over 64 MiB", reference_.repository);
  };
  const auto attempt = [&] {
    text.clear();
    response = http_get(settings_, {url}, append);
  };
  with_retries(settings_.retries, attempt, [] { return 0; });
  check_status(response, reference_.repository);
  return text;
}

void HubClient::check_status(const HttpResponse& response, const std::string& subject) const {
  if (response.is_success()) return;
  const std::string code = response.header("x-error-code");
  if (code == "RevisionNotFound") fail("{} has no revision '{}'", reference_.repository, reference_.revision);
  const std::string_view access =
      settings_.token.empty() ? "set HF_TOKEN or run `hf auth login`" : "check that your token may read it";
  const std::string said = response.explanation();
  if (code == "GatedRepo") {
    fail("{0} is gated: accept its terms at {1}/{0} and {2} (status {3}{4})", reference_.repository, settings_.endpoint,
         access, response.status, said);
  }
  // To someone who is not logged in, the hub also answers 401 for a name that does not exist.
  if (response.status == 401 && code != "RepoNotFound" && !settings_.token.empty()) {
    fail("the hub refused your token for {} (status 401{}): set HF_TOKEN to a valid one or run `hf auth login`",
         subject, said);
  }
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    fail("{} was not found or not allowed (status {}{}): check the name, and if the model is private, {}", subject,
         response.status, said, access);
  }
  fail("the hub answered with status {} for {}{}", response.status, subject, said);
}

}  // namespace lockstep
