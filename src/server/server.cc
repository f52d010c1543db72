#include "server/server.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/cancelled.h"
#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "protocols/admin/routes.h"
#include "protocols/json_writer.h"
#include "protocols/openai/response_store.h"
#include "protocols/routes.h"
#include "server/chat_page.h"
#include "server/content_encoding.h"
#include "server/fair_pool.h"
#include "server/request_context.h"

namespace lockstep {
namespace {

// Parsing, templates and tokenizing run in one pool, where a slow request holds up no stream. Requests with a schema
// or a grammar to compile move on to a second one, so that they hold up no other kind of request.
constexpr int kPreparingThreads = 8;
constexpr int kSparePreparingThreads = 8;
// Admin requests may wait for the engine, and the one that would let it go on must still find a thread.
constexpr int kAdminThreads = 8;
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

class Server::Impl : public HttpHandler {
 public:
  explicit Impl(const ServerOptions& options)
      : keys_(options.keys, options.admin_keys),
        has_admin_routes_(options.has_admin_routes),
        host_(options.host),
        public_metrics_(options.public_metrics),
        limits_(options.limits),
        responses_(options.stored_response_bytes > 0 ? std::make_unique<ResponseStore>(options.stored_response_bytes)
                                                     : nullptr),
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
    if (has_admin_routes_ && options.admin_keys.empty() && !http_.loopback_only()) {
      log_warning("with no admin key they can also replace its weights, or pause it; see --admin-key");
    }
    http_.start(*this);
  }

  ~Impl() override { stop(); }

  int port() const { return http_.port(); }

  std::string url() const {
    return fmt::format("http://{}:{}", host_.find(':') == std::string::npos ? host_ : "[" + host_ + "]", port());
  }

  void serve(const ServedModel& model) {
    model_ = &model;
    end_loading();
  }

  void begin_drain() { draining_ = true; }
  bool wait_until_drained(std::chrono::milliseconds limit) { return active_.wait_for(limit); }

  void stop() {
    begin_drain();
    end_loading();
    active_.close();
    http_.stop(kFlushGrace);
  }

  int tenant_of(const HttpRequest& head) override { return keys_.identify(head).value_or(kNoTenant); }
  bool is_probe(const HttpRequest& head) override { return is_probe_path(head.path); }

  std::optional<HttpReply> screen(const HttpRequest& head) override {
    if (has_foreign_host(head)) {
      return refusal(info_of(head), {403, fmt::format("requests for the host {:.200} are not allowed; start the server "
                                                      "with --allow-host or with an API key to permit them",
                                                      head.header("host"))});
    }
    if (has_foreign_origin(head)) {
      return refusal(info_of(head), {403, fmt::format("requests from the web origin {:.200} are not allowed; "
                                                      "start the server with --allow-origin to permit them",
                                                      head.header("origin"))});
    }
    if (!is_public(head) && !keys_.identify(head)) {
      return refusal(info_of(head), {401, "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key`",
                                     "invalid_api_key"});
    }
    if (const ApiRoute* route = find_route(head.path);
        route != nullptr && route->is_admin && head.method != "OPTIONS" && !keys_.is_admin(head)) {
      return refusal(info_of(head), {keys_.empty() ? 401 : 403, "this route needs the server's admin key"});
    }
    if (head.method == "POST" && body_encoding(head) == BodyEncoding::kUnsupported) {
      const ApiError error(415,
                           "the request body's encoding is not supported: Content-Encoding may be gzip or deflate, "
                           "and Transfer-Encoding chunked");
      return refusal(info_of(head), error, {{"Accept-Encoding", std::string(kAcceptedEncodings)}});
    }
    return std::nullopt;
  }

  HttpReply refuse(const HttpRequest& head, int status, const std::string& reason) override {
    return refusal(info_of(head), {status, reason});
  }

