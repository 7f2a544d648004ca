// Between rows of GGUF's blocks and a panel of formats/gguf/panel_order.h.
#pragma once

#include "formats/code_order.h"

namespace tightbit::cpu {

inline constexpr CodeOrder kGgufPanelOrder{.panel_rows = gguf::kPanelRows,
                                           .gguf_order = GgufOrder::panels};

/// Up to a panel's rows, in the standard layout. The strides are in bytes.
template <class Byte>
struct GgufRows {
  Byte* data;
  int64_t row_stride;
  int64_t byte_stride;
  int count;
  int64_t bytes;
};

/// It writes the padding.
void pack_gguf_panel(int format, const GgufRows<const uint8_t>& rows, uint8_t* panel);
void unpack_gguf_panel(int format, const uint8_t* panel, const GgufRows<uint8_t>& rows);

}  // namespace tightbit::cpu
