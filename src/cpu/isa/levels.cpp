#include "cpu/isa/levels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/isa/tables.h"

#ifdef TIGHTBIT_WITH_AVX
#include <cpuid.h>
#endif

namespace tightbit::cpu {
namespace {

struct Level {
  const char* name;
  const Kernels* kernels;
  BlockProducts block_products;
  const BlockConversions* block_conversions;
  const ProducerKernels* producers;
};

constexpr std::array kLevels{
    Level{"portable", &kPortableKernels, BlockProducts{&kPortableInt8Blocks, &kPortableFp32Blocks},
          &kPortableBlockConversions, &kPortableProducers},
#ifdef TIGHTBIT_WITH_AVX
    Level{"avx2", &kAvx2Kernels, BlockProducts{&kAvx2Int8Blocks, &kAvx2Fp32Blocks},
          &kAvx2BlockConversions, &kAvx2Producers},
#endif
#ifdef TIGHTBIT_WITH_AVX512
    Level{"avx512_vnni", &kAvx512VnniKernels,
          BlockProducts{&kAvx512VnniInt8Blocks, &kAvx512VnniFp32Blocks},
          &kAvx512VnniBlockConversions, &kAvx512VnniProducers},
    Level{"avx512", &kAvx512Kernels,
          BlockProducts{&kAvx512VnniInt8Blocks, &kAvx512VnniFp32Blocks, &kAvx512Bf16Blocks},
          &kAvx512VnniBlockConversions, &kAvx512VnniProducers},
#endif
};

constexpr auto kNames = [] {
  std::array<const char*, kLevels.size()> names{};
  std::ranges::transform(kLevels, names.begin(), &Level::name);
  return names;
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
int detect_level() {
  __builtin_cpu_init();
  const bool f16c = (cpuid(1)[2] & bit_F16C) != 0;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vnni")) {
    return 1;
  }
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") ? 3 : 2;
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

int detect_level() { return 0; }
int64_t detect_cache_bytes() { return 0; }
bool is_intel() { return false; }
std::string brand_string() { return {}; }

#endif

}  // namespace

std::span<const char* const> level_names() { return kNames; }

int best_level() {
  static const int level = std::min(detect_level(), static_cast<int>(kLevels.size()) - 1);
  return level;
}

bool has_slow_bf16_dots() {
  static const bool is_slow = is_intel();
  return is_slow;
}

const Kernels& kernels_at(int level) { return *kLevels[level].kernels; }
const BlockProducts& block_products_at(int level) { return kLevels[level].block_products; }
const BlockConversions& block_conversions_at(int level) {
  return *kLevels[level].block_conversions;
}
const ProducerKernels& producers_at(int level) { return *kLevels[level].producers; }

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
