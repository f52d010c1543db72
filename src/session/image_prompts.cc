#include "session/image_prompts.h"

#include <utility>

namespace lockstep {

ImagePrompts::ImagePrompts(const LoadedModel& /*loaded*/, Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)), obstacle_("this model has no vision tower") {}

void ImagePrompts::expand(std::span<const std::shared_ptr<const Image>> /*images*/, int /*context*/,
                          Request& /*request*/) const {
  throw UsageError(obstacle_);
}

}  // namespace lockstep
