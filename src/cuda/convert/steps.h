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

/// Writes the blocks of one of GGUF's formats, under any rule.
void encode_gguf(const Quantize& job, const Queue& queue);

// The rest write scales and codes, under any rule but "mse".

/// For a format with a fixed block.
void quantize_fixed_blocks(const Quantize& job, const Queue& queue);

/// Whether each block fits in the registers of one CTA, as `quantize_once` needs.
bool fits_a_team(const Quantize& job);
void quantize_once(const Quantize& job, const Queue& queue);

/// For any other blocks that are not empty.
int64_t read_twice_scratch_bytes(const Quantize& job);
void quantize_twice(const Quantize& job, std::byte* scratch, const Queue& queue);

/// Whether the job has one symmetric scale for dense, aligned floats and 8-bit codes.
bool is_whole_tensor(const Quantize& job);
/// `quantize_twice` for such a job, with one launch fewer.
void quantize_whole_tensor(const Quantize& job, std::byte* scratch, const Queue& queue);

}  // namespace tightbit::cuda
