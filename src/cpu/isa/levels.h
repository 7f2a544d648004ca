// The instruction sets of this build, and which of them the processor has.
#pragma once

#include <span>
#include <string>

#include "cpu/block_conversions.h"
#include "cpu/block_kernels.h"
#include "cpu/kernels.h"
#include "cpu/producer_kernels.h"

namespace tightbit::cpu {

/// Weakest first. A level is an index into these.
std::span<const char* const> level_names();
int best_level();
/// Intel's processors have `vdpbf16ps`, but do its products twice as fast in fp32.
bool has_slow_bf16_dots();
const Kernels& kernels_at(int level);
const BlockProducts& block_products_at(int level);
const BlockConversions& block_conversions_at(int level);
const ProducerKernels& producers_at(int level);

std::string processor_name();
/// Of one core. Zero if it is not known.
int64_t second_level_cache_bytes();

}  // namespace tightbit::cpu
