// The mainloops of the grouped kernel. A warp has 16 channels of each block, and takes the blocks
// in turn, so that one's MMAs run while the other is decoded.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/grouped/shared_storage.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/ptx/mma.cuh"

namespace tightbit::cuda::grouped {

/// It lasts from tile to tile.
template <class Traits, class Shared>
class Consumer {
  static constexpr Scheme kScheme = Traits::kScheme;
  using Element = typename Traits::Element;

 public:
  static constexpr int kMostTokens =
      min_of(max_tokens(kScheme, Traits::kPromotes), Shared::kTokens);
  using Sums = float[kBlocks][kMostTokens / 2];

  /// `row` is the warp's first channel in a block.
  TB_DEVICE Consumer(const Params& p, Shared& shared, int row)
      : p_(p), shared_(shared), row_(row) {}

  /// Sets the sums of the tile's rows. The rest are left as they are.
  TB_DEVICE void run(const Slot& slot, Sums& sums) {
    const Work& work = slot.work;
    Matmul product = p_.product;
    product.groups.select(warp_uniform(work.group), product.w, product.bias);
    const int first_channel = warp_uniform(work.first_channel);
    WarpPlace places[kBlocks] = {{first_channel, kBlockChannels, row_},
                                 {first_channel + p_.block_step, kBlockChannels, row_}};
    if constexpr (kScheme != Scheme::w8a8 && kScheme != Scheme::w8a16) {
      // These decoders find all else in the stages, so to them the weight is this tile.
      if (product.w.normalizers != nullptr) product.w.normalizers = slot.normalizers;
      product.n = kBlocks * kBlockChannels;
      places[0].first_channel = 0;
      places[1].first_channel = kBlockChannels;
    }
    const int rows = warp_uniform(work.rows);
    if constexpr (kScheme == Scheme::w8a8) {
      visit_width(rows, sums,
                  [&](auto& acc) TB_INLINE_LAMBDA { multiply_codes(product, places, acc); });
    } else if constexpr (kScheme == Scheme::w4a8) {
      const W4A8Decoder decoders[kBlocks] = {{product, places[0], shared_.tables},
                                             {product, places[1], shared_.tables}};
      visit_width(rows, sums, [&](auto& acc) TB_INLINE_LAMBDA {
        decoders[0].template visit<2>([&](auto variant) TB_INLINE_LAMBDA {
          multiply_w4a8(product, places, decoders, variant, acc);
        });
        decoders[0].restore(acc[0], places[0]);
        decoders[1].restore(acc[1], places[1]);
      });
    } else {
      DecoderOf<Traits, kTileK> decoders[kBlocks] = {{product, places[0]}, {product, places[1]}};
      if constexpr (kScheme == Scheme::w4a16) {
        if (rows <= kMmaTokens) {
          float acc[kBlocks][kMmaTokens / 2] = {};
          decoders[0].visit([&](auto variant)
                                TB_INLINE_LAMBDA { mma_mainloop(decoders, variant, acc); });
#pragma unroll
          for (int block = 0; block < kBlocks; ++block) {
            decoders[block].restore(acc[block]);
#pragma unroll
            for (int i = 0; i < kMmaTokens; ++i)
              sums[block][i] = i < kMmaTokens / 2 ? acc[block][i] : 0.0F;
          }
          return;
        }
      }
      visit_width(rows, sums, [&](auto& acc) TB_INLINE_LAMBDA {
        decoders[0].visit([&](auto variant) TB_INLINE_LAMBDA {
          if constexpr (Traits::kPromotes) {
            multiply_scaled_w8a16(product, places, decoders, variant, acc);
          } else {
            decoding_mainloop(decoders, variant, acc);
          }
        });
        decoders[0].restore(acc[0]);
        decoders[1].restore(acc[1]);
      });
    }
  }

 private:
  static constexpr int kFragments = kTileK / kFragmentK;

