#include "cpu/isa/levels.h"

#include <array>
#include <cstring>

#include "cpu/isa/block_tables.h"
#include "cpu/isa/tables.h"
#include "cpu/producer_kernels.h"

#ifdef TIGHTBIT_WITH_AVX
#include <cpuid.h>
#endif

namespace tightbit::cpu {
namespace {

#ifdef TIGHTBIT_WITH_AVX

constexpr std::array kNames{"portable", "avx2", "avx512_vnni", "avx512"};
constexpr std::array kTables{&kPortableKernels, &kAvx2Kernels, &kAvx512VnniKernels,
                             &kAvx512Kernels};
constexpr std::array kBlockProducts{
    BlockProducts{&kPortableInt8Blocks, &kPortableFp32Blocks},
    BlockProducts{&kAvx2Int8Blocks, &kAvx2Fp32Blocks},
    BlockProducts{&kAvx512VnniInt8Blocks, &kAvx512VnniFp32Blocks},
    BlockProducts{&kAvx512VnniInt8Blocks, &kAvx512VnniFp32Blocks, &kAvx512Bf16Blocks}};
constexpr std::array kBlockConversions{&kPortableBlockConversions, &kAvx2BlockConversions,
                                       &kAvx512VnniBlockConversions, &kAvx512VnniBlockConversions};
constexpr std::array kProducers{&kPortableProducers, &kAvx2Producers, &kAvx512VnniProducers,
                                &kAvx512VnniProducers};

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

std::string brand_string() {
  constexpr unsigned kFirstLeaf = 0x80000002;
  const std::array registers{cpuid(kFirstLeaf), cpuid(kFirstLeaf + 1), cpuid(kFirstLeaf + 2)};
  std::array<char, sizeof(registers) + 1> text{};
  std::memcpy(text.data(), registers.data(), sizeof(registers));
  return text.data();
}

#else

constexpr std::array kNames{"portable"};
constexpr std::array kTables{&kPortableKernels};
constexpr std::array kBlockProducts{BlockProducts{&kPortableInt8Blocks, &kPortableFp32Blocks}};
constexpr std::array kBlockConversions{&kPortableBlockConversions};
constexpr std::array kProducers{&kPortableProducers};

int detect_level() { return 0; }
std::string brand_string() { return {}; }

#endif

}  // namespace

std::span<const char* const> level_names() { return kNames; }

int best_level() {
  static const int level = detect_level();
  return level;
}

const Kernels& kernels_at(int level) { return *kTables[level]; }
const BlockProducts& block_products_at(int level) { return kBlockProducts[level]; }
const BlockConversions& block_conversions_at(int level) { return *kBlockConversions[level]; }
const ProducerKernels& producers_at(int level) { return *kProducers[level]; }

std::string processor_name() {
  const std::string brand = brand_string();
  const std::size_t first = brand.find_first_not_of(' ');
  if (first == std::string::npos) return "CPU";
  return brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
}

}  // namespace tightbit::cpu
