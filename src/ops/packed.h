// The inside of a packed buffer:
//
//   codes | scales | zero points | global scales | row sums (INT8) or row normalizers
//
// The codes are in the back end's order, and GGUF's scales lie among them. Each section is dense
// and starts at a multiple of Arena::kAlignment from the buffer's start. A stack is such buffers
// end to end, with one layout id.
#pragma once

#include "backend/backend.h"
#include "tightbit/pack.h"

namespace tightbit::ops {

/// Those of the first matrix.
struct PackedSections {
  CodeOrder order;
  uint8_t* codes = nullptr;
  /// Bytes from one panel of codes to the next.
  int64_t stride = 0;
  /// The tables. Its `data` has the standard shape, and points to `codes`.
  MutableQuantizedView tables;
  /// The columns of the scales and zero points if they are grouped, padding included, or else 0.
  int64_t grouped_columns = 0;
  int32_t* sums = nullptr;
  float* normalizers = nullptr;
  SafeType safe_type = SafeType::unknown;
  /// Of the whole stack.
  std::size_t bytes = 0;
};

/// The id of a weight that is yet to be packed, and its id once range analysis has found its safe
/// type.
int first_layout_id(const char* op, const PackedLayout& layout, Device::Kind kind,
                    const Format* activations);
int analyzed_layout_id(const Backend& backend, const PackedLayout& layout, SafeType safe_type);

std::size_t bytes_of(const char* op, const PackedLayout& layout);
/// From one matrix of a stack to the next.
int64_t matrix_bytes(const char* op, PackedLayout layout);
/// Checks the stack's buffer.
PackedView matrix_of(const char* op, PackedView stack, int64_t index);

/// Checks the layout and the buffer, and finds the sections.
PackedSections sections_to_fill(const char* op, const PackedView& packed);
/// The same for a weight that has been packed.
PackedSections sections_of(const char* op, const PackedView& packed);

}  // namespace tightbit::ops
