// One warp's pass over K: copy a later stage, decode this one, and multiply.
#pragma once

#include "cuda/matmul/sm80/epilogue.cuh"
#include "cuda/matmul/sm80/pipeline.cuh"
#include "cuda/matmul/sm80/quantizer.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/ptx/mma_block_scaled.cuh"

namespace tightbit::cuda::mma {

template <class Traits, int Width>
class Mainloop {
  static constexpr Scheme kScheme = Traits::kScheme;
  static constexpr Variant kVariant = kVariantOf<Traits, Width>;
  static constexpr bool kIsBlockScaled = kVariant.is_block_scaled;
  static constexpr int kStrips = kVariant.strips();
  static constexpr int kChannels = kVariant.warp_channels();
  static constexpr int kStageK = kVariant.stage_k();
  static constexpr int kBoxes = kVariant.boxes();

 public:
  using Accumulators = typename Traits::Accumulator[kStrips][Width / 2];

  TB_DEVICE Mainloop(const Params& p, const Work& work, const WarpRole& role, uint8_t* memory)
      : p_(p),
        work_(work),
        role_(role),
        memory_(memory),
        // A warp beyond the last channel repeats the last, which saves a test in each copy.
        place_{min(work.tile.first_channel + role.rank * kChannels,
                   (static_cast<int>(p.product.n) - 1) & -kChannels),
               role.warp * kChannels} {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      token_rows_[i] =
          ptx::fresh(p.layout.x_offset + role.slice * kBoxes * p.layout.box_bytes + row_of(i));
  }

  TB_DEVICE void run(Accumulators& acc) {
    const Matmul& product = p_.product;
    const auto k = static_cast<int>(product.k);
    const Rows x{product.x.data, product.x.stride, k * Traits::kActivationBytes};
    const Rows w{product.w.data + work_.weight_offset, product.w.stride, k};
    if (kScheme != Scheme::w8a8 && product.w.normalizers != nullptr) {
      ptx::prefetch_to_l2(product.w.normalizers + work_.weight_offset / kFactorBytes +
                          min(place_.channel + lane_index(), static_cast<int>(product.n) - 1));
    }
    if constexpr (std::is_same_v<typename Traits::Accumulator, int32_t>) {
      run_with_high_limbs(x, w, acc);
    } else {
      run_pipeline(x, w, work_.k_tiles, acc, /*is_last=*/true);
    }
  }

