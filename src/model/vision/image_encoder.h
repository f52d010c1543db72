#pragma once

#include <vector>

#include "base/image.h"

namespace lockstep {

// How far one picture has come through a vision tower.
struct PictureEncoding {
  int next_stage = 0;
  bool is_done = false;
  std::vector<float> embeddings;  // [tokens, embedding parts, hidden], once it is done
};

// A loaded vision tower, as the engine sees it. It works on one picture at a time, so the embeddings depend on that
// picture alone. Any steps of the executor may come between two calls, but none may be outstanding during one.
class ImageEncoder {
 public:
  virtual ~ImageEncoder() = default;

  // Goes on for at least one stage, and for about as long as a step with `rows` rows of a prompt would take. Returns
  // how many rows' worth it has used. Once another picture has been begun, an unfinished one must start over.
  virtual double encode(const Image& picture, double rows, PictureEncoding& encoding) = 0;
};

}  // namespace lockstep
