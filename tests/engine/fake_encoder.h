#pragma once

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "engine/request.h"
#include "model/vision/image_encoder.h"

namespace lockstep {

// A pixel is a token. Its embedding is [red and the weights, whether it is two-way, whether it is the last, green].
class FakeEncoder final : public ImageEncoder {
 public:
  static constexpr int kStages = 5;
  static constexpr int kTwoWay = 1;
  static constexpr int kLast = 2;

  // `weights` throws if the model has a step outstanding.
  explicit FakeEncoder(std::function<int()> weights) : weights_(std::move(weights)) {}

  double encode(const Image& picture, double rows, PictureEncoding& encoding) override {
    const Image state{weights_(), encoding.next_stage, picture.rgb};
    if (state.height > 0 && (state.width != held_.width || state.height != held_.height || state.rgb != held_.rgb)) {
      fail("the fake encoder's rows hold another picture, stage or weights");
    }
    const int stages = std::clamp(static_cast<int>(rows / stage_rows), 1, kStages - encoding.next_stage);
    stages_run += stages;
    held_ = state;
    held_.height = encoding.next_stage += stages;
    encoding.is_done = encoding.next_stage == kStages;
    for (int token = 0; encoding.is_done && token < picture.width; ++token) {
      const uint8_t* pixel = &picture.rgb[3 * token];
      encoding.embeddings.insert(encoding.embeddings.end(), {pixel[0] + 256.0F * state.width, 1.0F * pixel[2],
                                                             token + 1 == picture.width ? 1.0F : 0, 1.0F * pixel[1]});
    }
    return stages * stage_rows;
  }

  double stage_rows = 20;
  int stages_run = 0;

 private:
  std::function<int()> weights_;
  Image held_;
};

inline EmbeddedSpan fake_picture(int number, int first, int rows, bool two_way) {
  Image picture{rows, 1};
  for (int token = 0; token < rows; ++token) {
    picture.rgb.insert(picture.rgb.end(), {static_cast<uint8_t>(number), static_cast<uint8_t>(token), two_way});
  }
  return {.first = first,
          .rows = rows,
          .hash = fmt::format("picture {} of {}, {}", number, rows, two_way),
          .picture = std::make_shared<Image>(std::move(picture)),
          .two_way = two_way};
}

}  // namespace lockstep