  void handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) override {
    RequestInfo info = info_of(request);
    const ApiRoute* route = find_route(request.path, request.method);
    if (request.method == "OPTIONS") return exchange->respond(with_headers(preflight(request), info));
    if (route == nullptr) return exchange->respond(answer_locally(request, info));
    if (route->method != (request.method == "HEAD" ? "GET" : request.method)) {
      return exchange->respond(wrong_method(info, route->method));
    }
    // The request counts as active before the check, so that stop() either waits for it or has it refused.
    auto context = std::make_shared<RequestContext>(std::move(exchange), std::move(info), active_, metrics_);
    if (const std::optional<std::string> failure = device_failure()) return context->refuse({503, *failure});
    if (draining_) return context->refuse(shutting_down());
    // One sequence is charged before the body is parsed, so that a key beyond its limit causes no work.
    const int tenant = tenant_of(request);
    if (route->generates && !charge(*context, tenant, 1, 0)) return;
    auto task = [this, route, tenant, context = std::move(context), request = std::move(request)]() mutable {
      read_request(*route, request, tenant, context);
    };
    (route->is_admin ? administrators_ : preparers_).post(tenant, std::move(task));
  }

 private:
  const ApiRoute* find_route(std::string_view path, std::string_view method = {}) const {
    const ApiRoute* route = find_api_route(path, method);
    return route == nullptr && has_admin_routes_ ? find_admin_route(path) : route;
  }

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

  // Against DNS rebinding: a page whose own name now points here sends no Origin with a GET, so check the Host.
  bool has_foreign_host(const HttpRequest& request) const {
    if (!keys_.empty() || !http_.loopback_only()) return false;
    const std::string name = host_name(request.header("host"));
    const auto allows = [&](const std::string& listed) { return listed == "*" || listed == name; };
    return !is_local_name(name) && std::none_of(host_names_.begin(), host_names_.end(), allows);
  }

  RequestInfo info_of(const HttpRequest& request) const {
    const ApiRoute* route = find_route(request.path);
    const bool anthropic =
        route != nullptr && route->method == "POST"
            ? route->dialect == Dialect::kAnthropic
            : request.path.starts_with("/v1/messages") || !request.header("anthropic-version").empty();
    RequestInfo info{.request_id = request_id(request),
                     .route = route == nullptr ? "other" : route->path,
                     .dialect = anthropic ? Dialect::kAnthropic : Dialect::kOpenAi};
    info.headers.emplace_back("X-Request-Id", info.request_id);
    if (anthropic) info.headers.emplace_back("Request-Id", info.request_id);
    if (!origins_.empty()) info.headers.emplace_back("Vary", "Origin");
    if (const std::string_view origin = request.header("origin"); !origin.empty() && is_listed(origin)) {
      info.headers.emplace_back("Access-Control-Allow-Origin", origin);
      info.headers.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Request-Id, Retry-After");
    }
    return info;
  }

  static HttpReply preflight(const HttpRequest& request) {
    return {.status = 204,
            .headers = {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                        {"Access-Control-Allow-Headers", std::string(request.header("access-control-request-headers"))},
                        {"Access-Control-Max-Age", "600"}}};
  }

  HttpReply refusal(const RequestInfo& info, const ApiError& error, HttpHeaders headers = {}) {
    metrics_.count_request(info.route, error.status);
    log_info("{} {} {}", info.request_id, info.route, error.status);
    return with_headers(
        {.status = error.status, .body = error_body(error, info.dialect), .headers = std::move(headers)}, info);
  }

  HttpReply wrong_method(const RequestInfo& info, std::string_view allowed) {
    return refusal(info, {405, fmt::format("this route takes {} requests", allowed)},
                   {{"Allow", std::string(allowed)}});
  }

