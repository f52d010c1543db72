#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>

// After <utility>, which Boost 1.74 uses without including. Boost is slow to compile: keep it inside this folder.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>

#include "server/http/http_server.h"

namespace lockstep::net {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = asio::basic_stream_socket<tcp, Strand>;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Strand>;

// What the connections of one server have in common.
struct Site {
  HttpLimits limits;
  HttpHandler* handler = nullptr;
  std::atomic<size_t> body_bytes = 0;
  std::atomic<int> connections = 0;
  std::atomic<bool> stopping = false;
  std::mutex mutex;
  std::condition_variable emptied;
};

class Closable {
 public:
  virtual ~Closable() = default;
  virtual void close_if_idle() = 0;
};

// Serves the socket's requests until either side closes it. The connection owns itself.
std::weak_ptr<Closable> start_connection(Socket socket, Site& site);

}  // namespace lockstep::net
