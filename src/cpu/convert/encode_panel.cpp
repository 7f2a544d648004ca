#include "base/parallel.h"
#include "cpu/backend.h"
#include "reference/panel.h"

namespace tightbit::cpu {
namespace {

constexpr int kLanes = 16;

#ifdef __x86_64__
/// All that it calls is inlined, so no shared function gets these instructions.
template <class Grid>
[[gnu::target("avx2"), gnu::flatten]] void encode_row_with_avx2(const Panel& job, int64_t row) {
  reference::encode_panel_row<Grid, kLanes>(job, row);
}
#endif

}  // namespace

void CpuBackend::encode_panel(const Panel& job, const Queue& queue) const {
  const Shape& shape = job.values.shape;
  reference::visit_grid(job.format, [&]<class Grid>(std::type_identity<Grid>) {
    parallel_for_each(*queue.executor, shape.rows, shape.columns * kLanes, [&](int64_t row) {
#ifdef __x86_64__
      if (queue.target.features.has(Feature::avx2)) return encode_row_with_avx2<Grid>(job, row);
#endif
      reference::encode_panel_row<Grid, kLanes>(job, row);
    });
  });
}

}  // namespace tightbit::cpu
