// What the ops that go along one row share.
#pragma once

#include "cpu/simd/codecs.h"
#include "cpu/simd/vector_math.h"

namespace tightbit::cpu {

/// A vector's worth of columns, or the fewer that end the row.
template <class Isa>
struct Piece {
  int64_t first;
  int64_t count;

  template <class From>
  TB_INLINE typename Isa::Floats read(const void* row) const {
    const auto* from = static_cast<const typename From::Storage*>(row) + first;
    if (count == Isa::kLanes) return load_floats<Isa, From>(from);
    typename From::Storage padded[Isa::kLanes] = {};
    std::memcpy(padded, from, count * sizeof(*from));
    return load_floats<Isa, From>(padded);
  }
  template <class To>
  TB_INLINE void write(void* row, typename Isa::Floats values) const {
    auto* to = static_cast<typename To::Storage*>(row) + first;
    store_up_to(to, narrow<Isa, To>(values), count * sizeof(*to));
  }
  [[nodiscard]] TB_INLINE Piece moved_by(int64_t columns) const { return {first + columns, count}; }
};

template <class Isa, class Body>
TB_INLINE void for_each_piece(int64_t first, int64_t end, const Body& body) {
  for (; first + Isa::kLanes <= end; first += Isa::kLanes) body(Piece<Isa>{first, Isa::kLanes});
  if (first < end) body(Piece<Isa>{first, end - first});
}

/// The sum of a row's squares, in the order that numeric/fused.h gives.
template <class Isa, class T>
float sum_squares(const typename T::Storage* row, int64_t columns, float shrink) {
  using Floats = typename Isa::Floats;
  using namespace squares;
  float total = 0.0F;
  for (int64_t first = 0; first < columns; first += kSegment) {
    // Each level of the tree follows the one below it. A zero evens out an odd one.
    float tree[2 * kSegment / kLeafValues + kLeaves];
    int count = 0;
    const auto add_block = [&](const typename T::Storage* block) TB_INLINE_LAMBDA {
      for (int leaf = 0; leaf < kLeaves; leaf += Isa::kLanes, count += Isa::kLanes) {
        Floats sum{};
        for (int i = leaf; i < kBlock; i += kLeaves) {
          const Floats values = load_floats<Isa, T>(block + i) * shrink;
          sum = VectorMath<Isa>::fma(values, values, sum);
        }
        store(tree + count, sum);
      }
    };
    const int64_t end = min_of(first + kSegment, columns);
    int64_t column = first;
    for (; column + kBlock <= end; column += kBlock) add_block(row + column);
    if (column < end) {
      typename T::Storage padded[kBlock] = {};
      std::memcpy(padded, row + column, (end - column) * sizeof(*row));
      add_block(padded);
    }

    float* level = tree;
    for (; count > 1; count /= 2) {
      if (count % 2 != 0) level[count++] = 0.0F;
      float* next = level + count;
      for (int64_t i = 0; i < count / 2; ++i) next[i] = level[2 * i] + level[2 * i + 1];
      level = next;
    }
    total += level[0];
  }
  return total;
}

}  // namespace tightbit::cpu