  /// Calls `body(acc)` with zeros for the narrowest width that holds the rows.
  template <int Width = least_tokens(kScheme), class Body>
  TB_DEVICE static void visit_width(int rows, Sums& sums, const Body& body) {
    if constexpr (Width < kMostTokens) {
      if (rows > Width)
        return visit_width<wider(kScheme, Traits::kPromotes, Width)>(rows, sums, body);
    }
    typename Traits::Accumulator acc[kBlocks][Width / 2] = {};
    body(acc);
#pragma unroll
    for (int i = 0; i < kBlocks * Width / 2; ++i) {
      const auto sum = acc[i % kBlocks][i / kBlocks];
      sums[i % kBlocks][i / kBlocks] = static_cast<float>(sum);
    }
  }

  [[nodiscard]] TB_DEVICE StageTile tile_at(uint32_t stage, uint32_t offset) const {
    return {ptx::shared_address(shared_.stages), stage, static_cast<uint32_t>(p_.stages.bytes),
            offset};
  }
  [[nodiscard]] TB_DEVICE StageTile x_box(int stage, int box) const {
    return tile_at(stage, box * p_.stages.box_bytes);
  }
  [[nodiscard]] TB_DEVICE StageTile w_block(int stage, int block, int first_row = 0) const {
    return tile_at(stage,
                   p_.stages.x_bytes + block * p_.stages.block_bytes + first_row * kRowBytes);
  }

  TB_DEVICE void acquire() const { shared_.full[state_.stage].wait(state_.full_parity()); }
  /// With block scales every lane arrives, since `compute-sanitizer` reports a race if one lane
  /// arrives for the others' reads.
  TB_DEVICE void release(int stage) const {
    __syncwarp();
    shared_.empty[stage].arrive_if(lane_index() == 0 || (Traits::kPromotes && p_.scaled));
  }

  /// No MMA stays in flight from one K tile to the next. ptxas would keep its registers all through
  /// the kernel, for each of these loops, and then serialize them.
  template <class Decoder, class Variant, int Count>
  TB_DEVICE void decoding_mainloop(Decoder (&decoders)[kBlocks], Variant variant,
                                   float (&acc)[kBlocks][Count]) {
    const auto load = [&](int block, int part) TB_INLINE_LAMBDA {
      return decoders[block].load(variant, w_block(state_.stage, block).address(), part);
    };
    ptx::fence_operands(acc[0]);
    ptx::fence_operands(acc[1]);
    acquire();
    decltype(load(0, 0)) raw[kBlocks] = {load(0, 0), load(1, 0)};
    int left = p_.k_tiles;
#pragma unroll 1
    do {
      const int stage = state_.stage;
      uint32_t weights[kBlocks][kSteps][4];
#pragma unroll
      for (int part = 0; part < kFragments; ++part) {
        if (part == 1) {
          // After the last K tile, the same stage is loaded again and never used.
          state_.advance(p_.stages.count, --left > 0 ? 1 : 0);
          acquire();
        }
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          decoders[block].decode(variant, raw[block], 0, weights[block]);
          raw[block] = load(block, 1 - part);
          issue_wgmmas<Element>(acc[block], weights[block], x_box(stage, part), true);
          if (part + block > 0) ptx::wgmma_wait<1>();
        }
      }
      wait_for_wgmmas(acc[0]);
      ptx::fence_operands(acc[1]);
      release(stage);
    } while (left > 0);
    state_.advance(p_.stages.count);
  }

