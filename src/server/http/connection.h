#pragma once

#include <atomic>
#include <utility>

// After <utility>, which Boost 1.74 uses without including. Boost is slow to compile: include this only in this folder.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>

#include "server/http/body_budget.h"
#include "server/http/connection_table.h"
#include "server/http/http_server.h"

namespace lockstep::net {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = asio::basic_stream_socket<tcp, Strand>;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Strand>;

// What the connections of one server have in common.
struct ServerState {
  explicit ServerState(const HttpLimits& limits)
      : limits(limits), bodies(limits.all_bodies_bytes), connections(limits.connections) {}

  const HttpLimits limits;
  HttpHandler* handler = nullptr;
  BodyBudget bodies;
  ConnectionTable connections;
  std::atomic<bool> stopping = false;
};

// Serves the socket's requests until either side closes it. The connection owns itself.
void start_connection(Socket socket, ServerState& server);

}  // namespace lockstep::net
