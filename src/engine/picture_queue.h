#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/sequence.h"
#include "model/vision/image_encoder.h"

namespace lockstep {

// Turns the pictures of running sequences into embeddings as their prompts get near them, and caches those by content.
// Pictures that the prefix cache has covered are never looked at.
class PictureQueue {
 public:
  static constexpr int64_t kCacheBytes = int64_t{512} << 20;

  // A picture is due once it begins within `reach` tokens of what its sequence has computed.
  PictureQueue(ImageEncoder* encoder, int reach, int64_t cache_bytes)
      : encoder_(encoder), reach_(reach), cache_bytes_(cache_bytes) {}

  bool has_work(const std::vector<SequencePtr>& running) const;
  // Hands out cached embeddings, and then encodes for about as long as `rows` rows of a prompt take. Sequences take
  // turns, a picture each. Unless `rows` is 0, no step may be outstanding.
  void work(const std::vector<SequencePtr>& running, double rows);
  // Drops all that was computed, as new weights or a failed step require.
  void forget();
  int64_t encoded() const { return encoded_; }

  // The length up to which the sequence has all its embeddings.
  static int readable_end(const Sequence& sequence);

 private:
  using Embeddings = std::shared_ptr<const std::vector<float>>;
  using Key = std::pair<std::string, std::string>;  // the cache salt, and the hash

  struct Job {
    Key key;
    std::shared_ptr<const Image> picture;
    PictureEncoding encoding;
  };

  const EmbeddedSpan* due_span(const Sequence& sequence) const;
  void take_cached(Sequence& sequence);
  void choose_job(const std::vector<SequencePtr>& running);
  void finish_job(const std::vector<SequencePtr>& running);

  ImageEncoder* encoder_;
  int reach_;
  int64_t cache_bytes_;
  std::optional<Job> job_;
  std::list<std::pair<Key, Embeddings>> cached_;  // the least recently used first
  std::map<Key, decltype(cached_)::iterator> places_;
  int64_t cached_bytes_ = 0;
  int64_t encoded_ = 0;
};

}  // namespace lockstep
