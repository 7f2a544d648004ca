// From a row segment's values to the range of each of its blocks.
#pragma once

#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace tightbit::cpu {

/// Compares the two as vectors of Int.
template <class Int, class Ints>
TB_INLINE Ints larger(Ints a, Ints b) {
  using V = Vector<Int, sizeof(Ints)>;
  return as<Ints>(max_of(as<V>(a), as<V>(b)));
}

/// The largest of `count` elements, masked, is in some element of the result; or that is zero.
template <class Isa, class Int>
TB_INLINE typename Isa::Ints maxima(const Int* x, int64_t count, Int mask) {
  using V = Vector<Int, Isa::kBytes>;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  V best{};
  for (; count >= kCount; count -= kCount, x += kCount) {
    prefetch(x, kMeasureLookahead);
    best = max_of(best, load<V>(x) & mask);
  }
  if (sizeof(Int) == 2 && count == Isa::kLanes) {
    best = max_of(best, as<V>(Isa::load_words(reinterpret_cast<const uint16_t*>(x))) & mask);
  } else if (__builtin_expect(count > 0, 0)) {
    best = max_of(best, load_up_to<V>(x, count * sizeof(Int)) & mask);
  }
  return as<typename Isa::Ints>(best);
}

/// Each lane becomes the float whose bits, read as an Int, are the largest in it.
template <class Isa, class T, class Int>
TB_INLINE typename Isa::Floats largest_in_lanes(typename Isa::Ints best) {
  using Ints = typename Isa::Ints;
  if constexpr (T::kDType == DType::bfloat16) {
    const auto raised = as<Ints>(as<typename Isa::Uints>(best) << 16);
    return as<typename Isa::Floats>(larger<Int>(best, raised) & ~0xFFFF);
  } else if constexpr (T::kDType == DType::float16) {
    return Isa::widen_fp16(Isa::unzip(larger<Int>(best, best >> 16)).low);
  } else {
    return as<typename Isa::Floats>(best);
  }
}

/// Lane i is that float of all `blocks[i]`, which is spent.
template <class Isa, class T, class Int>
TB_INLINE typename Isa::Floats largest_in_each(typename Isa::Ints (&blocks)[Isa::kLanes]) {
  using Ints = typename Isa::Ints;
  return largest_in_lanes<Isa, T, Int>(
      reduce_each<Isa>(blocks, [](Ints a, Ints b) TB_INLINE_LAMBDA { return larger<Int>(a, b); }));
}

/// Each lane has the largest masked elements of `Vectors` neighbouring lanes from `x` on.
template <class Isa, int Vectors, class Int>
TB_INLINE typename Isa::Ints largest_of_neighbours(const Int* x, Int mask) {
  if constexpr (Vectors == 1) {
    return as<typename Isa::Ints>(load<Vector<Int, Isa::kBytes>>(x) & mask);
  } else {
    constexpr int kHalf = Vectors / 2 * Isa::kBytes / sizeof(Int);
    const auto a = largest_of_neighbours<Isa, Vectors / 2>(x, mask);
    const auto b = largest_of_neighbours<Isa, Vectors / 2>(x + kHalf, mask);
    return larger<Int>(Isa::every_other(a, b, 0), Isa::every_other(a, b, 1));
  }
}

/// For each of the kLanes blocks from element `first` on: the float whose bits, read as an Int and
/// masked, are the largest; or zero.
template <class Isa, class T, class Int>
TB_INLINE typename Isa::Floats largest(const void* x, RowSegment segment, int64_t first, Int mask) {
  using Ints = typename Isa::Ints;
  using V = Vector<Int, Isa::kBytes>;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  const Int* from = static_cast<const Int*>(x) + first;
  int64_t left = segment.count - first;
  if (segment.block % kCount == 0 && left >= segment.block * Isa::kLanes) {
    // Side by side, short blocks share one loop.
    Ints blocks[Isa::kLanes];
    TB_UNROLL
    for (Ints& block : blocks) block = Ints{};
    const Int* const end = from + segment.block;
    do {
      TB_UNROLL
      for (int i = 0; i < Isa::kLanes; ++i)
        blocks[i] = larger<Int>(blocks[i], as<Ints>(load<V>(from + i * segment.block) & mask));
    } while ((from += kCount) != end);
    return largest_in_each<Isa, T, Int>(blocks);
  }
  Ints blocks[Isa::kLanes];
  TB_NO_UNROLL
  for (Ints& block : blocks) {
    const int64_t count = min_of(segment.block, left);
    block = maxima<Isa>(from, count, mask);
    from += count;
    left -= count;
  }
  return largest_in_each<Isa, T, Int>(blocks);
}

