// A weight in the order that its device reads fastest. The bytes are private to one build and one
// kind of device: store the QuantizedView, never these.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tightbit/context.h"
#include "tightbit/format.h"

namespace tightbit {

/// All that there is to know about a packed buffer. `packed_layout` gives the one to pass to
/// `pack`. Every later call needs the one that `pack` returns.
struct PackedLayout {
  /// Names the order of the bytes. Every call checks it against the device.
  int id = 0;
  const Format* format = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Block block;
  bool has_zero_point = false;
  /// For each matrix: 0 without a global scale, else 1 or `rows`.
  std::int64_t global_scales = 0;
  DType scale_dtype = DType::float32;
  /// The matrices of a stack of experts.
  std::int64_t batch = 1;
};

/// A packed buffer starts at a multiple of this many bytes.
inline constexpr std::size_t kPackedAlignment = 16;

struct PackedView {
  PackedLayout layout;
  const void* data = nullptr;
  std::size_t bytes = 0;
  Device device;
};

/// The layout that suits activations of that format (null for floats). Others stay correct.
PackedLayout packed_layout(const QuantizedView& w, const Format* activations = nullptr);

std::size_t packed_bytes(const PackedLayout& layout);

/// Fills `buffer`, which is on the device of `w`, and waits until its bytes are complete.
/// Keep the layout that it returns: its id also records what the weight's values allow.
PackedView pack(const QuantizedView& w, const PackedLayout& layout, std::span<std::byte> buffer,
                const Context& context = {});

/// Writes back exactly the bytes that were packed.
void unpack(const PackedView& w, const MutableQuantizedView& out, const Context& context = {});

}  // namespace tightbit
