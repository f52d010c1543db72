#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/image.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace lockstep {

struct LoadedModel;
struct Tower;

// Puts images into prompts as the model's processor in transformers does. Any thread may call any method.
class ImagePrompts {
 public:
  ImagePrompts(const LoadedModel& loaded, Tokenizer tokenizer);

  // For users: why the model takes no images. Empty if it does.
  const std::string& obstacle() const { return obstacle_; }
  // The token that a chat template prints for an image.
  std::string_view placeholder() const { return placeholder_; }

  // Replaces each placeholder in the request's prompt by the tokens of the next image, and fills its spans.
  // Throws UsageError or ContextOverflow, before it resizes any image.
  void expand(std::span<const std::shared_ptr<const Image>> images, int context, Request& request) const;

 private:
  std::shared_ptr<const Tower> tower_;
  Tokenizer tokenizer_;
  std::string obstacle_;
  std::string_view placeholder_;
};

}  // namespace lockstep
