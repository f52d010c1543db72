#pragma once

#include <cstddef>
#include <functional>

namespace lockstep {

// Throws ContextOverflow for a prompt of `bytes` that is far too long, after work in proportion to the context.
// `count_sample` gives the tokens in a part of the prompt of about the size that it is told. It is called for ever
// larger parts up to half of the whole, and so not at all for ordinary text that fits.
void refuse_far_too_long(size_t bytes, int context, const std::function<size_t(size_t bytes)>& count_sample);

}  // namespace lockstep
