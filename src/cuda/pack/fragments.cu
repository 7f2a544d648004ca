// 4-bit codes into and out of the order of fragment_order.h.
#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

using namespace fragments;

constexpr int kTileRowBytes = kTileColumns / 2;

struct Params {
  Reorder job;
  int64_t row_tiles;
};

/// The standard byte at that place in this CTA's packed tile, or null if that is padding.
TB_DEVICE uint8_t* standard_at(const Params& p, int row, int byte) {
  const Position at{0, blockIdx.x / p.row_tiles * kTileRows + row,
                    blockIdx.x % p.row_tiles * kTileRowBytes + byte};
  const MutableView& standard = p.job.standard;
  const bool inside = at.row < standard.shape.rows && at.column < standard.shape.columns;
  return inside ? element<uint8_t>(standard, at) : nullptr;
}

TB_DEVICE uint32_t* own_tile(const Params& p) {
  return reinterpret_cast<uint32_t*>(p.job.packed) + int64_t{blockIdx.x} * kTileWords;
}

/// A CTA to a packed tile, and a thread to a word.
template <Fragments Kind>
__global__ void __launch_bounds__(kTileWords) scatter_tiles(const __grid_constant__ Params p) {
  ptx::wait_and_launch_dependents();
  uint32_t word = 0;
#pragma unroll
  for (int index = 0; index < 8; index += 2) {
    const Cell cell = cell_of(Kind, {static_cast<int>(threadIdx.x), index});
    if (const uint8_t* byte = standard_at(p, cell.row, cell.column / 2)) {
      word |= scatter(Kind, index, *byte) | scatter(Kind, index + 1, *byte >> 4);
    }
  }
  own_tile(p)[threadIdx.x] = word;
}

__global__ void __launch_bounds__(kTileWords) gather_tiles(const __grid_constant__ Params p) {
  ptx::wait_and_launch_dependents();
  for (int i = threadIdx.x; i < kTileBytes; i += kTileWords) {
    if (uint8_t* byte = standard_at(p, i / kTileRowBytes, i % kTileRowBytes)) {
      *byte =
          standard_byte(p.job.order.fragments, own_tile(p), i / kTileRowBytes, i % kTileRowBytes);
    }
  }
}

template <auto Kernel>
void launch_tiles(const Reorder& job, const Queue& queue) {
  const Params params{job, ceil_div(job.standard.shape.columns, kTileRowBytes)};
  launch<Kernel>({ceil_div(job.standard.shape.rows, kTileRows) * params.row_tiles, kTileWords},
                 params, queue);
}

}  // namespace

void pack_fragments(const Reorder& job, const Queue& queue) {
  switch (job.order.fragments) {
    case Fragments::w4a16_e2m1:
      return launch_tiles<scatter_tiles<Fragments::w4a16_e2m1>>(job, queue);
    case Fragments::w4a16_uint4:
      return launch_tiles<scatter_tiles<Fragments::w4a16_uint4>>(job, queue);
    case Fragments::w4a16_nf4:
      return launch_tiles<scatter_tiles<Fragments::w4a16_nf4>>(job, queue);
    default:
      return launch_tiles<scatter_tiles<Fragments::w4a8_e2m1>>(job, queue);
  }
}

void unpack_fragments(const Reorder& job, const Queue& queue) {
  launch_tiles<gather_tiles>(job, queue);
}

}  // namespace tightbit::cuda
