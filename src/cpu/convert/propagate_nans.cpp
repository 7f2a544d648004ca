#include <bit>
#include <type_traits>

#include "base/parallel.h"
#include "cpu/backend.h"

namespace tightbit::cpu {
namespace {

/// It has no early exit, so that it vectorizes.
template <class Float>
bool is_finite_row(const View& x, int64_t row) {
  using Storage = typename Float::Storage;
  using Bits = std::conditional_t<sizeof(Storage) == 2, uint16_t, uint32_t>;
  const auto exponent = std::bit_cast<Bits>(Float::narrow(float_of(kFloatInfinityBits)));
  const auto* values = element<Storage>(x, {0, row, 0});
  Bits found = 0;
  for (int64_t column = 0; column < x.shape.columns; ++column) {
    const auto bits = std::bit_cast<Bits>(values[column * x.strides.column]);
    found |= (bits & exponent) == exponent ? 1 : 0;
  }
  return found == 0;
}

}  // namespace

void CpuBackend::propagate_nans(const View& x, const MutableView& out, const Queue& queue) const {
  parallel_for_each(*queue.executor, x.shape.rows, x.shape.columns, [&](int64_t row) {
    if (visit_float(x.dtype, [&]<class Float>(Float) { return is_finite_row<Float>(x, row); }))
      return;
    for (Position at{0, row, 0}; at.column < out.shape.columns; ++at.column)
      store_float(out.data, out.dtype, offset_of(out.strides, at), float_of(kFloatNanBits));
  });
}

}  // namespace tightbit::cpu
