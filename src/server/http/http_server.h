#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/http/message.h"

namespace lockstep {

struct HttpLimits {
  size_t header_bytes = size_t{32} << 10;
  size_t body_bytes = size_t{32} << 20;
  size_t all_bodies_bytes = size_t{1} << 30;     // of the requests in progress together
  size_t unsent_bytes = size_t{64} << 20;        // of a stream whose client has fallen behind
  int connections = 4096;                        // fewer if the process may not open that many
  std::chrono::milliseconds idle{120'000};       // between requests
  std::chrono::milliseconds request{60'000};     // from a request's first byte to its last
  std::chrono::milliseconds stall{60'000};       // while the client takes none of the response
  std::chrono::milliseconds keep_alive{10'000};  // of silence in a stream

  std::string bodies_are_full() const {
    return "the requests in progress hold more than " + std::to_string(all_bodies_bytes) + " bytes";
  }
};

// Sends the response to one request. Any thread may call it, and no call blocks.
// Calls do nothing once the response is complete or the client has gone.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  virtual void respond(HttpReply response) = 0;
  // Starts a server-sent event stream. `keep_alive` is written whenever it has been silent for too long.
  virtual void open_stream(HttpHeaders headers, std::string keep_alive) = 0;
  virtual void write(std::string text) = 0;
  virtual void close_stream() = 0;

  virtual bool client_gone() const = 0;
  // Counts `bytes` more towards the limit for all bodies, as long as this lives. False if there is no room.
  virtual bool hold_body_bytes(size_t bytes) = 0;

  // Runs `task` on a network thread, in order with the other posted tasks, even if the client has gone.
  virtual void post(std::function<void()> task) = 0;
  // Runs `task` like a posted one if the client goes, or has gone, before the response is complete.
  virtual void on_abandoned(std::function<void()> task) = 0;
};

// Calls come on network threads and must return promptly.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Connections and the memory for bodies are shared fairly among tenants. Before its first request, a connection
  // counts for the tenant of a request with no headers.
  virtual int tenant_of(const HttpRequest& head) = 0;
  // A probe is served however many connections there are.
  virtual bool is_probe(const HttpRequest& head) = 0;
  // Sees every request before its body is read, and may answer it instead.
  virtual std::optional<HttpReply> screen(const HttpRequest& head) = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<HttpExchange> exchange) = 0;
  // The response to a request that broke the protocol or a limit. `head` holds what was read of it.
  virtual HttpReply refuse(const HttpRequest& head, int status, const std::string& reason) = 0;
};

// HTTP/1.1 on a few threads, however many streams are open.
class HttpServer {
 public:
  // Binds at once, so that a port in use is reported before a model is loaded. Port 0 picks a free one.
  HttpServer(const std::string& host, int port, const HttpLimits& limits);
  ~HttpServer();

  int port() const;
  bool loopback_only() const;
  int connections() const;

  void start(HttpHandler& handler);
  // Closes the listener and idle connections, gives the others `grace` to take their responses, and joins the threads.
  // No exchange may be used afterwards.
  void stop(std::chrono::milliseconds grace);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace lockstep
