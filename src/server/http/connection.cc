#include "server/http/connection.h"

#include <algorithm>
#include <array>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/post.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep::net {
namespace {

namespace http = boost::beast::http;

constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kPipelinedBytes = size_t{256} << 10;
constexpr std::chrono::seconds kLinger{5};

// Every member function but start(), post(), dispatch(), closed(), close_if_idle() and evict() runs on the socket's
// strand.
class Connection : public Closable, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, ServerState& server)
      : server_(server), socket_(std::move(socket)), timer_(socket_.get_executor()) {}

  void start() {
    server_.connections.open(entry_, server_.handler->tenant_of({}));
    post([self = shared_from_this()] {
      error_code ignored;
      self->socket_.set_option(tcp::no_delay(true), ignored);
      self->await_request();
      if (self->server_.stopping) return self->close();
      self->watch_clock();
      self->read();
    });
  }

  void post(std::function<void()> task) { asio::post(strand_, std::move(task)); }
  void dispatch(std::function<void()> task) { asio::dispatch(strand_, std::move(task)); }
  bool closed() const { return closed_; }
  bool answering(uint64_t request) const { return request == request_ && phase_ == Phase::kAnswering; }
  bool lost(uint64_t request) const { return request == request_ && lost_; }
  void on_abandoned(std::function<void()> task) { on_abandoned_ = std::move(task); }

  void respond(const HttpReply& response) {
    if (streaming_) return close();  // Too late for a status: a cut stream is the only signal left.
    keep_open_ = keep_open_ && !server_.stopping;
    unsent_ += wire::response_head(response, keep_open_);
    if (!head_only_) unsent_ += response.body;
    complete();
  }

  void open_stream(const HttpHeaders& headers, std::string keep_alive) {
    streaming_ = true;
    keep_open_ = keep_open_ && chunked_;
    keep_alive_ = std::move(keep_alive);
    unsent_ += wire::stream_head(headers, chunked_, keep_open_);
    send();
  }

  void write(std::string_view text) {
    if (text.empty()) return;  // An empty chunk would end the stream.
    if (unsent_.size() > server_.limits.unsent_bytes) return close();
    if (chunked_) {
      wire::append_chunk(unsent_, text);
    } else {
      unsent_ += text;
    }
    send();
  }

  void close_stream() {
    if (chunked_) unsent_ += wire::kLastChunk;
    complete();
  }

  void close_if_idle() override {
    post([self = shared_from_this()] {
      if (self->phase_ == Phase::kIdle || self->phase_ == Phase::kLingering) self->close();
    });
  }

  void evict(std::function<void()> done) override {
    post([self = shared_from_this(), done = std::move(done)] {
      if (self->waits_for_client()) self->close();
      done();
    });
  }

 private:
  enum class Phase { kIdle, kReading, kAnswering, kFlushing, kLingering, kClosed };

  bool waits_for_client() const {
    return phase_ == Phase::kIdle || phase_ == Phase::kReading || phase_ == Phase::kLingering;
  }

  void enter(Phase phase) {
    phase_ = phase;
    phase_start_ = Clock::now();
    if (waits_for_client()) {
      server_.connections.set_silent(entry_, weak_from_this());
    } else {
      server_.connections.clear_silent(entry_);
    }
  }

  void await_request() {
    enter(Phase::kIdle);
    parser_.emplace();
    parser_->header_limit(static_cast<uint32_t>(server_.limits.header_bytes));
    parser_->body_limit(server_.limits.body_bytes);
    head_ = {};
    head_only_ = streaming_ = false;
  }

  // A read is pending even while a response is being made: that is how a client's leaving is noticed at once.
  void read() {
    if (reading_ || phase_ == Phase::kClosed) return;
    if (phase_ != Phase::kReading && received_.size() > kPipelinedBytes) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(read_buffer_), [self = shared_from_this()](error_code error, size_t size) {
      self->reading_ = false;
      if (error) return self->close();
      if (self->phase_ != Phase::kLingering) self->received_.append(self->read_buffer_.data(), size);
      self->parse();
      self->read();
    });
  }

  void parse() {
    if (phase_ == Phase::kIdle) {
      received_.erase(0, received_.find_first_not_of("\r\n"));  // Some clients end a body with a line break.
      if (!received_.empty()) enter(Phase::kReading);
    }
    while (phase_ == Phase::kReading && !received_.empty()) {
      const bool had_head = parser_->is_header_done();
      error_code error;
      const size_t used = parser_->put(asio::const_buffer(received_.data(), received_.size()), error);
      received_.erase(0, used);
      if (error == http::error::need_more && received_.size() <= server_.limits.header_bytes) return;
      if (!had_head) copy_head();
      if (error) return refuse_malformed(error);
      if (!had_head && parser_->is_header_done()) check_head();
      if (had_head) hold_body_bytes(used);
      if (phase_ == Phase::kReading && parser_->is_done()) hand_over();
    }
  }

  void copy_head() {
    const auto& message = parser_->get();
    const std::string target(message.target());
    head_.method = std::string(message.method_string());
    head_.path = target.substr(0, target.find('?'));
    head_.query = target.substr(std::min(head_.path.size() + 1, target.size()));
    head_.headers.clear();
    for (const auto& field : message) {
      head_.headers.emplace_back(to_lower(std::string(field.name_string())), std::string(field.value()));
    }
    head_only_ = head_.method == "HEAD";
    chunked_ = message.version() >= 11;
    keep_open_ = message.keep_alive();
  }

  void check_head() {
    const int tenant = server_.handler->tenant_of(head_);
    body_lease_.emplace(server_.bodies, tenant);
    if (!server_.connections.admit(entry_, tenant)) {
      if (!server_.handler->is_probe(head_)) {
        return refuse(429, fmt::format("all {} connections are in use", server_.connections.admission_limit()));
      }
      keep_open_ = false;
    }
    if (const std::optional<HttpReply> refusal = server_.handler->screen(head_)) return turn_away(*refusal);
    // Boost 1.74 checks only the bytes that have arrived.
    if (parser_->content_length().value_or(0) > server_.limits.body_bytes) {
      return refuse_malformed(http::error::body_limit);
    }
    if (boost::beast::iequals(parser_->get()[http::field::expect], "100-continue") && !parser_->is_done()) {
      unsent_ += wire::kContinue;
      send();
    }
  }

  void hold_body_bytes(size_t size) {
    if (!body_lease_->grow(size)) refuse(429, server_.limits.bodies_are_full());
  }

  void hand_over();

  void refuse_malformed(error_code error) {
    if (error == http::error::body_limit) {
      refuse(413, fmt::format("the request body is larger than the limit of {} bytes", server_.limits.body_bytes));
    } else if (error == http::error::header_limit || error == http::error::need_more) {
      refuse(431,
             fmt::format("the request headers are larger than the limit of {} bytes", server_.limits.header_bytes));
    } else {
      refuse(400, fmt::format("malformed HTTP request: {}", error.message()));
    }
  }

  void refuse(int status, const std::string& reason) { turn_away(server_.handler->refuse(head_, status, reason)); }

  void turn_away(const HttpReply& response) {
    keep_open_ = false;
    parser_.reset();
    respond(response);
  }

  void complete() {
    enter(Phase::kFlushing);
    on_abandoned_ = nullptr;
    body_lease_.reset();
    send();
  }

  // Whatever piles up during one write goes out together in the next.
  void send() {
    if (writing_) return;
    if (sent_ == sending_.size()) {
      sending_ = std::exchange(unsent_, {});
      sent_ = 0;
    }
    if (sending_.empty()) {
      if (phase_ == Phase::kFlushing) end_response();
      return;
    }
    writing_ = true;
    last_write_ = Clock::now();
    socket_.async_write_some(asio::const_buffer(sending_.data() + sent_, sending_.size() - sent_),
                             [self = shared_from_this()](error_code error, size_t size) {
                               self->writing_ = false;
                               self->sent_ += size;
                               if (error) return self->close();
                               if (self->phase_ != Phase::kClosed) self->send();
                             });
  }

  void end_response() {
    if (server_.stopping) return close();
    if (keep_open_) {
      await_request();
      parse();
    } else {
      // Closing with input unread would reset the connection, and the client might never see the response.
      error_code ignored;
      socket_.shutdown(tcp::socket::shutdown_send, ignored);
      received_.clear();
      enter(Phase::kLingering);
    }
    read();
  }

  // One slow tick checks every deadline, so that a token costs no timer call.
  void watch_clock() {
    const HttpLimits& limits = server_.limits;
    timer_.expires_after(std::min({limits.idle, limits.request, limits.stall, limits.keep_alive}) / 10);
    timer_.async_wait([self = shared_from_this()](error_code /*cancelled*/) {
      self->check_deadlines();
      if (self->phase_ != Phase::kClosed) self->watch_clock();
    });
  }

  void check_deadlines() {
    const HttpLimits& limits = server_.limits;
    const auto in_phase = Clock::now() - phase_start_;
    const auto since_write = Clock::now() - last_write_;
    if ((writing_ && since_write > limits.stall) || (phase_ == Phase::kIdle && in_phase > limits.idle) ||
        (phase_ == Phase::kLingering && in_phase > kLinger)) {
      close();
    } else if (phase_ == Phase::kReading && in_phase > limits.request) {
      refuse(408, fmt::format("the request did not arrive within {} ms", limits.request.count()));
    } else if (phase_ == Phase::kAnswering && streaming_ && !writing_ && since_write > limits.keep_alive) {
      write(keep_alive_);
    }
  }

  void close() {
    if (phase_ == Phase::kClosed) return;
    lost_ = phase_ == Phase::kAnswering;
    enter(Phase::kClosed);
    closed_ = true;
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
    body_lease_.reset();
    if (on_abandoned_) post(std::exchange(on_abandoned_, nullptr));
    server_.connections.close(entry_);
  }

  ServerState& server_;
  Socket socket_;
  const Strand strand_ = socket_.get_executor();
  Timer timer_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point phase_start_;
  ConnectionTable::Entry entry_;
  std::atomic<bool> closed_ = false;

  std::array<char, kReadBytes> read_buffer_{};
  std::string received_;
  bool reading_ = false;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest head_;
  std::optional<BodyBudget::Lease> body_lease_;

  uint64_t request_ = 0;  // counts requests, so that a stale exchange cannot answer a later one
  bool head_only_ = false;
  bool chunked_ = true;
  bool keep_open_ = true;
  bool streaming_ = false;
  bool lost_ = false;
  std::string keep_alive_;
  std::function<void()> on_abandoned_;

  std::string unsent_;
  std::string sending_;
  size_t sent_ = 0;
  bool writing_ = false;
  Clock::time_point last_write_;
};

