// The end of the decode kernel. It has few warps and the next grid waits for it, so what counts is
// the number of instructions and barriers in a row.
//
// Accumulators keep the MMA's layout, in fragments of 16 channels by 8 tokens. If a tile has one
// part, each warp scales and stores its own. Otherwise the fragments are dealt out to the CTAs:
//
//   each warp --st.async, or a plain store--> the owner's inbox [fragment][part][lane]
//   the owner waits at one mbarrier, and each of its warps adds up a fragment's parts in order
//
// A cluster may hold tiles of several weights: a gate's and the up projection's, or the experts of
// one token. The parts then go by tile. An expert's are scaled and weighted before they are sent.
#pragma once

#include "cuda/matmul/common/approximate_math.cuh"
#include "cuda/matmul/common/fragment_stores.cuh"
#include "cuda/matmul/sm90/decode/shared_storage.cuh"

namespace tightbit::cuda::decode {

inline constexpr int kFragmentBytes = kWarpSize * sizeof(Quad<float>);

/// Fragment number `row_warp * groups + group`, for a group of 8 tokens, belongs to the CTA of that
/// rank modulo `ctas`. The quotient is its slot there.
template <class Cta>
class Inbox {
 public:
  using Sums = Quad<typename Cta::Traits::Accumulator>;

  TB_DEVICE explicit Inbox(const Cta& cta)
      : p_(cta.p),
        reduction_(p_.reduction),
        ready_(cta.control().epilogue_ready),
        inbox_(cta.memory + reduction_.inbox_offset + lane_index() * sizeof(Sums)),
        first_rank_(cta.tile_rank() * p_.config.split_k),
        rank_(Cta::kMode == Mode::dense ? cta.work.split : ptx::cluster_rank()),
        tokens_(cta.tokens()) {}

  /// This CTA's first slot for the rows of that warp, or of a later one.
  [[nodiscard]] TB_DEVICE int first_slot(int row_warp) const {
    return reduction_.ctas.divide(row_warp * groups() + reduction_.ctas.value() - 1 - rank_);
  }
  [[nodiscard]] TB_DEVICE int token_in(int slot, int row_warp) const {
    return 8 * (slot * reduction_.ctas.value() + rank_ - row_warp * groups());
  }
  [[nodiscard]] TB_DEVICE int bytes_from_other_ctas() const {
    return first_slot(p_.row_warps.value()) * (reduction_.parts - p_.k_slices) * kFragmentBytes /
           4 * sending_quarters();
  }

  TB_DEVICE void send(const typename Cta::Accumulators& acc, int row_warp, int k_slice) const {
    uint8_t* const first = inbox_ + (rank_ * p_.k_slices + k_slice) * kFragmentBytes;
    const bool sends = lane_index() % 4 < sending_quarters();
#pragma unroll
    for (int group = 0; group < Cta::kTokens / 8; ++group) {
      if (group > 0 && 8 * group >= tokens_) break;
      const uint32_t fragment = row_warp * groups() + group;
      const uint32_t slot = reduction_.ctas.divide(fragment);
      const int owner = fragment - slot * reduction_.ctas.value();
      uint8_t* const to = first + slot * reduction_.parts * kFragmentBytes;
      const Sums sums{acc[4 * group], acc[4 * group + 1], acc[4 * group + 2], acc[4 * group + 3]};
      if (owner == rank_) {
        *reinterpret_cast<Sums*>(to) = sums;
      } else if (sends) {
        ready_.store_in_cta(first_rank_ + owner, ptx::shared_address(to),
                            __builtin_bit_cast(uint4, sums));
      }
    }
    ready_.arrive();
  }

  /// Adds up some of the parts in each of those slots. Several loads are in flight: of slots if
  /// there are many, and otherwise of parts.
  template <int Count>
  TB_DEVICE void add(const int (&slots)[Count], int first_part, int parts,
                     Sums (&totals)[Count]) const {
    constexpr int kAtOnce = Count > 2 ? 2 : 4;
    const auto* from = reinterpret_cast<const Sums*>(inbox_) + first_part * kWarpSize;
#pragma unroll 1
    for (int left = parts; left > 0; left -= kAtOnce, from += kAtOnce * kWarpSize) {
      Sums loaded[kAtOnce * Count];
#pragma unroll
      for (int i = 0; i < kAtOnce * Count; ++i) {
        const int part = i / Count;
        loaded[i] = part == 0 || part < left
                        ? from[(slots[i % Count] * reduction_.parts + part) * kWarpSize]
                        : Sums{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * Count; ++i) totals[i % Count].add(loaded[i]);
    }
  }

 private:
  [[nodiscard]] TB_DEVICE int groups() const { return Cta::kTokens == 8 ? 1 : (tokens_ + 7) / 8; }
  /// Each quarter of the lanes has two tokens.
  [[nodiscard]] TB_DEVICE int sending_quarters() const {
    return Cta::kTokens == 8 ? (tokens_ + 1) / 2 : 4;
  }

  const Params& p_;
  const Reduction& reduction_;
  ptx::Mbarrier& ready_;
  uint8_t* inbox_;
  int first_rank_;
  int rank_;
  int tokens_;
};

template <class Cta>
class Epilogue {
 public:
  TB_DEVICE explicit Epilogue(const Cta& cta)
      : cta_(cta), p_(cta.p), product_(cta.product), tile_(cta.work.tile) {}

