// The steps of `moe` around its two grouped products, as a back end receives them:
//
//   ids --Route--> rows sorted by expert
//   x --Gather--> [rows, H] --product--> [rows, 2I] --Activate--> [rows, I] --product--> [rows, N]
//   --Combine--> out
//
// Each pair of a token and a slot has a row of its own. On a GPU the first product may do the work
// of Gather and Activate, and a few tokens skip Route and Gather: their rows are then in the pairs'
// order.
//
// Each job's `write` defines one element of its `out`, whose rows are contiguous.
#pragma once

#include "backend/backend.h"
#include "numeric/activation.h"

namespace tightbit {

TB_HD float load_element(const View& from, int64_t row, int64_t column) {
  return load_float(from.data, from.dtype, offset_of(from.strides, {0, row, column}));
}

TB_HD void store_element(const MutableView& to, int64_t row, int64_t column, float value) {
  store_float(to.data, to.dtype, row * to.strides.row + column, value);
}

struct TopkSoftmax : TopkSoftmaxArguments {
  /// Orders a token's logits, with no two equal: the value's bits, and then the index reversed.
  using Rank = uint64_t;

  /// Never zero.
  [[nodiscard]] TB_HD static Rank rank_of(float logit, int index) {
    // The sum turns -0 into 0.
    const uint32_t bits = bits_of(logit + 0.0F);
    uint32_t key = (bits & kSign) != 0 ? ~bits : bits | kSign;
    if ((bits & ~kSign) > kInfinity) key = kFloatNanBits | kSign;
    return Rank{key} << 32 | ~static_cast<uint32_t>(index);
  }
  [[nodiscard]] TB_HD static int index_of(Rank rank) { return static_cast<int>(~rank); }
  [[nodiscard]] TB_HD static float value_of(Rank rank) {
    const auto key = static_cast<uint32_t>(rank >> 32);
    return float_of((key & kSign) != 0 ? key ^ kSign : ~key);
  }

  TB_HD void write(int64_t token, int slot, Rank rank, float weight) const {
    static_cast<int64_t*>(ids.data)[token * ids.strides.row + slot] = index_of(rank);
    store_element(weights, token, slot, weight);
  }

 private:
  static constexpr uint32_t kSign = 0x80000000U;
  static constexpr uint32_t kInfinity = 0x7F800000U;
};

/// A stable sort of the pairs by expert. Those with none come last.
struct Route {
  Routing routing;
  /// For each expert, the end of its rows.
  int32_t* ends = nullptr;
  int32_t* pair_of_row = nullptr;
  /// -1 for a pair with no expert.
  int32_t* row_of_pair = nullptr;
  /// A GPU clears these: one `Groups::tile_counter` for each product.
  uint32_t* tile_counters = nullptr;
  static constexpr int kProducts = 2;
};

struct Gather {
  View x;
  PairWeights weights;
  const int32_t* pair_of_row = nullptr;
  /// Of the dtype of x.
  MutableView out;

  TB_HD void write(int64_t row, int64_t column) const {
    const int token = pair_of_row[row] / weights.slots();
    const float weight = weights.at(token, pair_of_row[row] % weights.slots());
    store_element(out, row, column, load_element(x, token, column) * weight);
  }
};

struct Activate {
  Activation activation;
  /// Dense. They are float32, or on a GPU also of the dtype of `out`.
  View values;
  MutableView out;

  TB_HD void write(int64_t row, int64_t column) const {
    const bool is_interleaved = activation.gate == Activation::Gate::even_rows;
    const int64_t gate = is_interleaved ? 2 * column : column;
    const int64_t to_up =
        activation.gate == Activation::Gate::first_half ? out.shape.columns : int{is_interleaved};
    store_element(out, row, column,
                  activate<ScalarMath>(activation, load_element(values, row, gate),
                                       load_element(values, row, gate + to_up)));
  }
};

struct Combine {
  /// Dense, and as wide as `out`. They are float32, or on a GPU also bfloat16.
  View rows;
  PairWeights weights;
  /// Without `row_of_pair`, the rows are in the pairs' order.
  Route route;
  MutableView out;

  /// Negative for a pair with no expert.
  [[nodiscard]] TB_HD int row_of(int pair) const {
    if (route.row_of_pair != nullptr) return route.row_of_pair[pair];
    return route.routing.expert_of(pair) < route.routing.experts ? pair : -1;
  }

  /// Calls `body(row, weight)` for each of the token's slots that has an expert, in order.
  TB_CALLS_EITHER_SIDE
  template <class Body>
  TB_HD void for_each_row(int64_t token, const Body& body) const {
    for (int slot = 0; slot < weights.slots(); ++slot) {
      const int64_t row = row_of(static_cast<int>(token) * weights.slots() + slot);
      if (row >= 0) body(row, weights.at(token, slot));
    }
  }

  TB_HD void write(int64_t token, int64_t column) const {
    float sum = 0.0F;
    for_each_row(token, [&](int64_t row, float weight)
                            TB_INLINE_LAMBDA { sum += load_element(rows, row, column) * weight; });
    store_element(out, token, column, sum);
  }
};

/// What mixtures of experts ask of a kind of device. No function is given empty work.
class ExpertOps {
 public:
  virtual ~ExpertOps() = default;

  virtual void topk_softmax(const TopkSoftmax& job, const Queue& queue) const = 0;
  virtual void route(const Route& job, const Queue& queue) const = 0;
  virtual void gather(const Gather& job, const Queue& queue) const = 0;
  virtual void activate(const Activate& job, const Queue& queue) const = 0;
  virtual void combine(const Combine& job, const Queue& queue) const = 0;

  /// The kernels for a Matmul with `groups`, in order of preference. A device whose memory is the
  /// host's has none: the ops read the groups there, and give each to the dense kernels.
  [[nodiscard]] virtual std::span<const MatmulKernel* const> grouped_kernels() const { return {}; }
};

}  // namespace tightbit
