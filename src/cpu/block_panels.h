// Between rows of GGUF's blocks and a panel of formats/gguf/panel_order.h.
#pragma once

#include "formats/code_order.h"

namespace tightbit::cpu {

inline constexpr CodeOrder kBlockOrder{.panel_rows = gguf::kPanelRows, .planes = Planes::panels};

/// Up to a panel's rows, in the standard layout. The strides are in bytes.
template <class Byte>
struct BlockRows {
  Byte* data;
  int64_t row_stride;
  int64_t byte_stride;
  int count;
  int64_t bytes;
};

/// It writes the padding.
void pack_block_panel(int format, const BlockRows<const uint8_t>& rows, uint8_t* panel);
void unpack_block_panel(int format, const uint8_t* panel, const BlockRows<uint8_t>& rows);

}  // namespace tightbit::cpu