  TB_DEVICE void run(typename Cta::Accumulators& acc, int row_warp, int k_slice) const {
    const Reduction& reduction = p_.reduction;
    if (reduction.syncs_first) {
      p_.is_clustered ? ptx::cluster_sync()
                      : ptx::named_barrier_sync(1, cta_.consumer_warps() * kWarpSize);
    }
    if (Cta::kMode == Mode::dense && reduction.is_direct)
      return write_own(acc, row_warp * kWarpRows);
    if constexpr (kMayCombine) {
      if (combines()) weight(acc, row_warp * kWarpRows, k_slice);
    }

    const Inbox<Cta> inbox(cta_);
    inbox.send(acc, row_warp, k_slice);
    const FragmentCorner corner{tile_.first_token, tile_.first_channel + row_warp * kWarpRows};
    const Share share{inbox.first_slot(row_warp) + k_slice, inbox.first_slot(row_warp + 1),
                      row_warp};
    if constexpr (Cta::kMode != Mode::dense) {
      if (p_.gating.applies) return write_activated(inbox, share);
    }
    if (reduction.stores_quads) return write_share(inbox, share, QuadStores(destination(), corner));
    write_share(inbox, share, ElementStores(destination(), corner));
  }

 private:
  using Sums = typename Inbox<Cta>::Sums;
  static constexpr bool kMayCombine = Cta::kIsGrouped && std::is_same_v<Sums, Quad<float>>;

  [[nodiscard]] TB_DEVICE bool combines() const {
    return kMayCombine && cta_.given.product.groups.weights.apply;
  }

  /// A warp finishes fragments of its own rows, and those that share the rows take turns.
  struct Share {
    int first_slot;
    int end_slot;
    int row_warp;
  };

  [[nodiscard]] TB_DEVICE Destination destination() const {
    return {product_.out, tile_.first_token + cta_.tokens(), static_cast<int>(product_.n)};
  }

  TB_DEVICE static Quad<float> widen(const Sums& sums) {
    return {static_cast<float>(sums.acc[0]), static_cast<float>(sums.acc[1]),
            static_cast<float>(sums.acc[2]), static_cast<float>(sums.acc[3])};
  }

  template <class Stores>
  TB_DEVICE void write_share(const Inbox<Cta>& inbox, const Share& share,
                             const Stores& stores) const {
    constexpr int kAtOnce = Cta::kTokens <= 16 ? 1 : Cta::kTokens <= 32 ? 2 : 3;
    const auto& operands = cta_.control().operands;
    const int row = share.row_warp * kWarpRows;
    [[maybe_unused]] bool has_residual = false;
    [[maybe_unused]] float residual_scale = 1.0F;
    if constexpr (Cta::kMode == Mode::fused) {
      has_residual = cta_.given.residual != nullptr;
      residual_scale = cta_.p.residual_scale;
    }
    cta_.control().epilogue_ready.wait(0);
    const ChannelOperands of_channels(operands, row);
#pragma unroll 1
    for (int first = share.first_slot; first < share.end_slot; first += kAtOnce * p_.k_slices) {
      // Beyond its share, a warp writes the first fragment again.
      int slots[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        slots[i] = first + i * p_.k_slices < share.end_slot ? first + i * p_.k_slices : first;
      Sums sums[kAtOnce] = {};
      inbox.add(slots, 0, p_.reduction.parts, sums);
      Quad<float> values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values[i] = widen(sums[i]);
      if constexpr (std::is_same_v<Sums, Quad<int32_t>>) {
        if (__builtin_expect(cta_.given.product.has_zero_points(), 0)) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            values[i] = fragment_without_zero_points(
                product_, sums[i],
                {tile_.first_token + inbox.token_in(slots[i], share.row_warp),
                 tile_.first_channel + row});
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int token = inbox.token_in(slots[i], share.row_warp);
        if (!combines()) values[i] = of_channels.apply(values[i], operands.token_factor + token);
        if constexpr (Cta::kMode == Mode::fused) {
          if (has_residual) add_residual(values[i], {token, row}, residual_scale);
        }
        stores.store(values[i], token);
      }
    }
  }

  /// `at` is within the tile. What the residual does not have is never stored.
  TB_DEVICE void add_residual(Quad<float>& values, FragmentCorner at, float scale) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint16_t* of_token =
          cta_.residual(min(at.token + accumulator_column(i), cta_.tokens() - 1));
      values.acc[i] = Cta::Traits::Element::widen(of_token[at.channel + accumulator_row(i)]) +
                      values.acc[i] * scale;
    }
  }

