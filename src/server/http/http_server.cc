#include "server/http/http_server.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "base/error.h"
#include "server/http/connection.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using std::chrono::milliseconds;

constexpr int kNetworkThreads = 4;
constexpr milliseconds kAcceptRetry{10};

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, const HttpLimits& limits) : server_(limits) {
    try {
      const auto found = tcp::resolver(context_).resolve(host, std::to_string(port), tcp::resolver::numeric_service);
      // "localhost" may list ::1 first, but clients that are given that name nearly all try 127.0.0.1.
      const auto ipv4 = std::find_if(found.begin(), found.end(),
                                     [](const auto& entry) { return entry.endpoint().address().is_v4(); });
      endpoint_ = (ipv4 == found.end() ? found.begin() : ipv4)->endpoint();
      acceptor_.open(endpoint_.protocol());
      acceptor_.set_option(tcp::acceptor::reuse_address(true));
      acceptor_.bind(endpoint_);
      acceptor_.listen();
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}", host, port, error.code().message());
    }
  }

  const tcp::endpoint& endpoint() const { return endpoint_; }
  int connections() const { return server_.connections.size(); }

  void start(HttpHandler& handler) {
    server_.handler = &handler;
    accept();
    for (int i = 0; i < kNetworkThreads; ++i) threads_.emplace_back([this] { context_.run(); });
  }

  void stop(milliseconds grace) {
    if (threads_.empty()) return;
    server_.stopping = true;
    asio::post(strand_, std::function<void()>([this] {
                 error_code ignored;
                 acceptor_.close(ignored);
                 for (const auto& silent : server_.connections.all_silent()) {
                   if (const auto open = silent.lock()) open->close_if_idle();
                 }
               }));
    server_.connections.wait_until_empty(grace);
    context_.stop();
    threads_.clear();
  }

 private:
  void accept() {
    if (server_.stopping) return;
    if (server_.connections.is_full()) return make_room();
    acceptor_.async_accept(asio::make_strand(context_), [this](error_code error, net::Socket socket) {
      if (server_.stopping) return;
      if (error) return make_room();  // Out of descriptors, as a rule.
      net::start_connection(std::move(socket), server_);
      accept();
    });
  }

  // The next client may be a probe, so it must not stay in the backlog behind connections that say nothing.
  void make_room() {
    if (const auto silent = server_.connections.longest_silent()) {
      return silent->evict([this] { asio::post(strand_, std::function<void()>([this] { accept(); })); });
    }
    retry_.expires_after(kAcceptRetry);
    retry_.async_wait([this](error_code /*cancelled*/) { accept(); });
  }

  net::ServerState server_;
  asio::io_context context_;
  net::Strand strand_ = asio::make_strand(context_);
  asio::basic_socket_acceptor<tcp, net::Strand> acceptor_{strand_};
  net::Timer retry_{strand_};
  tcp::endpoint endpoint_;
  std::vector<std::jthread> threads_;
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : listener_(std::make_unique<Listener>(host, port, limits)) {}

HttpServer::~HttpServer() { stop(milliseconds(0)); }

int HttpServer::port() const { return listener_->endpoint().port(); }
bool HttpServer::loopback_only() const { return listener_->endpoint().address().is_loopback(); }
int HttpServer::connections() const { return listener_->connections(); }
void HttpServer::start(HttpHandler& handler) { listener_->start(handler); }
void HttpServer::stop(milliseconds grace) { listener_->stop(grace); }

}  // namespace lockstep
