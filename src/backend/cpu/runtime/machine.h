#pragma once

// What this computer's processor offers.

#include <string>

#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

// Fails if the processor lacks the instruction set.
const Kernels& choose_kernels(InstructionSet set);

std::string processor_name();

// Bytes per second.
double measure_read_speed(Processor processor);

}  // namespace lockstep::cpu
