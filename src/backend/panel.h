// `encode_panel` as a back end receives it.
#pragma once

#include "backend/conversion.h"

namespace tightbit {

struct Panel {
  int format = 0;
  /// float32, with contiguous rows.
  MutableView values;
  const int32_t* columns = nullptr;
  int64_t last_column = 0;
  const float* importance = nullptr;
  /// Null if errors are not fed back.
  const float* feedback = nullptr;
  int64_t feedback_stride = 0;
  /// Zero if the scales stay.
  int64_t group = 0;

  MutableView codes;
  BlockTable<ScaleEntries, void> scale;
  BlockTable<ZeroPointEntries, void> zero_point;
  ScaleTable global_scale;

  /// Of the matrix, for an index into the panel.
  [[nodiscard]] TB_HD int64_t column(int64_t index) const {
    return clamped<int64_t>(columns[index], 0, last_column);
  }
};

}  // namespace tightbit
