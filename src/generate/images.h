#pragma once

#include <memory>
#include <vector>

#include "generate/served_model.h"

namespace lockstep {

inline constexpr size_t kMaxImages = 256;

// The images of all messages in order, fetched where `access` allows it, and decoded. Throws an InvalidField that
// names the image at fault.
std::vector<std::shared_ptr<const Image>> load_images(const std::vector<ClientMessage>& messages,
                                                      const ImageAccess& access);

}  // namespace lockstep