  TB_DEVICE void write_own(const typename Cta::Accumulators& acc, int row) const {
    const auto& operands = cta_.control().operands;
    const QuadStores stores(destination(), {tile_.first_token, tile_.first_channel + row});
    cta_.control().epilogue_ready.wait(0);
    const ChannelOperands of_channels(operands, row);
#pragma unroll
    for (int i = 0; i < Cta::kTokens / 2; i += 4) {
      const Quad<float> values = widen({acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
      stores.store(of_channels.apply(values, operands.token_factor + 2 * i), 2 * i);
    }
  }

  /// Makes the accumulators this part's share in the token's sum. A pair with no expert has none.
  TB_DEVICE void weight(typename Cta::Accumulators& acc, int row, int k_slice) const {
    auto& control = cta_.control();
    control.operands_ready.wait(0);
    // With no K tile, no barrier has ordered the quantizer's writes of the token's factor.
    if (cta_.work.k_tiles.count <= 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[i] = 0.0F;
      return;
    }
    const ChannelOperands of_channels(control.operands, row,
                                      /*with_bias=*/cta_.work.split == 0 && k_slice == 0);
    const Quad<float> values =
        of_channels.apply({acc[0], acc[1], acc[2], acc[3]}, control.operands.token_factor);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = values.acc[i] * control.part_weight;
  }

  TB_DEVICE void write_activated(const Inbox<Cta>& inbox, const Share& share) const {
    const Gating& gating = p_.gating;
    const Activation& activation = gating.activation;
    const int first = tile_.first_channel -
                      (tile_.first_channel < gating.gate_channels ? 0 : gating.gate_channels);
    const FragmentCorner corner{tile_.first_token, first + share.row_warp * kWarpRows};
    if (gating.is_usual) {
      const QuadStores stores(
          {product_.out, tile_.first_token + cta_.tokens(), gating.gate_channels}, corner);
      Activation known = activation;
      known.function = Activation::Function::silu;
      known.gate = Activation::Gate::first_half;
      known.limits_result = false;
      return for_each_pair(inbox, share, [&](int token, Quad<float> gates, const Quad<float>& ups) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          gates.acc[i] = activate<ApproximateMath>(known, gates.acc[i], ups.acc[i]);
        stores.store(gates, token);
      });
    }
    const bool is_interleaved = activation.gate == Activation::Gate::even_rows;
    for_each_pair(inbox, share, [&](int token, const Quad<float>& gates, const Quad<float>& ups) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float below = __shfl_down_sync(kAllLanes, gates.acc[i], 4);
        const float value =
            activate<ScalarMath>(activation, gates.acc[i], is_interleaved ? below : ups.acc[i]);
        const int row = corner.channel + accumulator_row(i);
        if (row < gating.gate_channels && !(is_interleaved && row % 2 != 0)) {
          store_output(product_, corner.token + token + accumulator_column(i),
                       is_interleaved ? row / 2 : row, value);
        }
      }
    });
  }

  /// Calls `body(token, gates, ups)` for each fragment of the share. Without halves they are equal.
  template <class Body>
  TB_DEVICE void for_each_pair(const Inbox<Cta>& inbox, const Share& share,
                               const Body& body) const {
    const auto& own = cta_.control().operands;
    const int row = share.row_warp * kWarpRows;
    const int parts = p_.config.split_k * p_.k_slices;
    const bool has_halves = p_.gating.has_halves();
    const bool is_gate = ptx::cluster_rank() < p_.config.split_k;
    cta_.control().epilogue_ready.wait(0);
    const ChannelOperands of_own(own, row);
    const ChannelOperands of_other =
        has_halves ? ChannelOperands(cta_.tail().of_other_tile, row) : of_own;
    const ChannelOperands of_gate = is_gate ? ChannelOperands(of_own) : ChannelOperands(of_other);
    const ChannelOperands of_up = is_gate ? ChannelOperands(of_other) : ChannelOperands(of_own);
#pragma unroll 1
    for (int slot = share.first_slot; slot < share.end_slot; slot += p_.k_slices) {
      const int token = inbox.token_in(slot, share.row_warp);
      Sums gates[1] = {};
      Sums ups[1] = {};
      inbox.template add<1>({slot}, 0, parts, gates);
      inbox.template add<1>({slot}, has_halves ? parts : 0, parts, ups);
      body(token, of_gate.apply(widen(gates[0]), own.token_factor + token),
           of_up.apply(widen(ups[0]), own.token_factor + token));
    }
  }

  const Cta& cta_;
  const Params& p_;
  const Matmul& product_;
  const Tile& tile_;
};

}  // namespace tightbit::cuda::decode
