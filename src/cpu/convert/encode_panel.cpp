#include "base/parallel.h"
#include "cpu/backend.h"
#include "reference/panel.h"

namespace tightbit::cpu {

void CpuBackend::encode_panel(const Panel& job, const Queue& queue) const {
  constexpr int kLanes = 16;
  const Shape& shape = job.values.shape;
  reference::visit_grid(job.format, [&]<class Grid>(std::type_identity<Grid>) {
    parallel_for_each(*queue.executor, shape.rows, shape.columns * kLanes,
                      [&](int64_t row) { reference::encode_panel_row<Grid, kLanes>(job, row); });
  });
}

}  // namespace tightbit::cpu
