#include "hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"

namespace lockstep {
namespace {

template <class Function>
Function* curl_function(const char* name) {
  static void* const library = [] {
    void* opened = dlopen("libcurl.so.4", RTLD_NOW);
    if (opened == nullptr) opened = dlopen("libcurl-gnutls.so.4", RTLD_NOW);
    if (opened == nullptr) fail("downloading needs libcurl, which is not installed (apt install libcurl4)");
    return opened;
  }();
  void* function = dlsym(library, name);
  if (function == nullptr) fail("this libcurl has no {}", name);
  return reinterpret_cast<Function*>(function);
}

// Loaded on first use: libcurl brings about thirty libraries with it, which a start from the cache should not wait for.
struct Curl {
  // Older releases cannot start up from several threads at once.
  Curl() {
    const auto start = curl_function<decltype(curl_global_init)>("curl_global_init");
    if (start(CURL_GLOBAL_DEFAULT) != CURLE_OK) fail("libcurl could not start");
  }

  decltype(&curl_easy_init) create = curl_function<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_cleanup) destroy = curl_function<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  decltype(&curl_easy_setopt) set = curl_function<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = curl_function<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_getinfo) info = curl_function<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
};

// Faults of the network, unlike those of an address or a certificate.
bool may_pass(CURLcode code) {
  constexpr std::array kCodes = {CURLE_COULDNT_RESOLVE_PROXY,
                                 CURLE_COULDNT_RESOLVE_HOST,
                                 CURLE_COULDNT_CONNECT,
                                 CURLE_OPERATION_TIMEDOUT,
                                 CURLE_SSL_CONNECT_ERROR,
                                 CURLE_GOT_NOTHING,
                                 CURLE_SEND_ERROR,
                                 CURLE_RECV_ERROR,
                                 CURLE_HTTP2,
                                 CURLE_HTTP2_STREAM};
  return std::find(kCodes.begin(), kCodes.end(), code) != kCodes.end();
}

// The hub sends `RateLimit: "api";r=REMAINING;t=SECONDS` with every answer; it is the cause only if nothing remains.
std::optional<int> seconds_to_wait(const HttpResponse& response) {
  std::string limit = response.header("ratelimit");
  std::erase(limit, ' ');
  constexpr std::string_view kSpent = ";r=0;t=";
  if (const size_t spent = limit.find(kSpent); response.status == 429 && spent != std::string::npos) {
    limit.erase(0, spent + kSpent.size());
    return whole_number(limit.substr(0, limit.find_first_of(";,")));
  }
  return whole_number(response.header("retry-after"));
}

int pause_seconds(const TransientError& error, int failures) {
  constexpr int kLongestPauseSeconds = 3600;  // the hub's rate limits last five minutes
  if (!error.seconds_to_wait) return failures == 0 ? 0 : 1 << std::min(failures - 1, 3);
  if (*error.seconds_to_wait > kLongestPauseSeconds) {
    fail("{}; it asks for a pause of {}", error.what(), format_duration(*error.seconds_to_wait));
  }
  return *error.seconds_to_wait + 1;  // the server rounds down
}

void sleep_unless_stopped(int seconds, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::seconds(seconds), [] { return false; });
}

class Transfer {
 public:
  explicit Transfer(const BodySink& sink) : sink_(sink) {}

  HttpResponse run(const HubSettings& settings, const HttpGet& request) {
    const std::string& url = request.url;
    static const Curl curl;
    const std::unique_ptr<CURL, decltype(curl.destroy)> handle(curl.create(), curl.destroy);
    if (!handle) fail("libcurl could not start");
    const auto set = [&](CURLoption option, auto value) { curl.set(handle.get(), option, value); };
    const std::string origin = origin_of(url);
    std::array<char, CURL_ERROR_SIZE> reason = {};
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_USERAGENT, "lockstep");
    set(CURLOPT_ERRORBUFFER, reason.data());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, 512L << 10);
    set(CURLOPT_CONNECTTIMEOUT, long{settings.stall_seconds});
    set(CURLOPT_LOW_SPEED_TIME, long{settings.stall_seconds});
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_HEADERFUNCTION, &Transfer::receive<&Transfer::on_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &Transfer::receive<&Transfer::on_body>);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, &Transfer::should_stop);
    set(CURLOPT_XFERINFODATA, &request.stop);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    set(CURLOPT_QUICK_EXIT, 1L);  // or a silent name server outlasts the timeout
