#pragma once

#include "backend/matmul.h"

namespace tightbit::cuda {

/// An operand's factors for the epilogue, if they are one table of float32 that is easy to index.
struct FactorTable {
  const float* data = nullptr;
  int64_t stride = 0;

  explicit FactorTable(const Operand& operand) {
    if (operand.row_scale.present() == operand.global_scale.present()) return;
    const ScaleTable& table =
        operand.row_scale.present() ? operand.row_scale : operand.global_scale;
    if (table.entries.coding != ScaleCoding::float32 || table.order != TableOrder::strided ||
        (table.block_rows != 1 && table.block_rows != ScaleTable::kUndivided))
      return;
    data = static_cast<const float*>(table.data);
    stride = table.strides.row;
  }
};

}  // namespace tightbit::cuda
