// What CPUID reports of an x86-64 processor.
#include "cpu/isa/detect.h"

#include <cpuid.h>

#include <array>
#include <cstring>

namespace tightbit::cpu {
namespace {

/// eax, ebx, ecx and edx. All are zero for a leaf that the processor lacks.
std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> registers{};
  auto& [a, b, c, d] = registers;
  __get_cpuid(leaf, &a, &b, &c, &d);
  return registers;
}

}  // namespace

/// The builtin also checks that the operating system saves the wider registers.
Processor detect_processor() {
  using enum Feature;
  constexpr unsigned kCacheLeaf = 0x80000006;
  __builtin_cpu_init();
  const bool f16c = (cpuid(1)[2] & bit_F16C) != 0;
  Features found;
  found.add(avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c);
  found.add(avx512_vnni, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                             __builtin_cpu_supports("avx512vl") &&
                             __builtin_cpu_supports("avx512dq") &&
                             __builtin_cpu_supports("avx512vnni"));
  found.add(avx512_bf16,
            __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi"));
  return {.features = found,
          .has_slow_bf16_dots = __builtin_cpu_is("intel") != 0,
          .second_level_cache_bytes = int64_t{cpuid(kCacheLeaf)[2] >> 16} * 1024};
}

std::string processor_name() {
  constexpr unsigned kFirstLeaf = 0x80000002;
  const std::array registers{cpuid(kFirstLeaf), cpuid(kFirstLeaf + 1), cpuid(kFirstLeaf + 2)};
  std::array<char, sizeof(registers) + 1> text{};
  std::memcpy(text.data(), registers.data(), sizeof(registers));
  return text.data();
}

}  // namespace tightbit::cpu