class Exchange : public HttpExchange {
 public:
  // The body counts towards the server's limit for as long as its request is worked on, even if the client goes.
  Exchange(std::shared_ptr<Connection> connection, uint64_t request, BodyBudget::Lease body_lease)
      : connection_(std::move(connection)), request_(request), body_lease_(std::move(body_lease)) {}

  bool client_gone() const override { return connection_->closed(); }
  bool hold_body_bytes(size_t bytes) override { return body_lease_.grow(bytes); }

  void respond(HttpReply response) override {
    if_answering([response = std::move(response)](Connection& connection) { connection.respond(response); });
  }

  void open_stream(HttpHeaders headers, std::string keep_alive) override {
    if_answering([headers = std::move(headers), keep_alive = std::move(keep_alive)](Connection& connection) {
      connection.open_stream(headers, keep_alive);
    });
  }

  void write(std::string text) override {
    if_answering([text = std::move(text)](Connection& connection) { connection.write(text); });
  }

  void close_stream() override {
    if_answering([](Connection& connection) { connection.close_stream(); });
  }

  void post(std::function<void()> task) override { connection_->post(std::move(task)); }

  void on_abandoned(std::function<void()> task) override {
    connection_->dispatch([connection = connection_, request = request_, task = std::move(task)] {
      if (connection->answering(request)) connection->on_abandoned(task);
      if (connection->lost(request)) connection->post(task);
    });
  }

 private:
  template <class Action>
  void if_answering(Action action) {
    connection_->dispatch([connection = connection_, request = request_, action = std::move(action)] {
      if (connection->answering(request)) action(*connection);
    });
  }

  std::shared_ptr<Connection> connection_;
  uint64_t request_;
  BodyBudget::Lease body_lease_;
};

void Connection::hand_over() {
  enter(Phase::kAnswering);
  head_.body = std::move(parser_->get().body());
  auto exchange = std::make_shared<Exchange>(shared_from_this(), ++request_, std::move(*body_lease_));
  server_.handler->handle(std::move(head_), std::move(exchange));
}

}  // namespace

void start_connection(Socket socket, ServerState& server) {
  std::make_shared<Connection>(std::move(socket), server)->start();
}

}  // namespace lockstep::net
