// A processor for which the build has only portable code.
#include "cpu/isa/detect.h"

namespace tightbit::cpu {

Processor detect_processor() { return {}; }
std::string processor_name() { return {}; }

}  // namespace tightbit::cpu