#endif
    if (!request.range.empty()) set(CURLOPT_RANGE, request.range.c_str());
    if (!settings.ca_bundle.empty()) set(CURLOPT_CAINFO, settings.ca_bundle.c_str());
    if (url.starts_with("http:") && !settings.http_proxy.empty()) set(CURLOPT_PROXY, settings.http_proxy.c_str());
    if (!settings.token.empty() && origin == origin_of(settings.endpoint)) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    }

    const CURLcode code = curl.perform(handle.get());
    if (failure_) std::rethrow_exception(failure_);
    if (code != CURLE_OK && response_.status == 0) {
      if (may_pass(code)) fail<TransientError>("cannot reach {}: {}", origin, reason.data());
      fail("cannot reach {}: {}", origin, reason.data());
    }
    if (code != CURLE_OK) fail<TransientError>("the transfer from {} broke off: {}", origin, reason.data());
    if (response_.status == 408 || response_.status == 429 || response_.status >= 500) {
      throw TransientError(
          fmt::format("{} answered with status {}{}", origin, response_.status, response_.explanation()),
          seconds_to_wait(response_));
    }
    const char* target = nullptr;
    curl.info(handle.get(), CURLINFO_REDIRECT_URL, &target);
    response_.headers["location"] = target != nullptr ? target : "";
    return response_;
  }

 private:
  static int should_stop(const std::stop_token* stop, curl_off_t /*expected*/, curl_off_t /*received*/,
                         curl_off_t /*to_send*/, curl_off_t /*sent*/) {
    return stop->stop_requested() ? 1 : 0;
  }

  // An exception must not pass through libcurl, so it waits in `failure_`.
  template <void (Transfer::*kHandler)(std::string_view)>
  static size_t receive(char* data, size_t /*one*/, size_t size, Transfer* self) {
    try {
      (self->*kHandler)({data, size});
      return size;
    } catch (...) {
      self->failure_ = std::current_exception();
      return size + 1;
    }
  }

  void on_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response_ = {.status = std::atoi(std::string(line.substr(line.find(' ') + 1)).c_str())};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      response_.headers[to_lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
  }

  void on_body(std::string_view bytes) {
    if (response_.is_success()) sink_(response_, bytes);
  }

  const BodySink& sink_;
  HttpResponse response_;
  std::exception_ptr failure_;
};

}  // namespace

std::string origin_of(const std::string& url) {
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    fail("'{}' is not an http or https address", url.substr(0, url.find('?')));
  }
  return to_lower(url.substr(0, url.find_first_of("/?#", url.find("//") + 2)));
}

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::string HttpResponse::explanation() const {
  constexpr size_t kMaxBytes = 500;
  const std::string message = header("x-error-message");
  return message.empty() ? "" : ": " + escape_controls(message.substr(0, kMaxBytes));
}

HttpResponse http_get(const HubSettings& settings, HttpGet request, const BodySink& sink) {
  constexpr int kMaxRedirects = 10;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    if (request.check_address) request.check_address(request.url);
    HttpResponse response = Transfer(sink).run(settings, request);
    const std::string target = response.header("location");
    if (target.empty()) return response;
    if (request.url.starts_with("https:") && !target.starts_with("https:")) {
      fail("{} redirects to {}, which is not encrypted", origin_of(request.url), origin_of(target));
    }
    request.url = target;
  }
  fail("{} redirects more than {} times", origin_of(request.url), kMaxRedirects);
}

void with_retries(int retries, const std::function<void()>& attempt, const std::function<uint64_t()>& progress,
                  const std::stop_token& stop) {
  uint64_t furthest = progress();
  for (int failures = 1;; ++failures) {
    try {
      return attempt();
    } catch (const TransientError& error) {
      if (progress() > furthest) {
        furthest = progress();
        failures = 0;
      }
      if (failures > retries || stop.stop_requested()) throw;
      const int seconds = pause_seconds(error, failures);
      log_warning("{}; trying again{}", error.what(), seconds == 0 ? "" : " in " + format_duration(seconds));
      sleep_unless_stopped(seconds, stop);
    }
  }
}

std::string url_encode(std::string_view text, std::string_view keep) {
  std::string encoded;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = (byte < 0x80 && std::isalnum(byte) != 0) || keep.find(letter) != std::string_view::npos;
    encoded += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace lockstep