/// Measures the magnitudes of blocks that are `Halves` of a vector wide, kLanes blocks at a time.
/// Returns the number of blocks that it has measured.
template <class Isa, class T, int Halves, class Int>
TB_INLINE int64_t measure_short(const void* values, int64_t count, Int mask, Ranges& ranges) {
  using Ints = typename Isa::Ints;
  using V = Vector<Int, Isa::kBytes>;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  constexpr int kBlock = Halves * kCount / 2;
  const auto* x = static_cast<const Int*>(values);
  int64_t first = 0;
  for (; (first + Isa::kLanes) * kBlock <= count; first += Isa::kLanes) {
    // Short blocks take so long to measure that memory would idle. So this prefetches some of
    // the lines that encoding does.
    for (int line = 0; line < kBlock * Isa::kLanes * int{sizeof(Int)}; line += 4 * kLineBytes)
      prefetch_far(x, kConversionLookahead + line);
    typename Isa::Floats found;
    if constexpr (Halves == 1) {
      found = largest_in_lanes<Isa, T, Int>(largest_of_neighbours<Isa, Isa::kLanes / 2>(x, mask));
      x += kBlock * Isa::kLanes;
    } else {
      Ints blocks[Isa::kLanes];
      TB_UNROLL
      for (Ints& block : blocks) {
        block = as<Ints>(load<V>(x) & mask);
        if constexpr (Halves == 4) block = larger<Int>(block, as<Ints>(load<V>(x + kCount) & mask));
        x += kBlock;
      }
      found = largest_in_each<Isa, T, Int>(blocks);
    }
    store(ranges.highest + first, max_of(load<Ints>(ranges.highest + first), as<Ints>(found)));
  }
  return first;
}

/// Floats of one sign are ordered like their bits, with infinity and then NaN on top. So the signed
/// maximum is the highest value, and the unsigned one is the lowest if any is negative.
template <class Isa, class T>
void measure(const void* x, RowSegment segment, bool symmetric, Ranges& ranges) {
  using Floats = typename Isa::Floats;
  using Signed = std::conditional_t<sizeof(typename T::Storage) == 2, int16_t, int32_t>;
  using Unsigned = std::make_unsigned_t<Signed>;
  constexpr auto kAll = static_cast<Unsigned>(-1);
  const auto mask = static_cast<Signed>(symmetric ? kAll >> 1 : kAll);
  int64_t i = 0;
  if (symmetric) {
    constexpr int kCount = Isa::kBytes / sizeof(Signed);
    if constexpr (kHasHalfBlocks<Isa> && sizeof(Signed) == 2) {
      if (segment.block == kCount / 2) i = measure_short<Isa, T, 1>(x, segment.count, mask, ranges);
    }
    if (segment.block == kCount) i = measure_short<Isa, T, 2>(x, segment.count, mask, ranges);
    if (segment.block == 2 * kCount) i = measure_short<Isa, T, 4>(x, segment.count, mask, ranges);
  }
  for (; i * segment.block < segment.count; i += Isa::kLanes) {
    // Follows Range::include.
    const auto include = [&](Floats values) {
      const auto nan = values != values;  // NOLINT(misc-redundant-expression)
      store(ranges.lowest + i, min_of(load<Floats>(ranges.lowest + i), values));
      store(ranges.highest + i, nan ? values : max_of(load<Floats>(ranges.highest + i), values));
    };
    include(largest<Isa, T>(x, segment, i * segment.block, mask));
    if (!symmetric) include(largest<Isa, T>(x, segment, i * segment.block, kAll));
  }
}

}  // namespace tightbit::cpu
