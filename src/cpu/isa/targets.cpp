#include "cpu/isa/targets.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/isa/tables.h"

#ifdef TIGHTBIT_WITH_AVX
#include <cpuid.h>
#endif

namespace tightbit::cpu {
namespace {

using enum Feature;

constexpr std::array kInstructionSets{
    InstructionSet{{"portable"},
                   &kPortableKernels,
                   GgufProducts{&kPortableInt8Gguf, &kPortableFp32Gguf},
                   &kPortableGgufConversions,
                   &kPortableFused},
#ifdef TIGHTBIT_WITH_AVX
    InstructionSet{{"avx2", {avx2}},
                   &kAvx2Kernels,
                   GgufProducts{&kAvx2Int8Gguf, &kAvx2Fp32Gguf},
                   &kAvx2GgufConversions,
                   &kAvx2Fused},
#endif
#ifdef TIGHTBIT_WITH_AVX512
    InstructionSet{{"avx512_vnni", {avx2, avx512_vnni}},
                   &kAvx512VnniKernels,
                   GgufProducts{&kAvx512VnniInt8Gguf, &kAvx512VnniFp32Gguf},
                   &kAvx512VnniGgufConversions,
                   &kAvx512VnniFused},
    InstructionSet{{"avx512", {avx2, avx512_vnni, avx512_bf16}},
                   &kAvx512Kernels,
                   GgufProducts{&kAvx512VnniInt8Gguf, &kAvx512VnniFp32Gguf, &kAvx512Bf16Gguf},
                   &kAvx512VnniGgufConversions,
                   &kAvx512VnniFused},
#endif
};

constexpr auto kArchitectures = [] {
  std::array<Architecture, kInstructionSets.size()> all{};
  std::ranges::transform(kInstructionSets, all.begin(), &InstructionSet::architecture);
  return all;
}();

#ifdef TIGHTBIT_WITH_AVX

/// eax, ebx, ecx and edx. All are zero for a leaf that the processor lacks.
std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> registers{};
  auto& [a, b, c, d] = registers;
  __get_cpuid(leaf, &a, &b, &c, &d);
  return registers;
}

/// The builtin also checks that the operating system saves the wider registers.
Processor detect() {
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

std::string brand_string() {
  constexpr unsigned kFirstLeaf = 0x80000002;
  const std::array registers{cpuid(kFirstLeaf), cpuid(kFirstLeaf + 1), cpuid(kFirstLeaf + 2)};
  std::array<char, sizeof(registers) + 1> text{};
  std::memcpy(text.data(), registers.data(), sizeof(registers));
  return text.data();
}

#else

Processor detect() { return {}; }
std::string brand_string() { return {}; }

#endif

}  // namespace

const InstructionSet& instruction_set(const Target& target) {
  return kInstructionSets[target.architecture];
}

const Processor& processor() {
  static const Processor found = detect();
  return found;
}

std::span<const Architecture> CpuBackend::architectures() const { return kArchitectures; }

Features CpuBackend::features(int /*index*/) const { return processor().features; }

std::string CpuBackend::device_name(int /*index*/) const {
  const std::string brand = brand_string();
  const std::size_t first = brand.find_first_not_of(' ');
  if (first == std::string::npos) return "CPU";
  return brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
}

}  // namespace tightbit::cpu
