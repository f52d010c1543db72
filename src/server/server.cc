#include "server/server.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "server/api/json_writer.h"
#include "server/api/request_body.h"
#include "server/api/routes.h"
#include "server/chat_page.h"
#include "server/visit.h"
#include "server/worker_pool.h"

namespace lockstep {
namespace {

// Parsing, templates, tokenizing and grammars run here, where a slow request holds up no stream.
constexpr int kPreparingThreads = 8;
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

bool is_probe(std::string_view path) { return path == "/health" || path == "/ready" || path == "/api/hello"; }

}  // namespace

class Server::Front : public HttpHandler {
 public:
  explicit Front(const ServerOptions& options)
      : keys_(options.keys),
        host_(options.host),
        public_metrics_(options.public_metrics),
        http_(options.host, options.port, options.limits) {
    for (const std::string& origin : options.allowed_origins) {
      origins_.push_back(to_lower(origin.ends_with('/') ? origin.substr(0, origin.size() - 1) : origin));
    }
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

  std::optional<HttpReply> screen(const HttpRequest& head) override {
    if (!is_foreign(head) && (is_public(head) || keys_.identify(head))) return std::nullopt;
    if (is_foreign(head)) {
      return refusal(label_of(head), {403, fmt::format("requests from the web origin {:.200} are not allowed; "
                                                       "start the server with --allow-origin to permit them",
                                                       head.header("origin"))});
    }
    return refusal(label_of(head), {401, "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key`",
                                    "invalid_api_key"});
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
    const int tenant = keys_.identify(request).value_or(0);
    if (const int wait = route->generates ? keys_.take_turn(tenant, label.arrived) : 0; wait > 0) {
      const ApiError error(429, fmt::format("this key's rate limit is reached; retry in {} s", wait),
                           "rate_limit_exceeded");
      return exchange->respond(refusal(label, error, {{"Retry-After", std::to_string(wait)}}));
    }
    // The visit is counted before the check, so that stop() either waits for it or has it refused.
    auto visit = std::make_shared<Visit>(std::move(exchange), std::move(label), book_, metrics_);
    if (draining_) return fail_visit(*visit, shutting_down());
    preparers_.post([this, route, tenant, visit = std::move(visit), body = std::move(request.body)]() mutable {
      prepare(*route, std::move(body), tenant, visit);
    });
  }

 private:
  void end_loading() {
    loading_ = false;
    loading_.notify_all();
  }

  bool ready() const { return model_ != nullptr && !draining_; }

  bool is_public(const HttpRequest& request) const {
    if (request.path == "/metrics" && public_metrics_) return true;
    return request.method == "OPTIONS" || is_probe(request.path) || find_page_file(request.path) != nullptr;
  }

  bool is_listed(std::string_view origin) const {
    return std::any_of(origins_.begin(), origins_.end(),
                       [&](const std::string& listed) { return listed == "*" || listed == origin; });
  }

  // Leaving out CORS headers only hides the response from a page; the request itself must be refused too.
  bool is_foreign(const HttpRequest& request) const {
    const std::string_view origin = request.header("origin");
    return !origin.empty() && !is_listed(origin) &&
           !is_own_origin(origin, request.header("host"), keys_.empty() && http_.loopback_only());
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
    if (file == nullptr && !is_probe(request.path) && request.path != "/metrics") {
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

  static void fail_visit(Visit& visit, const ApiError& error) {
    visit.finish(error.status, error_body(error, visit.label().dialect), {});
  }

  void prepare(const ApiRoute& route, std::string text, int tenant, const std::shared_ptr<Visit>& visit) {
    loading_.wait(true);
    if (visit->client_gone()) return visit->finish(kStatusAbandoned, {}, {});
    try {
      const ServedModel* model = model_;
      if (model == nullptr) throw shutting_down();
      const Stamp stamp{.id = random_id(), .created = std::time(nullptr), .seed = random_seed(), .tenant = tenant};
      const bool has_body = route.method == "POST";
      const Json body = has_body ? parse_request_body(std::move(text)) : Json();
      ApiAnswer result = answer(route, {*model, has_body ? Field(body) : Field(), stamp});
      if (Task* task = std::get_if<Task>(&result)) return generate(*model, std::move(*task), route.dialect, visit);
      visit->finish(200, std::move(std::get<std::string>(result)), {});
    } catch (const std::exception&) {
      fail_visit(*visit, current_api_error(route.dialect));
    }
  }

  KeyRing keys_;
  std::string host_;
  bool public_metrics_;
  std::vector<std::string> origins_;
  Metrics metrics_;
  VisitBook book_;
  std::atomic<const ServedModel*> model_ = nullptr;
  std::atomic<bool> loading_ = true;
  std::atomic<bool> draining_ = false;
  HttpServer http_;
  WorkerPool preparers_{kPreparingThreads};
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
