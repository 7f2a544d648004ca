// The instruction sets of this build, their tables of kernels, and what the processor has.
#pragma once

#include <span>
#include <string>

#include "cpu/convert/gguf_kernels.h"
#include "cpu/fused/kernels.h"
#include "cpu/kernels.h"
#include "cpu/matmul/gguf_microkernels.h"

namespace tightbit::cpu {

std::span<const Architecture> architectures();
const Kernels& kernels_for(const Target& target);
const GgufProducts& gguf_products_for(const Target& target);
const GgufConversions& gguf_conversions_for(const Target& target);
const FusedKernels& fused_kernels_for(const Target& target);

Features processor_features();
/// Intel's processors have `vdpbf16ps`, but do its products twice as fast in fp32.
bool has_slow_bf16_dots();
std::string processor_name();
/// Of one core. Zero if it is not known.
int64_t second_level_cache_bytes();

}  // namespace tightbit::cpu
