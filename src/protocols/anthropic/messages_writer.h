#pragma once

#include <memory>

#include "protocols/routes.h"

namespace lockstep {

std::unique_ptr<ReplyWriter> make_messages_writer(const ApiCall& call, const Task& task);

}  // namespace lockstep
