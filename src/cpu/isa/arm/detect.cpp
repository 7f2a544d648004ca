// What Linux reports of an aarch64 processor.
#include <asm/hwcap.h>
#include <sys/auxv.h>

#include <fstream>

#include "cpu/isa/arm/midr.h"
#include "cpu/isa/detect.h"

namespace tightbit::cpu {

/// The kernel reports a feature only if every core has it.
Processor detect_processor() {
  Features found;
  found.add(Feature::neon, (getauxval(AT_HWCAP) & HWCAP_ASIMD) != 0);
  found.add(Feature::dotprod, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0);
  found.add(Feature::i8mm, (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0);
  return {.features = found};
}

/// That of the first core. Reading the register itself would name whichever core runs the thread.
std::string processor_name() {
  std::ifstream file("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1");
  uint64_t midr = 0;
  return file >> std::hex >> midr ? arm_core_name(midr) : "";
}

}  // namespace tightbit::cpu
