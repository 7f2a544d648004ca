// The steps that `quantize` chooses from.
#pragma once

#include "cuda/kernels.h"

namespace tightbit::cuda {

inline constexpr int kGlobalScaleScratchBytes = 4096;

/// Writes `job.new_global_scale`.
void choose_global_scale(const Quantize& job, std::byte* scratch, const Queue& queue);

/// Writes the scales, and no codes, under any rule.
void search_scales(const Quantize& job, const Queue& queue);

/// Writes the scales and codes of a format with a fixed block, under any rule but "mse".
void quantize_fixed_blocks(const Quantize& job, const Queue& queue);

/// Writes the blocks of one of GGUF's formats, under any rule.
void encode_blocks(const Quantize& job, const Queue& queue);

}  // namespace tightbit::cuda
