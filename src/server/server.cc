#include "server/server.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "generate/worker_pool.h"
#include "protocols/json_writer.h"
#include "protocols/request_body.h"
#include "protocols/routes.h"
#include "server/chat_page.h"
#include "server/content_encoding.h"
#include "server/visit.h"

namespace lockstep {
namespace {

// Parsing, templates, tokenizing and grammars run here, where a slow request holds up no stream.
constexpr int kPreparingThreads = 8;
constexpr int kSparePreparingThreads = 8;
constexpr int kNoTenant = -1;
constexpr size_t kMaxRequestIdBytes = 128;
constexpr std::chrono::seconds kFlushGrace{2};
constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'";

std::string random_id() { return fmt::format("{:016x}{:08x}", random_bits(), random_bits() >> 32); }

// A client's own id is kept if it is safe in a header and a log line.
std::string request_id(const HttpRequest& request) {
  const std::string_view given = request.header("x-request-id");
  const bool visible = std::all_of(given.begin(), given.end(), [](char byte) { return byte > ' ' && byte <= '~'; });
  return !given.empty() && given.size() <= kMaxRequestIdBytes && visible ? std::string(given) : "req_" + random_id();
}

bool is_probe_path(std::string_view path) { return path == "/health" || path == "/ready" || path == "/api/hello"; }

}  // namespace

class Server::Front : public HttpHandler {
 public:
  explicit Front(const ServerOptions& options)
      : keys_(options.keys),
        host_(options.host),
        public_metrics_(options.public_metrics),
        limits_(options.limits),
        http_(options.host, options.port, options.limits) {
    for (const std::string& origin : options.allowed_origins) {
      origins_.push_back(to_lower(origin.ends_with('/') ? origin.substr(0, origin.size() - 1) : origin));
    }
    host_names_.push_back(host_name(host_));
    for (const std::string& host : options.allowed_hosts) host_names_.push_back(host_name(host));
    if (keys_.empty() && !http_.loopback_only()) {
      log_warning("listening on {} with no API key: anyone who can reach this machine can use the model; see --api-key",
                  options.host);
    }
    http_.start(*this);
  }

  ~Front() override { stop(); }

  int port() const { return http_.port(); }

  std::string url() const {
    return fmt::format("http://{}:{}", host_.find(':') == std::string::npos ? host_ : "[" + host_ + "]", port());
  }

  void serve(const ServedModel& model) {
    model_ = &model;
    end_loading();
  }

  void begin_drain() { draining_ = true; }
  bool wait_until_drained(std::chrono::milliseconds limit) { return book_.count().wait_for(limit); }

  void stop() {
    begin_drain();
    end_loading();
    book_.interrupt_all();
    book_.count().wait();
    http_.stop(kFlushGrace);
  }

  int tenant_of(const HttpRequest& head) override { return keys_.identify(head).value_or(kNoTenant); }
  bool is_probe(const HttpRequest& head) override { return is_probe_path(head.path); }

  std::optional<HttpReply> screen(const HttpRequest& head) override {
    if (has_foreign_host(head)) {
      return refusal(label_of(head),
                     {403, fmt::format("requests for the host {:.200} are not allowed; start the server "
                                       "with --allow-host or with an API key to permit them",
                                       head.header("host"))});
    }
    if (has_foreign_origin(head)) {
      return refusal(label_of(head), {403, fmt::format("requests from the web origin {:.200} are not allowed; "
                                                       "start the server with --allow-origin to permit them",
                                                       head.header("origin"))});
    }
    if (!is_public(head) && !keys_.identify(head)) {
      return refusal(label_of(head), {401, "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key`",
                                      "invalid_api_key"});
    }
    if (head.method == "POST" && body_encoding(head) == BodyEncoding::kUnsupported) {
      const ApiError error(415,
                           "the request body's encoding is not supported: Content-Encoding may be gzip or deflate, "
                           "and Transfer-Encoding chunked");
      return refusal(label_of(head), error, {{"Accept-Encoding", std::string(kAcceptedEncodings)}});
    }
    return std::nullopt;
  }

  HttpReply refuse(const HttpRequest& head, int status, const std::string& reason) override {
    return refusal(label_of(head), {status, reason});
  }

