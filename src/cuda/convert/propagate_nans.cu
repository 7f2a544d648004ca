// Makes NaN the outputs of each token that has a NaN or an infinity.
#include "cuda/convert/floats.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  View x;
  MutableView out;
  int64_t first_block = 0;
};

/// One CTA to a row.
template <class Float>
__global__ void __launch_bounds__(kThreads) fill_nan_rows(const __grid_constant__ Params p) {
  const int64_t row = p.first_block + blockIdx.x;
  ptx::wait_and_launch_dependents();
  bool found = false;
#pragma unroll 4
  for (Position at{0, row, threadIdx.x * kChunk}; at.column < p.x.shape.columns;
       at.column += kThreads * kChunk) {
    const FloatChunk<Float> chunks[] = {FloatChunk<Float>::load(p.x, at)};
    found |= !is_finite(largest_magnitude<Float>(chunks));
  }
  if (__syncthreads_or(found) == 0) return;
  for (Position at{0, row, threadIdx.x}; at.column < p.out.shape.columns; at.column += kThreads)
    store_float(p.out.data, p.out.dtype, offset_of(p.out.strides, at), float_of(kFloatNanBits));
}

}  // namespace

void propagate_nans(const View& x, const MutableView& out, const Queue& queue) {
  visit_float(x.dtype, [&]<class Float>(Float) {
    launch_in_pieces<fill_nan_rows<Float>>({x.shape.rows, dim3(kThreads)}, Params{x, out}, queue);
  });
}

}  // namespace tightbit::cuda
