// 4-bit codes into and out of the order of fragment_order.h.
#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

using namespace fragments;

constexpr int kUnitRowBytes = kUnitColumns / 2;

struct Params {
  Reorder job;
  int64_t row_units;
};

/// The standard byte at that place in this thread block's unit, or null if that is padding.
TB_DEVICE uint8_t* standard_at(const Params& p, int row, int byte) {
  const Position at{0, blockIdx.x / p.row_units * kUnitRows + row,
                    blockIdx.x % p.row_units * kUnitRowBytes + byte};
  const MutableView& standard = p.job.standard;
  const bool inside = at.row < standard.shape.rows && at.column < standard.shape.columns;
  return inside ? element<uint8_t>(standard, at) : nullptr;
}

TB_DEVICE uint32_t* own_unit(const Params& p) {
  return reinterpret_cast<uint32_t*>(p.job.packed) + int64_t{blockIdx.x} * kUnitWords;
}

/// A thread block to a unit, and a thread to a word.
template <Fragments Kind>
__global__ void __launch_bounds__(kUnitWords) scatter_units(const __grid_constant__ Params p) {
  ptx::follow_predecessor();
  uint32_t word = 0;
#pragma unroll
  for (int index = 0; index < 8; index += 2) {
    const Cell cell = cell_of(Kind, {static_cast<int>(threadIdx.x), index});
    if (const uint8_t* byte = standard_at(p, cell.row, cell.column / 2)) {
      word |= scatter(Kind, index, *byte) | scatter(Kind, index + 1, *byte >> 4);
    }
  }
  own_unit(p)[threadIdx.x] = word;
}

__global__ void __launch_bounds__(kUnitWords) gather_units(const __grid_constant__ Params p) {
  ptx::follow_predecessor();
  for (int i = threadIdx.x; i < kUnitBytes; i += kUnitWords) {
    if (uint8_t* byte = standard_at(p, i / kUnitRowBytes, i % kUnitRowBytes)) {
      *byte =
          standard_byte(p.job.order.fragments, own_unit(p), i / kUnitRowBytes, i % kUnitRowBytes);
    }
  }
}

template <auto Kernel>
void launch_units(const Reorder& job, const Queue& queue) {
  const Params params{job, ceil_div(job.standard.shape.columns, kUnitRowBytes)};
  launch<Kernel>({ceil_div(job.standard.shape.rows, kUnitRows) * params.row_units, kUnitWords},
                 params, queue);
}

}  // namespace

void pack_fragments(const Reorder& job, const Queue& queue) {
  switch (job.order.fragments) {
    case Fragments::e2m1_pairs:
      return launch_units<scatter_units<Fragments::e2m1_pairs>>(job, queue);
    case Fragments::uint4_pairs:
      return launch_units<scatter_units<Fragments::uint4_pairs>>(job, queue);
    default:
      return launch_units<scatter_units<Fragments::e2m1_quads>>(job, queue);
  }
}

void unpack_fragments(const Reorder& job, const Queue& queue) {
  launch_units<gather_units>(job, queue);
}

}  // namespace tightbit::cuda
