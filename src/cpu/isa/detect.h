// What the build's architecture says of the processor. Each folder here has a detect.cpp, and a
// build takes one.
#pragma once

#include <string>

#include "cpu/isa/targets.h"

namespace tightbit::cpu {

Processor detect_processor();
/// It may be empty, or padded with spaces.
std::string processor_name();

}  // namespace tightbit::cpu
