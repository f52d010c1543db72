#include "server/request_context.h"

#include <utility>

#include "base/log.h"

namespace lockstep {
namespace {

double in_seconds(std::chrono::duration<double> time) { return time.count(); }

}  // namespace

HttpReply with_headers(HttpReply response, const RequestInfo& info) {
  const bool retry = (response.status == 429 || response.status == 503) && response.headers.empty();
  if (retry) response.headers.emplace_back("Retry-After", "1");
  if (response.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  response.headers.insert(response.headers.end(), info.headers.begin(), info.headers.end());
  return response;
}

RequestContext::RequestContext(std::shared_ptr<HttpExchange> exchange, RequestInfo info, ActiveRequests& active,
                               Metrics& metrics)
    : entry_(active), exchange_(std::move(exchange)), info_(std::move(info)), metrics_(metrics) {}

std::stop_token RequestContext::stop_token() {
  const std::stop_source source;
  const Canceller cancel = [source = source]() mutable { source.request_stop(); };
  exchange_->on_abandoned(cancel);
  entry_.cancel_on_close(cancel);
  return source.get_token();
}

void RequestContext::respond(std::string body, const Usage& usage) {
  record(200, usage);
  exchange_->respond(with_headers({.body = std::move(body)}, info_));
}

void RequestContext::refuse(const ApiError& error, HttpHeaders headers, const Usage& usage) {
  record(error.status, usage);
  exchange_->respond(with_headers(
      {.status = error.status, .body = error_body(error, info_.dialect), .headers = std::move(headers)}, info_));
}

void RequestContext::refuse(const std::exception_ptr& cause) { refuse(error_for(cause)); }

void RequestContext::start(const ServedModel& model, PendingReply reply) {
  writer_ = std::move(reply.writer);
  wants_stream_ = reply.stream;
  last_progress_.resize(reply.request.sequences());
  const auto self = shared_from_this();
  const Canceller cancel = generate(model, std::move(reply.request), self,
                                    [self](std::function<void()> task) { self->exchange_->post(std::move(task)); });
  exchange_->on_abandoned(cancel);
  entry_.cancel_on_close(cancel);
}

void RequestContext::on_accepted() {
  if (!wants_stream_) return;
  exchange_->open_stream(info_.headers, writer_->keep_alive());
  is_stream_open_ = true;
  write(writer_->begin());
}

void RequestContext::on_progress(const Transcript& transcript, const Progress& progress) {
  time_tokens(progress);
  if (is_stream_open_) write(writer_->advance(transcript, progress));
}

void RequestContext::on_finished(Transcript& transcript) {
  if (is_stream_open_) return end_stream(200, writer_->end(transcript), transcript.usage);
  respond(writer_->whole(transcript), transcript.usage);
}

void RequestContext::on_failed(const Transcript& transcript, std::exception_ptr cause) {
  const ApiError error = error_for(cause);
  if (is_stream_open_) return end_stream(error.status, writer_->fail(transcript, error), transcript.usage);
  refuse(error, {}, transcript.usage);
}

ApiError RequestContext::error_for(const std::exception_ptr& cause) const {
  ApiError error = to_api_error(cause, info_.dialect);
  if (error.status == 500) log_error("a request failed: {}", error.what());
  if (error.status == 503 && exchange_->client_gone()) return client_gone();  // That is what cancelled it.
  return error;
}

void RequestContext::write(std::string events) {
  if (!events.empty()) exchange_->write(std::move(events));
}

void RequestContext::end_stream(int status, std::string events, const Usage& usage) {
  record(status, usage);
  write(std::move(events));
  exchange_->close_stream();
}

void RequestContext::time_tokens(const Progress& progress) {
  const auto now = Clock::now();
  const auto previous = std::exchange(last_progress_[progress.choice], now);
  if (progress.tokens == 0) return;
  if (!progress.first) return metrics_.per_token.observe(in_seconds(now - previous) / progress.tokens, progress.tokens);
  const double seconds = in_seconds(now - info_.arrived);
  metrics_.first_token.observe(seconds);
  if (!first_token_seconds_) first_token_seconds_ = seconds;
}

void RequestContext::record(int status, const Usage& usage) {
  const double seconds = in_seconds(Clock::now() - info_.arrived);
  metrics_.count_request(info_.route, status);
  std::string details;
  if (first_token_seconds_) {
    if (status == 200) metrics_.request_duration.observe(seconds);
    details = fmt::format(", {} prompt tokens ({} cached), {} generated, first after {:.3f} s", usage.prompt_tokens,
                          usage.cached_tokens, usage.reply_tokens, *first_token_seconds_);
  }
  log_line(status == 500 ? LogLevel::kError : LogLevel::kInfo,
           fmt::format("{} {} {} in {:.3f} s{}", info_.request_id, info_.route, status, seconds, details));
}

}  // namespace lockstep
