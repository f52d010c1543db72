#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "generate/active_requests.h"
#include "generate/generation.h"
#include "protocols/routes.h"
#include "server/http/http_server.h"
#include "server/metrics.h"

namespace lockstep {

// What is known of a request from its head, for its response, its log line and its metrics.
struct RequestInfo {
  std::string request_id;
  std::string_view route;  // a fixed name, never the client's text
  Dialect dialect = Dialect::kOpenAi;
  HttpHeaders headers;  // that every response to it carries
  std::chrono::steady_clock::time_point arrived = std::chrono::steady_clock::now();
};

// Adds the request's headers, and those that the status calls for.
HttpReply with_headers(HttpReply response, const RequestInfo& info);

// One API request over HTTP, from its arrival to its log line.
class RequestContext : public Listener, public std::enable_shared_from_this<RequestContext> {
 public:
  RequestContext(std::shared_ptr<HttpExchange> exchange, RequestInfo info, ActiveRequests& active, Metrics& metrics);

  HttpExchange& exchange() const { return *exchange_; }

  // Is stopped once the client has gone or the server stops.
  std::stop_token stop_token();

  // Exactly one of these four answers the request.
  void respond(std::string body, const Usage& usage = {});
  void refuse(const ApiError& error, HttpHeaders headers = {}, const Usage& usage = {});
  void refuse(const std::exception_ptr& cause);
  void start(const ServedModel& model, PendingReply reply);

 private:
  using Clock = std::chrono::steady_clock;

  KeptTokens kept_tokens() const override { return writer_->kept_tokens(wants_stream_); }
  void on_accepted() override;
  void on_progress(const Transcript& transcript, const Progress& progress) override;
  void on_finished(Transcript& transcript) override;
  void on_failed(const Transcript& transcript, std::exception_ptr cause) override;

  ApiError error_for(const std::exception_ptr& cause) const;
  void write(std::string events);
  void end_stream(int status, std::string events, const Usage& usage);
  void time_tokens(const Progress& progress);
  void record(int status, const Usage& usage);

  ActiveRequests::Entry entry_;  // first, so that it is released last
  std::shared_ptr<HttpExchange> exchange_;
  RequestInfo info_;
  Metrics& metrics_;
  std::unique_ptr<ReplyWriter> writer_;
  bool wants_stream_ = false;
  bool is_stream_open_ = false;
  std::optional<double> first_token_seconds_;
  std::vector<Clock::time_point> last_progress_;  // per choice
};

// nginx's status for a client that left before its response. Only logs and metrics show it.
inline ApiError client_gone() { return {499, "the client has gone"}; }

}  // namespace lockstep
