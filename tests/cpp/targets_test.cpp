// Which target a processor gets, and what it is called.
#include <cstdlib>

#include "cpu/isa/arm/midr.h"
#include "support.h"

namespace tightbit::testing {
namespace {

/// Only whoever chose the processor knows the answer, as emulated.cmake does.
TEST(Targets, TheProcessorGetsItsBestUnderEveryCap) {
  const char* const expected = std::getenv("TIGHTBIT_TEST_TARGET");
  if (expected == nullptr) GTEST_SKIP() << "TIGHTBIT_TEST_TARGET is not set";
  bool is_beyond = false;
  for (const std::string& cap : cpu_targets()) {
    detail::cap_target(Device::Kind::cpu, cap);
    EXPECT_EQ(devices().front().target, is_beyond ? expected : cap);
    is_beyond |= cap == expected;
  }
  detail::cap_target(Device::Kind::cpu, "");
  EXPECT_EQ(devices().front().target, expected);
}

TEST(Targets, AnArmCoreIsNamedWhateverItsRevision) {
  EXPECT_EQ(cpu::arm_core_name(0x410FD034), "Arm Cortex-A53");
  EXPECT_EQ(cpu::arm_core_name(0x413FD0C1), "Arm Neoverse N1");
  EXPECT_EQ(cpu::arm_core_name(0x414FD0C0), "Arm Neoverse N1");
  EXPECT_EQ(cpu::arm_core_name(0x410FD830), "Arm implementer 0x41 part 0xd83");
  EXPECT_EQ(cpu::arm_core_name(0x510FD0C0), "Arm implementer 0x51 part 0xd0c");
}

}  // namespace
}  // namespace tightbit::testing
