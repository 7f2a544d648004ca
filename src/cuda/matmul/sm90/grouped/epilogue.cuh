// The epilogue of the grouped kernel, straight from a warp's registers. A lane has a gate and the
// matching up projection, or its neighbour has, so the projections never reach memory.
#pragma once

#include "cuda/matmul/common/approximate_math.cuh"
#include "cuda/matmul/common/fragment_stores.cuh"
#include "cuda/matmul/sm90/grouped/shared_storage.cuh"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda::grouped {

class Epilogue {
 public:
  TB_DEVICE Epilogue(const Params& p, const Slot& slot, int row)
      : p_(p),
        slot_(slot),
        rows_(warp_uniform(slot.work.rows)),
        corner_{slot.work.first_row, slot.work.first_channel + row},
        operands_{{slot.of_blocks[0], row}, {slot.of_blocks[1], row}} {}

  template <int Count>
  TB_DEVICE void write(const float (&sums)[kBlocks][Count]) const {
    if (!p_.product.groups.activates) return write_plain(sums);
    const Activation& activation = p_.product.groups.activation;
    if (activation.function != Activation::Function::silu || activation.limits_result)
      return write_activated(sums, activation);
    // The usual case then has no branch for each value.
    Activation known = activation;
    known.function = Activation::Function::silu;
    known.limits_result = false;
    write_activated(sums, known);
  }

 private:
  /// For each block, two fragments of 8 tokens.
  using Batch = Quad<float>[kBlocks][2];

  /// Calls `body(token, values)` for each 16 tokens. To keep the code short it is a loop, whose
  /// branches move the sums to the same registers.
  template <int Count, class Body>
  TB_DEVICE void for_each_batch(const float (&sums)[kBlocks][Count], const Body& body) const {
#pragma unroll 1
    for (int token = 0; token < rows_; token += 16) {
      Batch values;
      take<0, Count>(sums, token / 2, values);
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        Quad<float>& quad = values[i / 2][i % 2];
        quad = operands_[i / 2].apply(quad, slot_.token_factors + token + i % 2 * 8);
      }
      body(token, values);
    }
  }

  template <int First, int End, int Count>
  TB_DEVICE static void take(const float (&sums)[kBlocks][Count], int first, Batch& values) {
    if constexpr (End - First > 8) {
      constexpr int kMiddle = (First + End) / 16 * 8;
      first < kMiddle ? take<First, kMiddle>(sums, first, values)
                      : take<kMiddle, End>(sums, first, values);
    } else {
#pragma unroll
      for (int i = 0; i < 8 * kBlocks; ++i)
        values[i / 8][i / 4 % 2].acc[i % 4] = ptx::copy_register(sums[i / 8][First + i % 8]);
    }
  }

  [[nodiscard]] TB_DEVICE Destination destination(int64_t channels) const {
    return {p_.product.out, corner_.token + rows_, static_cast<int>(channels)};
  }
  [[nodiscard]] TB_DEVICE FragmentCorner corner_of(int block, int token = 0) const {
    return {corner_.token + token, corner_.channel + block * p_.block_step};
  }

  template <int Count>
  TB_DEVICE void write_plain(const float (&sums)[kBlocks][Count]) const {
    const Destination to = destination(p_.product.n);
    const auto store_all = [&](const auto(&stores)[kBlocks]) TB_INLINE_LAMBDA {
      for_each_batch(sums, [&](int token, const Batch& values) TB_INLINE_LAMBDA {
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i)
          stores[i % kBlocks].store(values[i % kBlocks][i / kBlocks], token + i / kBlocks * 8);
      });
    };
    if (p_.stores_quads) {
      const QuadStores stores[kBlocks] = {{to, corner_of(0)}, {to, corner_of(1)}};
      return store_all(stores);
    }
    const ElementStores stores[kBlocks] = {{to, corner_of(0)}, {to, corner_of(1)}};
    store_all(stores);
  }

  template <int Count>
  TB_DEVICE void write_activated(const float (&sums)[kBlocks][Count], Activation activation) const {
    const auto activated = [&](Activation::Gate gate, const Quad<float>& gates,
                               const Quad<float>& ups) TB_INLINE_LAMBDA {
      Activation known = activation;
      known.gate = gate;
      Quad<float> results;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        results.acc[i] = activate<ApproximateMath>(known, gates.acc[i], ups.acc[i]);
      return results;
    };
    using enum Activation::Gate;
    const Destination to = destination(p_.product.n / (activation.gate == none ? 1 : 2));
    if (activation.gate == first_half) {
      const QuadStores stores(to, corner_);
      for_each_batch(sums, [&](int token, const Batch& values) TB_INLINE_LAMBDA {
        stores.store(activated(first_half, values[0][0], values[1][0]), token);
        stores.store(activated(first_half, values[0][1], values[1][1]), token + 8);
      });
    } else if (activation.gate == none) {
      const QuadStores stores[kBlocks] = {{to, corner_of(0)}, {to, corner_of(1)}};
      for_each_batch(sums, [&](int token, const Batch& values) TB_INLINE_LAMBDA {
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          const Quad<float>& quad = values[i % kBlocks][i / kBlocks];
          stores[i % kBlocks].store(activated(none, quad, quad), token + i / kBlocks * 8);
        }
      });
    } else {
      // The 16 rows of each block give 8 channels, which together make a fragment.
      const QuadStores stores(to, {corner_.token, corner_.channel / 2}, p_.block_step / 2);
      for_each_batch(sums, [&](int token, const Batch& values) TB_INLINE_LAMBDA {
#pragma unroll
        for (int eight = 0; eight < 2; ++eight) {
          Quad<float> gates;
          Quad<float> ups;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float (&quad)[4] = values[i / 2][eight].acc;
            pair_rows(quad[i % 2], quad[2 + i % 2], gates.acc[i], ups.acc[i]);
          }
          stores.store(activated(even_rows, gates, ups), token + 8 * eight);
        }
      });
    }
  }

  /// From a lane's rows r and r + 8 to rows 2r and 2r + 1. Even rows offer the upper one first, and
  /// odd rows the lower, so two shuffles serve all.
  TB_DEVICE static void pair_rows(float upper, float lower, float& even, float& odd) {
    const int row = accumulator_row(0);
    const bool wants_upper = row < 4;
    const int even_lane = 2 * row % 8 * 4 + lane_index() % 4;
    const float first =
        __shfl_sync(kAllLanes, row % 2 == 0 ? upper : lower, even_lane + (wants_upper ? 0 : 4));
    const float second =
        __shfl_sync(kAllLanes, row % 2 == 0 ? lower : upper, even_lane + (wants_upper ? 4 : 0));
    even = wants_upper ? first : second;
    odd = wants_upper ? second : first;
  }

  const Params& p_;
  const Slot& slot_;
  int rows_;
  FragmentCorner corner_;
  ChannelOperands operands_[kBlocks];
};

}  // namespace tightbit::cuda::grouped
