// Nothing here is inline, so that no load or store moves across a change of mode.
#include "tightbit/detail/float_mode.h"

namespace tightbit::detail {
namespace {

using std::uint64_t;

#ifdef __x86_64__
/// MXCSR's FTZ, RC and DAZ.
constexpr uint64_t kModes = 1U << 15 | 3U << 13 | 1U << 6;

uint64_t read_control() { return __builtin_ia32_stmxcsr(); }
void write_control(uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
/// FPCR's AHP, DN, FZ, RMode, FZ16, AH and FIZ. Under AHP, fp16 has no infinity and no NaN.
constexpr uint64_t kModes = 7U << 24 | 3U << 22 | 1U << 19 | 1U << 1 | 1U;

uint64_t read_control() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void write_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
constexpr uint64_t kModes = 0;

uint64_t read_control() { return 0; }
void write_control(uint64_t /*bits*/) {}
#endif

/// The modes that are cleared on this thread, and owed to its caller.
thread_local uint64_t suspended = 0;

// Writing the register is slow, and nearly every caller has no mode set.

uint64_t suspend(uint64_t modes) {
  if (modes != 0) {
    write_control(read_control() & ~modes);
    suspended = modes;
  }
  return modes;
}

uint64_t resume(uint64_t modes) {
  if (modes != 0) {
    write_control(read_control() | modes);
    suspended = 0;
  }
  return modes;
}

}  // namespace

IeeeScope::IeeeScope() : modes_(suspend(read_control() & kModes)) {}
IeeeScope::~IeeeScope() { resume(modes_); }

CallerModeScope::CallerModeScope() : modes_(resume(suspended)) {}
CallerModeScope::~CallerModeScope() { suspend(modes_); }

}  // namespace tightbit::detail
