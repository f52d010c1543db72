#include "server/visit.h"

#include <utility>

#include "base/log.h"

namespace lockstep {

HttpReply labelled(HttpReply response, const VisitLabel& label) {
  const bool retry = (response.status == 429 || response.status == 503) && response.headers.empty();
  if (retry) response.headers.emplace_back("Retry-After", "1");
  if (response.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  response.headers.insert(response.headers.end(), label.headers.begin(), label.headers.end());
  return response;
}

void VisitBook::interrupt_all() {
  const std::lock_guard lock(mutex_);
  interrupted_ = true;
  for (const auto& [visit, interrupt] : interrupters_) interrupt();
}

Visit::Visit(std::shared_ptr<HttpExchange> exchange, VisitLabel label, VisitBook& book, Metrics& metrics)
    : ticket_(book.count_), exchange_(std::move(exchange)), label_(std::move(label)), book_(book), metrics_(metrics) {}

Visit::~Visit() {
  const std::lock_guard lock(book_.mutex_);
  book_.interrupters_.erase(this);
}

void Visit::on_interrupted(std::function<void(int status)> stop) {
  exchange_->on_abandoned([stop] { stop(kStatusAbandoned); });
  const std::lock_guard lock(book_.mutex_);
  const auto& interrupt = book_.interrupters_[this] = [this, stop] { exchange_->post([stop] { stop(503); }); };
  if (book_.interrupted_) interrupt();
}

void Visit::open_stream(std::string keep_alive) {
  streaming_ = true;
  exchange_->open_stream(label_.headers, std::move(keep_alive));
}

void Visit::write(std::string events) {
  if (!events.empty()) exchange_->write(std::move(events));
}

void Visit::count_tokens(int count, std::optional<double> waited) {
  if (waited) return metrics_.per_token.observe(*waited / count, count);
  const double seconds = seconds_since_arrival();
  metrics_.first_token.observe(seconds);
  if (!first_token_seconds_) first_token_seconds_ = seconds;
}

void Visit::record(int status, const Usage& usage) {
  const double seconds = seconds_since_arrival();
  metrics_.count_request(label_.route, status);
  std::string details;
  if (first_token_seconds_) {
    if (status == 200) metrics_.request_duration.observe(seconds);
    details = fmt::format(", {} prompt tokens ({} cached), {} generated, first after {:.3f} s", usage.prompt_tokens,
                          usage.cached_tokens, usage.reply_tokens, *first_token_seconds_);
  }
  log_line(status == 500 ? LogLevel::kError : LogLevel::kInfo,
           fmt::format("{} {} {} in {:.3f} s{}", label_.request_id, label_.route, status, seconds, details));
}

void Visit::refuse(const ApiError& error, HttpHeaders headers) {
  record(error.status, {});
  exchange_->respond(labelled(
      {.status = error.status, .body = error_body(error, label_.dialect), .headers = std::move(headers)}, label_));
}

void Visit::finish(int status, std::string text, const Usage& usage) {
  record(status, usage);
  if (streaming_) {
    write(std::move(text));
    exchange_->close_stream();
  } else {
    exchange_->respond(labelled({.status = status, .body = std::move(text)}, label_));
  }
}

double Visit::seconds_since_arrival() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - label_.arrived).count();
}

}  // namespace lockstep
