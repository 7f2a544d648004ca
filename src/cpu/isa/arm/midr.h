// An Arm processor has no brand string, only the numbers in its MIDR_EL1 register.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <utility>

namespace tightbit::cpu {

/// Tuning files tell processors apart by this, so a core with no name here gives its numbers.
inline std::string arm_core_name(std::uint64_t midr) {
  constexpr std::uint64_t kArmLimited = 0x41;
  constexpr std::pair<std::uint64_t, const char*> kParts[] = {
      {0xD03, "Cortex-A53"},  {0xD05, "Cortex-A55"},  {0xD08, "Cortex-A72"},
      {0xD0B, "Cortex-A76"},  {0xD0C, "Neoverse N1"}, {0xD40, "Neoverse V1"},
      {0xD49, "Neoverse N2"}, {0xD4F, "Neoverse V2"}};
  const std::uint64_t implementer = midr >> 24 & 0xFF;
  const std::uint64_t part = midr >> 4 & 0xFFF;
  for (const auto& [number, name] : kParts) {
    if (implementer == kArmLimited && part == number) return std::string("Arm ") + name;
  }
  std::ostringstream text;
  text << std::hex << std::showbase << "Arm implementer " << implementer << " part " << part;
  return text.str();
}

}  // namespace tightbit::cpu
