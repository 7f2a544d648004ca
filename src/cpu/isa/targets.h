// The instruction sets of this build, their tables of kernels, and what the processor has.
#pragma once

#include "cpu/convert/gguf_kernels.h"
#include "cpu/fused/kernels.h"
#include "cpu/kernels.h"
#include "cpu/matmul/gguf_microkernels.h"

namespace tightbit::cpu {

struct InstructionSet {
  Architecture architecture;
  const Kernels* kernels;
  GgufProducts gguf_products;
  const GgufConversions* gguf_conversions;
  const FusedKernels* fused;
  /// A target that adds only integer products shares the rest of `kernels` with an older one.
  const Arithmetic* int8 = &kernels->int8;
};

const InstructionSet& instruction_set(const Target& target);
inline const Kernels& kernels_for(const Target& target) { return *instruction_set(target).kernels; }

struct Processor {
  Features features;
  /// Intel's processors have `vdpbf16ps`, but do its products twice as fast in fp32.
  bool has_slow_bf16_dots = false;
  /// Of one core. Zero if it is not known.
  int64_t second_level_cache_bytes = 0;
};

const Processor& processor();

}  // namespace tightbit::cpu