  // Probes, metrics and the chat page, none of which waits for the model.
  HttpReply answer_locally(const HttpRequest& request, const RequestInfo& info) {
    const PageFile* file = find_page_file(request.path);
    if (file == nullptr && !is_probe_path(request.path) && request.path != "/metrics") {
      if (find_admin_route(request.path) != nullptr) {
        return refusal(info, {404, fmt::format("{} exists only on a server with --weights-folder", request.path)});
      }
      const bool lacks_prefix = find_api_route("/v1" + request.path) != nullptr;
      return refusal(info, {404, fmt::format("there is no route {:.200}{}", request.path,
                                             lacks_prefix ? "; the base URL must end in /v1" : "")});
    }
    if (request.method != "GET" && request.method != "HEAD") return wrong_method(info, "GET");
    if (file != nullptr) {
      return with_headers(
          {.content_type = std::string(file->content_type),
           .body = std::string(file->text),
           .headers = {{"Content-Security-Policy", std::string(kPagePolicy)}, {"Cache-Control", "no-cache"}}},
          info);
    }
    return with_headers(request.path == "/metrics" ? scrape() : probe(request.path), info);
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

  // False if the key's rate limit has refused the request.
  bool charge(RequestContext& context, int tenant, int sequences, int counted) {
    const int wait = keys_.charge(tenant, sequences, counted, KeyRing::Clock::now());
    if (wait == 0) return true;
    const auto refuse = [&](const std::string& message, HttpHeaders headers) {
      context.refuse({429, message, "rate_limit_exceeded"}, std::move(headers));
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

  std::string take_body(HttpRequest& request, HttpExchange& exchange) const {
    if (body_encoding(request) == BodyEncoding::kPlain) return std::move(request.body);
    std::string text = inflate_body(std::exchange(request.body, {}), limits_.body_bytes);
    if (!exchange.hold_body_bytes(text.size())) throw ApiError(429, limits_.bodies_are_full());
    return text;
  }

  void read_request(const ApiRoute& route, HttpRequest& request, int tenant,
                    const std::shared_ptr<RequestContext>& context) {
    loading_.wait(true);
    if (context->exchange().client_gone()) return context->refuse(client_gone());
    try {
      const ServedModel* model = model_;
      if (model == nullptr) throw shutting_down();
      const RequestMetadata metadata{.id = random_id(),
                                     .created = std::time(nullptr),
                                     .tenant = tenant,
                                     .query = request.query,
                                     .path = request.path,
                                     .tenant_id = keys_.lasting_id(tenant),
                                     .responses = responses_.get()};
      const bool has_body = route.method == "POST" && !(route.is_admin && request.body.empty());
      const auto body =
          std::make_shared<const Json>(has_body ? parse_request_body(take_body(request, context->exchange())) : Json());
      ApiAnswer answer = route.answer({*model, has_body ? Field(*body) : Field(), metadata});
      auto* plan = std::get_if<PlannedReply>(&answer);
      if (plan == nullptr) return context->respond(std::move(std::get<std::string>(answer)));
      if (!plan->request.needs_compiling()) return start(*plan, *context, {});
      compilers_.post(tenant, [this, body, context, plan = std::move(*plan), stop = context->stop_token()] {
        start(plan, *context, stop);
      });
    } catch (const std::exception&) {
      context->refuse(std::current_exception());
    }
  }

  void start(const PlannedReply& plan, RequestContext& context, const std::stop_token& stop) {
    try {
      throw_if_stopped(stop);
      PendingReply reply = plan.prepare(stop);
      const int sequences = reply.request.sequences();
      if (sequences == 1 || charge(context, plan.request.tenant, sequences, 1)) {
        context.start(plan.call.model, std::move(reply));
      }
    } catch (const std::exception&) {
      context.refuse(std::current_exception());
    }
  }

  KeyRing keys_;
  bool has_admin_routes_;
  std::string host_;
  bool public_metrics_;
  HttpLimits limits_;
  std::unique_ptr<ResponseStore> responses_;
  std::vector<std::string> origins_;
  std::vector<std::string> host_names_;
  Metrics metrics_;
  ActiveRequests active_;
  std::atomic<const ServedModel*> model_ = nullptr;
  std::atomic<bool> loading_ = true;
  std::atomic<bool> draining_ = false;
  HttpServer http_;
  FairPool administrators_{kAdminThreads, 0};
  FairPool compilers_{kPreparingThreads, kSparePreparingThreads};
  FairPool preparers_{kPreparingThreads, kSparePreparingThreads};
};

Server::Server(const ServerOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Server::~Server() = default;

int Server::port() const { return impl_->port(); }
std::string Server::url() const { return impl_->url(); }
void Server::serve(const ServedModel& model) { impl_->serve(model); }
void Server::begin_drain() { impl_->begin_drain(); }
bool Server::wait_until_drained(std::chrono::milliseconds limit) { return impl_->wait_until_drained(limit); }
void Server::stop() { impl_->stop(); }

}  // namespace lockstep