  void handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) override {
    VisitLabel label = label_of(request);
    const ApiRoute* route = find_api_route(request.path);
    if (request.method == "OPTIONS") return exchange->respond(labelled(preflight(request), label));
    if (route == nullptr) return exchange->respond(answer_locally(request, label));
    if (route->method != (request.method == "HEAD" ? "GET" : request.method)) {
      return exchange->respond(wrong_method(label, route->method));
    }
    // The visit is counted before the check, so that stop() either waits for it or has it refused.
    auto visit = std::make_shared<Visit>(std::move(exchange), std::move(label), book_, metrics_);
    if (const std::optional<std::string> failure = device_failure()) return visit->refuse({503, *failure});
    if (draining_) return visit->refuse(shutting_down());
    // One sequence is counted at once, so that a key beyond its limit causes no work.
    const int tenant = tenant_of(request);
    if (route->generates && !charge(*visit, tenant, 1, 0)) return;
    auto task = [this, route, tenant, visit = std::move(visit), request = std::move(request)]() mutable {
      prepare(*route, request, tenant, visit);
    };
    preparers_.post(std::move(task), tenant);
  }

 private:
  void end_loading() {
    loading_ = false;
    loading_.notify_all();
  }

  std::optional<std::string> device_failure() const {
    const ServedModel* model = model_;
    return model == nullptr ? std::nullopt : model->engine.device_failure();
  }

  bool ready() const { return model_ != nullptr && !draining_ && !device_failure(); }

  bool is_public(const HttpRequest& request) const {
    if (request.path == "/metrics" && public_metrics_) return true;
    return request.method == "OPTIONS" || is_probe_path(request.path) || find_page_file(request.path) != nullptr;
  }

  bool is_listed(std::string_view origin) const {
    return std::any_of(origins_.begin(), origins_.end(),
                       [&](const std::string& listed) { return listed == "*" || listed == origin; });
  }

  // Leaving out CORS headers only hides the response from a page; the request itself must be refused too.
  bool has_foreign_origin(const HttpRequest& request) const {
    const std::string_view origin = request.header("origin");
    return !origin.empty() && !is_listed(origin) && !is_own_origin(origin, request.header("host"));
  }

  // A page that has pointed its own name at this machine sends no Origin with a GET.
  bool has_foreign_host(const HttpRequest& request) const {
    if (!keys_.empty() || !http_.loopback_only()) return false;
    const std::string name = host_name(request.header("host"));
    const auto allows = [&](const std::string& listed) { return listed == "*" || listed == name; };
    return !is_local_name(name) && std::none_of(host_names_.begin(), host_names_.end(), allows);
  }

  VisitLabel label_of(const HttpRequest& request) const {
    const ApiRoute* route = find_api_route(request.path);
    const bool anthropic =
        route != nullptr && route->method == "POST"
            ? route->dialect == Dialect::kAnthropic
            : request.path.starts_with("/v1/messages") || !request.header("anthropic-version").empty();
    VisitLabel label{.request_id = request_id(request),
                     .route = route == nullptr ? "other" : route->path,
                     .dialect = anthropic ? Dialect::kAnthropic : Dialect::kOpenAi};
    label.headers.emplace_back("X-Request-Id", label.request_id);
    if (anthropic) label.headers.emplace_back("Request-Id", label.request_id);
    if (!origins_.empty()) label.headers.emplace_back("Vary", "Origin");
    if (const std::string_view origin = request.header("origin"); !origin.empty() && is_listed(origin)) {
      label.headers.emplace_back("Access-Control-Allow-Origin", origin);
      label.headers.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Request-Id, Retry-After");
    }
    return label;
  }

  static HttpReply preflight(const HttpRequest& request) {
    return {.status = 204,
            .headers = {{"Access-Control-Allow-Methods", "GET, POST"},
                        {"Access-Control-Allow-Headers", std::string(request.header("access-control-request-headers"))},
                        {"Access-Control-Max-Age", "600"}}};
  }

  HttpReply refusal(const VisitLabel& label, const ApiError& error, HttpHeaders headers = {}) {
    metrics_.count_request(label.route, error.status);
    log_info("{} {} {}", label.request_id, label.route, error.status);
    return labelled({.status = error.status, .body = error_body(error, label.dialect), .headers = std::move(headers)},
                    label);
  }

  HttpReply wrong_method(const VisitLabel& label, std::string_view allowed) {
    return refusal(label, {405, fmt::format("this route takes {} requests", allowed)},
                   {{"Allow", std::string(allowed)}});
  }

  // Probes, metrics and the chat page, none of which waits for the model.
  HttpReply answer_locally(const HttpRequest& request, const VisitLabel& label) {
    const PageFile* file = find_page_file(request.path);
    if (file == nullptr && !is_probe_path(request.path) && request.path != "/metrics") {
      const bool lacks_prefix = find_api_route("/v1" + request.path) != nullptr;
      return refusal(label, {404, fmt::format("there is no route {:.200}{}", request.path,
                                              lacks_prefix ? "; the base URL must end in /v1" : "")});
    }
    if (request.method != "GET" && request.method != "HEAD") return wrong_method(label, "GET");
    if (file != nullptr) {
      return labelled(
          {.content_type = std::string(file->content_type),
           .body = std::string(file->text),
           .headers = {{"Content-Security-Policy", std::string(kPagePolicy)}, {"Cache-Control", "no-cache"}}},
          label);
    }
    return labelled(request.path == "/metrics" ? scrape() : probe(request.path), label);
  }

