#include "cpu/isa/targets.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/isa/tables.h"

#ifdef TIGHTBIT_WITH_AVX
#include <cpuid.h>
#endif

namespace tightbit::cpu {
namespace {

struct InstructionSet {
  Architecture architecture;
  const Kernels* kernels;
  GgufProducts gguf_products;
  const GgufConversions* gguf_conversions;
  const FusedKernels* fused_ops;
};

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
Features detect_features() {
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
  return found;
}

int64_t detect_cache_bytes() {
  constexpr unsigned kCacheLeaf = 0x80000006;
  return int64_t{cpuid(kCacheLeaf)[2] >> 16} * 1024;
}

bool is_intel() {
  __builtin_cpu_init();
  return __builtin_cpu_is("intel");
}

std::string brand_string() {
  constexpr unsigned kFirstLeaf = 0x80000002;
  const std::array registers{cpuid(kFirstLeaf), cpuid(kFirstLeaf + 1), cpuid(kFirstLeaf + 2)};
  std::array<char, sizeof(registers) + 1> text{};
  std::memcpy(text.data(), registers.data(), sizeof(registers));
  return text.data();
}

#else

Features detect_features() { return {}; }
int64_t detect_cache_bytes() { return 0; }
bool is_intel() { return false; }
std::string brand_string() { return {}; }

#endif

}  // namespace

std::span<const Architecture> architectures() { return kArchitectures; }

Features processor_features() {
  static const Features features = detect_features();
  return features;
}

bool has_slow_bf16_dots() {
  static const bool is_slow = is_intel();
  return is_slow;
}

const Kernels& kernels_for(const Target& target) {
  return *kInstructionSets[target.architecture].kernels;
}
const GgufProducts& gguf_products_for(const Target& target) {
  return kInstructionSets[target.architecture].gguf_products;
}
const GgufConversions& gguf_conversions_for(const Target& target) {
  return *kInstructionSets[target.architecture].gguf_conversions;
}
const FusedKernels& fused_kernels_for(const Target& target) {
  return *kInstructionSets[target.architecture].fused_ops;
}

int64_t second_level_cache_bytes() {
  static const int64_t bytes = detect_cache_bytes();
  return bytes;
}

std::string processor_name() {
  const std::string brand = brand_string();
  const std::size_t first = brand.find_first_not_of(' ');
  if (first == std::string::npos) return "CPU";
  return brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
}

}  // namespace tightbit::cpu