  /// The same on `mma.sync`, which for so few rows takes less from the decoder than `wgmma` does.
  template <class Decoder, class Variant>
  TB_DEVICE void mma_mainloop(Decoder (&decoders)[kBlocks], Variant variant,
                              float (&acc)[kBlocks][kMmaTokens / 2]) {
    const auto load = [&](int block, int part) TB_INLINE_LAMBDA {
      return decoders[block].load(variant, w_block(state_.stage, block).address(), part);
    };
    const uint32_t own_row = swizzled(lane_index() % 8, lane_index() / 8);
    acquire();
    decltype(load(0, 0)) raw[kBlocks] = {load(0, 0), load(1, 0)};
    int left = p_.k_tiles;
#pragma unroll 1
    do {
      const int stage = state_.stage;
#pragma unroll
      for (int part = 0; part < kFragments; ++part) {
        uint32_t tokens[kSteps / 2][4];
        ptx::ldmatrix(tokens[0], x_box(stage, part).address() + own_row);
        ptx::ldmatrix(tokens[1], x_box(stage, part).address() + (own_row ^ 2 * kStepBytes));
        uint32_t weights[kBlocks][kSteps][4];
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          decoders[block].decode(variant, raw[block], 0, weights[block]);
        if (part == 1) {
          state_.advance(p_.stages.count, --left > 0 ? 1 : 0);
          acquire();
        }
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) raw[block] = load(block, 1 - part);
#pragma unroll
        for (int i = 0; i < kSteps * kBlocks; ++i) {
          const int step = i / kBlocks;
          const uint32_t* b = tokens[step / 2] + step % 2 * 2;
          ptx::mma(Element{}, acc[i % kBlocks], weights[i % kBlocks][step], b[0], b[1]);
        }
      }
      release(stage);
    } while (left > 0);
    state_.advance(p_.stages.count);
  }

  template <class Acc, int Count>
  TB_DEVICE void multiply_codes(const Matmul& product, const WarpPlace (&places)[kBlocks],
                                Acc (&acc)[kBlocks][Count]) {
    const auto issue = [&](int block, int stage, auto& into) TB_INLINE_LAMBDA {
      issue_wgmmas<Element>(into, w_block(stage, block, row_ / kWarpgroupRows * kWarpgroupRows),
                            x_box(stage, 0), !Traits::kPromotes);
    };
    if constexpr (Traits::kPromotes) {
      promoting_mainloop(product, places, acc, issue);
    } else {
#pragma unroll 1
      for (int left = p_.k_tiles; left > 0; --left, state_.advance(p_.stages.count)) {
        acquire();
        issue(0, state_.stage, acc[0]);
        issue(1, state_.stage, acc[1]);
        wait_for_wgmmas(acc[0]);
        ptx::fence_operands(acc[1]);
        release(state_.stage);
      }
    }
  }

  template <class Variant, int Count>
  TB_DEVICE void multiply_w4a8(const Matmul& product, const WarpPlace (&places)[kBlocks],
                               const W4A8Decoder (&decoders)[kBlocks], Variant variant,
                               float (&acc)[kBlocks][Count]) {
    promoting_mainloop(
        product, places, acc, [&](int block, int stage, auto& into) TB_INLINE_LAMBDA {
          W4A8Decoder::Fragment weights[kFragments];
#pragma unroll
          for (int group = 0; group < kFragments * Variant::kLimbs; ++group) {
            const int fragment = group % kFragments;
            W4A8Decoder::Raw raw;
            decoders[block].load(variant, w_block(stage, block).address(), fragment, raw);
            if (group >= kFragments) ptx::wgmma_wait<1>();
            decoders[block].decode(variant, raw, group / kFragments, weights[fragment]);
            issue_wgmmas<Element>(into, weights[fragment], x_box(stage, 0), group > 0,
                                  fragment * W4A8Decoder::kFragmentSteps);
          }
        });
  }

  template <class Decoder, class Variant, int Count>
  TB_DEVICE void multiply_scaled_w8a16(const Matmul& product, const WarpPlace (&places)[kBlocks],
                                       Decoder (&decoders)[kBlocks], Variant variant,
                                       float (&acc)[kBlocks][Count]) {
    promoting_mainloop(
        product, places, acc, [&](int block, int stage, auto& into) TB_INLINE_LAMBDA {
          uint32_t weights[kFragments][kSteps][4];
#pragma unroll
          for (int part = 0; part < kFragments; ++part) {
            const auto raw = decoders[block].load(variant, w_block(stage, block).address(), part);
            decoders[block].decode(variant, raw, 0, weights[part]);
            issue_wgmmas<Element>(into, weights[part], x_box(stage, part), part > 0);
          }
        });
  }

  /// `issue(block, stage, into)` issues one block's MMAs of a K tile. They start from zero, and are
  /// then scaled, and added in fp32, while the other warpgroup has the tensor cores. That leaves no
  /// time to spare, so the wait for the next stage falls within the MMAs.
  template <int Count, class Issue>
  TB_DEVICE void promoting_mainloop(const Matmul& product, const WarpPlace (&places)[kBlocks],
                                    float (&acc)[kBlocks][Count], const Issue& issue) {
    using TileSums = typename Traits::MmaAccumulator[Count];
    const auto loop = [&](bool reads_stage, const auto& prepare, const auto& promote)
                          TB_INLINE_LAMBDA {
                            acquire();
#pragma unroll 1
                            for (int k_tile = 0; k_tile < p_.k_tiles; ++k_tile) {
                              const int stage = state_.stage;
#pragma unroll
                              for (int block = 0; block < kBlocks; ++block) {
                                const auto prepared = prepare(block, k_tile);
                                TileSums tile_acc;
                                issue(block, stage, tile_acc);
                                if (block == kBlocks - 1) {
                                  state_.advance(p_.stages.count);
                                  if (k_tile + 1 < p_.k_tiles) acquire();
                                }
                                wait_for_wgmmas(tile_acc);
                                if (block == kBlocks - 1 && !reads_stage) release(stage);
                                promote(acc[block], tile_acc, prepared, stage);
                              }
                              if (reads_stage) release(stage);
                            }
                          };
    if constexpr (kScheme != Scheme::w8a16 && !std::is_same_v<Element, Int8>) {
      if (!p_.scaled) {
        return loop(
            false, [](int, int) { return 0; },
            [](float (&into)[Count], const TileSums& tile_acc, int, int) {
#pragma unroll
              for (int i = 0; i < Count; ++i) into[i] += tile_acc[i];
            });
      }
    }
    const ScaleTable& table = product.w.block_scale;
    const bool has_scales = kScheme != Scheme::w4a8 && applies_to_accumulators(table);
    uint32_t scale_rows[kBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int channel = places[i / 2].first_channel + row_ + accumulator_row(i % 2 * 2);
      scale_rows[i / 2][i % 2] = table.block_row(min_of<int64_t>(channel, product.n - 1));
    }
    const auto weight_scales = [&](int block, int k_tile) TB_INLINE_LAMBDA {
      if (!has_scales) return float2{1.0F, 1.0F};
      const float* first =
          static_cast<const float*>(table.data) + block_scale_offset(table, k_tile);
      return float2{__ldg(first + scale_rows[block][0] * table.strides.row),
                    __ldg(first + scale_rows[block][1] * table.strides.row)};
    };
    const auto add = [&](auto share_scale) TB_INLINE_LAMBDA {
      loop(true, weight_scales,
           [&](float (&into)[Count], const TileSums& tile_acc, float2 of_rows, int stage)
               TB_INLINE_LAMBDA {
                 if constexpr (decltype(share_scale)::value) of_rows.y = of_rows.x;
                 add_scaled(into, tile_acc, of_rows, shared_.x_scales + stage * p_.tokens);
               });
    };
    // Rows that share their scale take a quarter fewer instructions.
    if constexpr (kScheme != Scheme::w4a8) {
      if (kScheme == Scheme::w8a16 || table.block_rows < kWarpRows ||
          (table.block_rows % kWarpRows != 0 && table.block_rows != ScaleTable::kUndivided))
        return add(std::false_type{});
    }
    if constexpr (kScheme != Scheme::w8a16) add(std::true_type{});
  }

  const Params& p_;
  Shared& shared_;
  int row_;
  PipelineState state_;
};

}  // namespace tightbit::cuda::grouped
