// A copy between any two strided views.
#include "cuda/convert/walk.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

struct Params {
  View from;
  MutableView to;
  Walk walk;
};

template <class T>
__global__ void __launch_bounds__(Walk::kThreads) copy_chunks(const __grid_constant__ Params p) {
  const Position start = p.walk.start(blockIdx.x);
  ptx::wait_and_launch_dependents();
  if (start.column >= p.to.shape.columns) return;
  Chunk<T> chunks[Walk::kChunksPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    chunks[i] = Chunk<T>::load(p.from, p.walk.chunk(start, i));
  }
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) chunks[i].store(p.to, p.walk.chunk(start, i));
}

}  // namespace

void copy(const View& from, const MutableView& to, const Queue& queue) {
  const Params params{from, to, Walk(to.shape)};
  const Grid grid = params.walk.grid();
  switch (size_of(from.dtype)) {
    case 1:
      return launch<copy_chunks<uint8_t>>(grid, params, queue);
    case 2:
      return launch<copy_chunks<uint16_t>>(grid, params, queue);
    default:
      return launch<copy_chunks<uint32_t>>(grid, params, queue);
  }
}

}  // namespace tightbit::cuda
