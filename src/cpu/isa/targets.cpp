#include "cpu/isa/targets.h"

#include <algorithm>
#include <array>

#include "cpu/backend.h"
#include "cpu/isa/detect.h"
#include "cpu/isa/tables.h"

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
#ifdef TIGHTBIT_WITH_NEON
    InstructionSet{{"neon", {neon}},
                   &kNeonKernels,
                   GgufProducts{&kNeonInt8Gguf, &kNeonFp32Gguf},
                   &kNeonGgufConversions,
                   &kNeonFused},
    InstructionSet{{"neon_dotprod", {neon, dotprod}},
                   &kNeonKernels,
                   GgufProducts{&kNeonDotprodInt8Gguf, &kNeonFp32Gguf},
                   &kNeonGgufConversions,
                   &kNeonFused,
                   &kNeonDotprodInt8},
    InstructionSet{{"neon_i8mm", {neon, dotprod, i8mm}},
                   &kNeonKernels,
                   GgufProducts{&kNeonI8mmInt8Gguf, &kNeonFp32Gguf},
                   &kNeonGgufConversions,
                   &kNeonFused,
                   &kNeonI8mmInt8},
#endif
};

constexpr auto kArchitectures = [] {
  std::array<Architecture, kInstructionSets.size()> all{};
  std::ranges::transform(kInstructionSets, all.begin(), &InstructionSet::architecture);
  return all;
}();

}  // namespace

const InstructionSet& instruction_set(const Target& target) {
  return kInstructionSets[target.architecture];
}

const Processor& processor() {
  static const Processor found = detect_processor();
  return found;
}

std::span<const Architecture> CpuBackend::architectures() const { return kArchitectures; }

Features CpuBackend::features(int /*index*/) const { return processor().features; }

std::string CpuBackend::device_name(int /*index*/) const {
  const std::string brand = processor_name();
  const std::size_t first = brand.find_first_not_of(' ');
  if (first == std::string::npos) return "CPU";
  return brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
}

}  // namespace tightbit::cpu
