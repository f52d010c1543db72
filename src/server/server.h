#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "generate/served_model.h"
#include "server/access.h"
#include "server/http/http_server.h"

namespace lockstep {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 picks a free one
  std::vector<ApiKey> keys;
  std::vector<std::string> allowed_origins;  // "*" allows all
  bool public_metrics = false;               // /metrics needs no key
  std::vector<std::string> allowed_hosts;    // beside local names, when there are no keys and `host` is loopback
  HttpLimits limits;
  bool has_admin_routes = false;  // the model that is served must then have a weights folder
  std::vector<ApiKey> admin_keys;
  size_t stored_response_bytes = size_t{256} << 20;  // for the Responses API; 0 stores none
};

// The HTTP front of one model.
class Server {
 public:
  // Listens and answers probes at once. Other requests wait for serve().
  explicit Server(const ServerOptions& options);
  ~Server();

  int port() const;
  std::string url() const;

  // The model must stay alive until stop() has returned.
  void serve(const ServedModel& model);

  // From now on /ready fails and new requests are refused, while those in progress go on.
  void begin_drain();
  // False if requests are still in progress after `limit`.
  bool wait_until_drained(std::chrono::milliseconds limit);
  // Ends the remaining requests with an error, then closes every connection.
  void stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Serves the model, prints the URL, and stops the server after SIGTERM or SIGINT, once replies have ended or had
// `drain` to do so. If the device is lost it stops the server and throws, since only a new process can use it again.
void serve_until_stopped(Server& server, const ServedModel& model, std::chrono::seconds drain);

}  // namespace lockstep
