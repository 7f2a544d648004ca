// Calibrated rounding, with one thread to a row: each column waits for those before it.
#include "cuda/convert/encode_panel.h"
#include "cuda/convert/walk.cuh"
#include "cuda/kernels.h"
#include "reference/panel.h"

namespace tightbit::cuda {
namespace {

/// A CTA is one warp, so that a few thousand rows reach every SM.
template <class RowGrid>
__global__ void __launch_bounds__(kWarpSize) encode_rows(const __grid_constant__ Panel job) {
  const int64_t row = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  ptx::wait_and_launch_dependents();
  if (row < job.values.shape.rows) reference::encode_panel_row<RowGrid, 1>(job, row);
}

}  // namespace

void encode_panel(const Panel& job, const Queue& queue) {
  const Grid grid{ceil_div(job.values.shape.rows, kWarpSize), dim3(kWarpSize)};
  reference::visit_grid(job.format, [&]<class RowGrid>(std::type_identity<RowGrid>) {
    launch<encode_rows<RowGrid>>(grid, job, queue);
  });
}

}  // namespace tightbit::cuda
