#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "generate/generation.h"
#include "generate/work_count.h"
#include "server/http/http_server.h"
#include "server/metrics.h"

namespace lockstep {

// What is known of a request from its head, for its response, its log line and its metrics.
struct VisitLabel {
  std::string request_id;
  std::string_view route;  // a fixed name, never the client's text
  Dialect dialect = Dialect::kOpenAi;
  HttpHeaders headers;  // that every response to it carries
  std::chrono::steady_clock::time_point arrived = std::chrono::steady_clock::now();
};

// Adds the label's headers, and those that the status calls for.
HttpReply labelled(HttpReply response, const VisitLabel& label);

class Visit;

// The visits in progress.
class VisitBook {
 public:
  WorkCount& count() { return count_; }
  // Ends every visit, and any that begins later, with a 503.
  void interrupt_all();

 private:
  friend class Visit;

  WorkCount count_;
  std::mutex mutex_;
  std::map<const Visit*, std::function<void()>> interrupters_;
  bool interrupted_ = false;
};

// One API request over HTTP, from its arrival to its log line.
class Visit : public Recipient {
 public:
  Visit(std::shared_ptr<HttpExchange> exchange, VisitLabel label, VisitBook& book, Metrics& metrics);
  ~Visit() override;

  const VisitLabel& label() const { return label_; }
  bool client_gone() const { return exchange_->client_gone(); }
  bool hold_body_bytes(size_t bytes) { return exchange_->hold_body_bytes(bytes); }
  // Ends it before any stream has opened.
  void refuse(const ApiError& error, HttpHeaders headers = {});

  void post(std::function<void()> task) override { exchange_->post(std::move(task)); }
  void on_interrupted(std::function<void(int status)> stop) override;
  void open_stream(std::string keep_alive) override;
  void write(std::string events) override;
  void count_tokens(int count, std::optional<double> waited) override;
  void finish(int status, std::string text, const Usage& usage) override;

 private:
  void record(int status, const Usage& usage);
  double seconds_since_arrival() const;

  WorkCount::Ticket ticket_;  // first, so that it is returned last
  std::shared_ptr<HttpExchange> exchange_;
  VisitLabel label_;
  VisitBook& book_;
  Metrics& metrics_;
  std::optional<double> first_token_seconds_;
  bool streaming_ = false;
};

}  // namespace lockstep