  /// Undoes any factor that decoding left in a fragment's sums, which all slices have alike.
  TB_DEVICE void restore(Quad<typename Traits::Accumulator> (&sums)[kStrips]) const {
    if constexpr (kScheme != Scheme::w8a8) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) decoders_[strip].restore(sums[strip].acc);
    }
  }

 private:
  /// A stage's columns do not tell whether block scales are folded here: they never are.
  using Decoder = std::conditional_t<kScheme == Scheme::w8a16,
                                     W8A16Decoder<typename Traits::Element, kStageK, false>,
                                     DecoderOf<Traits, kStageK>>;
  using MmaAccumulators = typename Traits::MmaAccumulator[kStrips][Width / 2];
  using Stages = Pipeline<Traits, Width>;

  /// The boxes whose weights are in registers at once.
  static constexpr int kHeldBoxes = kStrips == 1 ? kBoxes : 1;
  /// One `ldmatrix` fetches two steps of 8 tokens.
  static constexpr int kLoads = kHeldBoxes * kSteps / 2;
  /// Those that start during the run before. For up to 8 tokens, even skipped ones take too long.
  static constexpr int kEarlyLoads = kStrips - 1;
  static constexpr int kRunFragments = kVariant.run_fragments();
  /// Whether each variant of the decoder has a loop of its own. A branch in the loop costs narrow
  /// tiles up to a tenth, and the widest nothing.
  static constexpr bool kHasLoopPerVariant =
      Width < kWidths.back() && kScheme != Scheme::w8a8 && kScheme != Scheme::wna16;

  /// The high limbs go first, and their sums are shifted. A part of K has a like part of them.
  TB_DEVICE void run_with_high_limbs(const Rows& x, const Rows& w, Accumulators& acc) {
    const HighLimbs& high = p_.high;
    const int64_t all = ceil_div(x.bytes, kTileK);
    int count = 0;
    if (high.k_tiles != nullptr) {
      ptx::wait_for_primary_grid();
      count = *static_cast<const volatile int*>(high.k_tiles);
    }
#pragma unroll 1
    for (bool is_high = count > 0;; is_high = false) {
      KTileRange k_tiles = work_.k_tiles;
      if (is_high) {
        const auto scaled = [&](int64_t k_tile) {
          return static_cast<int>(min(k_tile, all) * count / all);
        };
        k_tiles = {scaled(k_tiles.first), scaled(k_tiles.end()) - scaled(k_tiles.first)};
      }
      run_pipeline(is_high ? high.x : x, is_high && count < all ? high.w : w, k_tiles, acc,
                   !is_high);
      if (!is_high) return;
      sync_slice();
#pragma unroll
      for (int i = 0; i < kStrips * Width / 2; ++i) acc[i / (Width / 2)][i % (Width / 2)] <<= 8;
    }
  }

  TB_DEVICE void run_pipeline(const Rows x, const Rows w, KTileRange k_tiles, Accumulators& acc,
                              bool is_last) {
    Stages stages(p_, work_, role_, place_, memory_, {x, w, k_tiles, !quantizes()});
    stages.fill();
    start_tables(stages.step(), is_last);
    if constexpr (kVariant.may_quantize()) {
      if (quantizes()) quantize();
    }
    if constexpr (kHasLoopPerVariant) {
      decoders_[0].visit([&]<class Known>(Known)
                             TB_INLINE_LAMBDA { run_steps<Known>(stages, acc); });
    } else {
      run_steps<void>(stages, acc);
    }
    // Every slice passes as many barriers as the first, so that racecheck can pair them up.
    if (stages.ended_early()) sync_slice();
  }

  /// `Known` is the decoder's variant, or void.
  template <class Known>
  TB_DEVICE void run_steps(Stages& stages, Accumulators& acc) {
#pragma unroll 1
    for (; stages.has_step(); stages.advance()) {
      stages.wait();
      if constexpr (Traits::kPromotes) {
        MmaAccumulators tile_acc = {};
        multiply_stage<Known>(stages, tile_acc);
        const float* scales = stages.scales();
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          add_scaled(acc[strip], tile_acc[strip], scales + strip * kStripChannels,
                     scales + kChannels);
      } else {
        multiply_stage<Known>(stages, acc);
      }
    }
  }

  [[nodiscard]] TB_DEVICE bool quantizes() const {
    return kVariant.may_quantize() && p_.quantized_bytes > 0;
  }

  TB_DEVICE void quantize() const {
    using Element = typename Traits::Element;
    uint8_t* codes = memory_ + p_.layout.bytes;
    float* factors = reinterpret_cast<Control*>(memory_)->operands.token_factor;
    if (p_.product.quantization.dtype == DType::bfloat16)
      return quantize_token<Element, BFloat16>(p_, codes, factors);
    quantize_token<Element, Float16>(p_, codes, factors);
  }

  /// What the decoders and the epilogue need of the weight comes while the first stage does.
  TB_DEVICE void start_tables(int first_step, bool with_operands) {
    Control& control = *reinterpret_cast<Control*>(memory_);
    if (with_operands && work_.part < 0)
      start_operands(p_, p_.is_grouped() ? control.product : p_.product, work_, control.operands);
    with_own_product(p_, memory_, [&](const Matmul& product) {
      if constexpr (kScheme != Scheme::w8a8) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          decoders_[strip] = {product,
                              {place_.channel - place_.stage_row, p_.layout.stage_channels,
                               place_.stage_row + strip * kStripChannels, first_step * kBoxes}};
        }
      }
    });
  }

  /// After this the slice's x has landed, and every warp is done with the stage before.
  TB_DEVICE void sync_slice() const {
    ptx::named_barrier_sync(1 + role_.slice,
                            static_cast<int>(p_.layout.channel_warps.value()) * kWarpSize);
  }

  /// Where this lane points `ldmatrix` for a fragment's first two steps. A box of few tokens has no
  /// rows beyond the last.
  [[nodiscard]] TB_DEVICE uint32_t row_of(int fragment) const {
    const int row = lane_index() % kFragmentTokens;
    const int piece = lane_index() / kFragmentTokens;
    if constexpr (kStrips == 1)
      return swizzled(min(fragment * kFragmentTokens + row, work_.tokens - 1), piece);
    return swizzled(row, piece);
  }

  /// Two steps of a fragment of x.
  struct Tokens {
    uint32_t codes[4];
    uint32_t scale_words[2];
  };

  [[nodiscard]] TB_DEVICE Tokens load_tokens(SharedAddress stage, int box, int fragment,
                                             int load) const {
    const SharedAddress x = stage + (box + load / 2) * p_.layout.box_bytes;
    const uint32_t rows = kStrips == 1 ? 0 : fragment * kFragmentTokens * kRowBytes;
    Tokens tokens;
    ptx::ldmatrix(
        tokens.codes,
        x + (token_rows_[kStrips == 1 ? fragment : 0] ^ load % 2 * 2 * kStepBytes) + rows);
    if constexpr (kIsBlockScaled) {
      ptx::load_shared_words(tokens.scale_words,
                             stage + ScaleWordStage(p_, role_).of_fragment(fragment) +
                                 load * sizeof(tokens.scale_words));
    }
    return tokens;
  }

  template <class Known>
  TB_DEVICE void load_weights(uint32_t (&weights)[kStrips][kHeldBoxes][kSteps][4],
                              SharedAddress stage, int step, int first_box) {
    if constexpr (kScheme == Scheme::w8a8) {
      const int lane = lane_index();
#pragma unroll
      for (int i = 0; i < kStrips * kSteps; ++i) {
        ptx::ldmatrix(weights[i / kSteps][0][i % kSteps],
                      stage + (place_.stage_row + i / kSteps * kStripChannels) * kRowBytes +
                          swizzled(lane % 16, i % kSteps * 2 + lane / 16));
      }
    } else {
      const int next_stage = (step + p_.layout.k_slices) * kBoxes;
      const auto decode = [&](auto variant) {
        constexpr int kLast = kStrips - 1;
        const auto first = decoders_[0].load(variant, stage, first_box);
        const auto second = decoders_[kLast].load(variant, stage, first_box + kHeldBoxes - 1);
        decoders_[0].decode(variant, first, kStrips == 1 ? step * kBoxes + 1 : next_stage,
                            weights[0][0]);
        decoders_[kLast].decode(variant, second, next_stage, weights[kLast][kHeldBoxes - 1]);
      };
      if constexpr (std::is_void_v<Known>) {
        decoders_[0].visit(decode);
      } else {
        decode(Known{});
      }
    }
  }

  /// acc += w * x.T. Each run of tokens is loaded while the last is multiplied.
  template <class Known>
  TB_DEVICE void multiply_stage(Stages& stages, MmaAccumulators& acc) {
    const SharedAddress stage = stages.stage();
    const int step = stages.step();
    using Four = typename Traits::MmaAccumulator[4];
    constexpr int kFragments = Width / kFragmentTokens;
    const auto has_fragment = [&](int fragment) {
      return fragment < kFragments && fragment * kFragmentTokens < work_.tokens;
    };
    // A warp needs no barrier to decode its own weights. Where a scheduler has only two warps, the
    // second waits for it all the same, and so decodes while the first multiplies.
    const bool decodes_late = kVariant.max_warps() == 8 && role_.warp / 4 != 0;
    decodes_late ? sync_slice() : __syncwarp();
#pragma unroll
    for (int box = 0; box < kBoxes; box += kHeldBoxes) {
      uint32_t weights[kStrips][kHeldBoxes][kSteps][4];
      load_weights<Known>(weights, stage, step, box);
      if (box == 0) {
        if (!decodes_late) sync_slice();
        stages.copy_rare();
      }
      const SharedAddress of_x = quantizes() ? ptx::shared_address(memory_) + p_.layout.bytes -
                                                   p_.layout.x_offset +
                                                   (step - role_.slice) * p_.layout.box_bytes
                                             : stage;
      Tokens tokens[kLoads][kRunFragments];
#pragma unroll
      for (int i = 0; i < kLoads * kRunFragments; ++i)
        tokens[i / kRunFragments][i % kRunFragments] =
            load_tokens(of_x, box, i % kRunFragments, i / kRunFragments);
      if (box == 0) stages.template copy_usual<Known>();
      [[maybe_unused]] uint32_t scale_words[kStrips][kSteps];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if constexpr (kIsBlockScaled)
          ptx::load_shared_words(scale_words[strip],
                                 stage + ScaleWordStage(p_, role_).of_strip(strip));
      }
#pragma unroll
      for (int run = 0; run < kFragments; run += kRunFragments) {
        const int next = run + kRunFragments;
        const bool goes_on = has_fragment(next);
        const auto multiply = [&](int fragments) TB_INLINE_LAMBDA {
#pragma unroll
          for (int load = 0; load < kLoads; ++load) {
#pragma unroll
            for (int i = 0; i < 2 * fragments * kStrips; ++i) {
              const int strip = i % kStrips;
              const int fragment = i / kStrips % fragments;
              const int half = i / (fragments * kStrips);
              Four& sums = reinterpret_cast<Four*>(acc[strip])[run + fragment];
              const uint32_t (&a)[4] = weights[strip][load / 2][load % 2 * 2 + half];
              const Tokens& own = tokens[load][fragment];
              const uint32_t b[2] = {own.codes[2 * half], own.codes[2 * half + 1]};
              if constexpr (kIsBlockScaled) {
                ptx::mma_block_scaled<typename Traits::Element>(
                    sums, a, b, {scale_words[strip][2 * load + half], own.scale_words[half]});
              } else {
                ptx::mma(typename Traits::Element{}, sums, a, b[0], b[1]);
              }
            }
#pragma unroll
            for (int fragment = 0; fragment < kRunFragments; ++fragment) {
              if (load < kEarlyLoads && fragments == kRunFragments && goes_on)
                tokens[load][fragment] = load_tokens(of_x, box, next + fragment, load);
            }
          }
        };
        // Few tiles end in the first half, so those multiply a spare fragment to save code.
        if (kRunFragments > 1 && 2 * run >= kFragments && !has_fragment(run + 1)) {
          multiply(1);
        } else {
          multiply(kRunFragments);
        }
        if (!goes_on) break;
#pragma unroll
        for (int i = kEarlyLoads * kRunFragments; i < kLoads * kRunFragments; ++i)
          tokens[i / kRunFragments][i % kRunFragments] =
              load_tokens(of_x, box, next + i % kRunFragments, i / kRunFragments);
      }
    }
  }

  const Params& p_;
  const Work& work_;
  const WarpRole& role_;
  uint8_t* memory_;
  ChannelPlace place_;
  /// `row_of` the first two fragments, from the start of a stage.
  uint32_t token_rows_[2];
  Decoder decoders_[kStrips];
};

}  // namespace tightbit::cuda::mma
