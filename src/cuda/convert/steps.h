// The steps that `quantize` chooses from.
#pragma once

#include "cuda/kernels.h"

namespace tightbit::cuda {

inline constexpr int kGlobalScaleScratchBytes = 4096;
inline constexpr int kWholeTensorScratchBytes = 1024;

/// Writes `job.new_global_scale`.
void choose_global_scale(const Quantize& job, std::byte* scratch, const Queue& queue);

/// Writes the scales, and no codes, under any rule.
void search_scales(const Quantize& job, const Queue& queue);

/// Writes the scales and codes of a format with a fixed block, under any rule but "mse".
void quantize_fixed_blocks(const Quantize& job, const Queue& queue);

/// Whether the job has one symmetric scale for dense, aligned floats and 8-bit codes.
bool is_whole_tensor(const Quantize& job);
/// Writes the scale and codes of such a job, under any rule but "mse".
void quantize_whole_tensor(const Quantize& job, std::byte* scratch, const Queue& queue);

/// Writes the blocks of one of GGUF's formats, under any rule.
void encode_blocks(const Quantize& job, const Queue& queue);

}  // namespace tightbit::cuda