  HttpReply probe(std::string_view path) const {
    if (device_failure()) return {.status = 503, .body = JsonWriter().object().field("status", "failed").finish()};
    const std::string_view state = model_ == nullptr ? "loading" : "ok";
    return {.status = path == "/ready" && !ready() ? 503 : 200,
            .body = JsonWriter().object().field("status", draining_ ? "draining" : state).finish()};
  }

  HttpReply scrape() const {
    const ServedModel* model = model_;
    return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
            .body = metrics_.render({.ready = ready(),
                                     .connections = http_.connections(),
                                     .engine = model == nullptr ? EngineStatistics() : model->engine.statistics()})};
  }

  // False if the key's rate limit has refused the visit.
  bool charge(Visit& visit, int tenant, int sequences, int counted) {
    const int wait = keys_.charge(tenant, sequences, counted, KeyRing::Clock::now());
    if (wait == 0) return true;
    const auto refuse = [&](const std::string& message, HttpHeaders headers) {
      visit.refuse({429, message, "rate_limit_exceeded"}, std::move(headers));
    };
    if (sequences > keys_.rate(tenant)) {
      refuse(fmt::format("the request has {} sequences (prompts x n), but this key's rate limit is {} a minute",
                         sequences, keys_.rate(tenant)),
             {{"X-Should-Retry", "false"}});
    } else {
      refuse(fmt::format("this key's rate limit is reached; retry in {} s", wait),
             {{"Retry-After", std::to_string(wait)}});
    }
    return false;
  }

  std::string take_body(HttpRequest& request, Visit& visit) const {
    if (body_encoding(request) == BodyEncoding::kPlain) return std::move(request.body);
    std::string text = inflate_body(std::exchange(request.body, {}), limits_.body_bytes);
    if (!visit.hold_body_bytes(text.size())) throw ApiError(429, limits_.bodies_are_full());
    return text;
  }

  void start(const ServedModel& model, Task task, int tenant, const std::shared_ptr<Visit>& visit) {
    const int sequences = static_cast<int>(task.requests.size()) * task.requests.front().choices;
    if (sequences > 1 && !charge(*visit, tenant, sequences, 1)) return;
    for (Request& request : task.requests) request.tenant = tenant;
    generate(model, std::move(task), visit->label().dialect, visit);
  }

  void prepare(const ApiRoute& route, HttpRequest& request, int tenant, const std::shared_ptr<Visit>& visit) {
    loading_.wait(true);
    if (visit->client_gone()) return visit->finish(kStatusAbandoned, {}, {});
    try {
      const ServedModel* model = model_;
      if (model == nullptr) throw shutting_down();
      const Stamp stamp{.id = random_id(), .created = std::time(nullptr), .seed = random_seed(), .tenant = tenant};
      const bool has_body = route.method == "POST";
      const Json body = has_body ? parse_request_body(take_body(request, *visit)) : Json();
      ApiAnswer result = answer(route, {*model, has_body ? Field(body) : Field(), stamp});
      if (Task* task = std::get_if<Task>(&result)) return start(*model, std::move(*task), tenant, visit);
      visit->finish(200, std::move(std::get<std::string>(result)), {});
    } catch (const std::exception&) {
      visit->refuse(current_api_error(route.dialect));
    }
  }

  KeyRing keys_;
  std::string host_;
  bool public_metrics_;
  HttpLimits limits_;
  std::vector<std::string> origins_;
  std::vector<std::string> host_names_;
  Metrics metrics_;
  VisitBook book_;
  std::atomic<const ServedModel*> model_ = nullptr;
  std::atomic<bool> loading_ = true;
  std::atomic<bool> draining_ = false;
  HttpServer http_;
  WorkerPool preparers_{kPreparingThreads, kSparePreparingThreads};
};

Server::Server(const ServerOptions& options) : front_(std::make_unique<Front>(options)) {}
Server::~Server() = default;

int Server::port() const { return front_->port(); }
std::string Server::url() const { return front_->url(); }
void Server::serve(const ServedModel& model) { front_->serve(model); }
void Server::begin_drain() { front_->begin_drain(); }
bool Server::wait_until_drained(std::chrono::milliseconds limit) { return front_->wait_until_drained(limit); }
void Server::stop() { front_->stop(); }

}  // namespace lockstep
