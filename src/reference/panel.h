// One row of `encode_panel`. Every back end runs this very code.
#pragma once

#include "reference/line_search.h"

namespace tightbit::reference {

template <class Grid, int Lanes>
TB_HD void encode_panel_row(const Panel& job, int64_t row) {
  const Grid grid(job, row);
  float* values = element<float>(job.values, {0, row, 0});
  const int64_t width = job.values.shape.columns;
  const int64_t group = max_of<int64_t>(job.group, 1);
  for (int64_t first = 0; first < width; first += group) {
    const int64_t end = min_of(first + group, width);
    if (job.group > 0) {
      LineSearch<Grid, Lanes> search(job, grid, values, first, end - first);
      grid.store(search.best(), job.column(first));
    }
    const Line line = grid.stored(job.column(first));
    const float per_step = inverse_or_zero(line.step);
    for (int64_t i = first; i < end; ++i) {
      const float level = Grid::nearest((values[i] - line.offset) * per_step);
      grid.put(level, job.column(i));
      const float error = values[i] - line.at(level);
      values[i] = error;
      if (job.feedback == nullptr) continue;
      const float* shares = job.feedback + i * job.feedback_stride;
      for (int64_t j = i + 1; j < width; ++j) values[j] -= error * shares[j];
    }
  }
}

}  // namespace tightbit::reference
