// One warp's share of its slice's multistage pipeline: which stage gets which step, and when.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm80/copies.cuh"

namespace tightbit::cuda::mma {

template <class Traits, int Width>
class Pipeline {
  static constexpr Scheme kScheme = Traits::kScheme;
  static constexpr Variant kVariant = kVariantOf<Traits, Width>;
  static constexpr int kChannels = kVariant.warp_channels();
  static constexpr int kStageK = kVariant.stage_k();
  static constexpr int kPasses = kVariant.usual_passes();

 public:
  struct Operands {
    Rows x;
    Rows w;
    KTileRange k_tiles;
    /// Not if the CTA quantizes x.
    bool copies_x;
  };

  TB_DEVICE Pipeline(const Params& p, const Work& work, const WarpRole& role,
                     const ChannelPlace& place, uint8_t* memory, const Operands& operands)
      : p_(p),
        work_(work),
        role_(role),
        place_(place),
        memory_(memory),
        step_(operands.k_tiles.first * (kTileK / kStageK) + role.slice),
        end_(min(operands.k_tiles.end() * (kTileK / kStageK), p.layout.steps)),
        whole_end_(min(end_, p.layout.whole_steps)),
        first_rare_(
            __shfl_sync(kAllLanes, kPasses * p.layout.pass_rows < work.tokens ? 0 : whole_end_, 0)),
        stages_(__shfl_sync(kAllLanes, ptx::shared_address(memory) + kControlBytes, 0)),
        stage_(stages_),
        free_(last_stage()),
        weight_(weight_copier(p, work, place, operands.w, step_)),
        tokens_(p, operands.x, work.tile.first_token, operands.copies_x ? work.tokens : 0, role,
                step_) {}

  /// Starts on all stages but one. The weight goes first, as it comes from furthest away.
  TB_DEVICE void fill() {
    const Layout& layout = p_.layout;
    const auto for_each_stage = [&](const auto& body) {
#pragma unroll 1
      for (int i = 0; i < layout.stages - 1; ++i)
        body(stages_ + i * layout.stage_bytes, step_ + i * layout.k_slices);
    };
    if constexpr (Traits::kPromotes) start_scales();
    if (!p_.loads_early) ptx::wait_and_launch_dependents();
    for_each_stage([&](SharedAddress stage, int step) {
      if (step < end_) weight_.copy(stage, EdgeStep{static_cast<uint32_t>(step)});
    });
    if (p_.loads_early) ptx::wait_and_launch_dependents();
    for_each_stage([&](SharedAddress stage, int step) {
      if (is_rare(step)) copy_rare_tokens(stage, whole(step));
      copy_scales(stage, step);
      copy_usual_tokens(stage, whole(step));
    });
  }

  [[nodiscard]] TB_DEVICE bool has_step() const { return step_ < end_; }
  /// Whether this slice ended one step before the first.
  [[nodiscard]] TB_DEVICE bool ended_early() const { return step_ - role_.slice < end_; }
  [[nodiscard]] TB_DEVICE int step() const { return step_; }
  [[nodiscard]] TB_DEVICE SharedAddress stage() const { return stage_; }
  /// The warp's block scales there: its channels', and then the tokens'.
  [[nodiscard]] TB_DEVICE const float* scales() const { return scales_in(stage_); }

  /// For this lane's copies into the stage.
  TB_DEVICE void wait() const {
    ptx::cp_async_wait<kMaxStages - 2>();
    if (p_.layout.stages == kMinStages) ptx::cp_async_wait<kMinStages - 2>();
  }

  // These two refill the stage before, in this order. The second has no branch, so that its
  // instructions can go between MMAs.
  TB_DEVICE void copy_rare() {
    const int later = step_ + p_.layout.steps_ahead;
    copy_scales(free_, later);
    if (__builtin_expect(!is_rare(later), 1)) return;
    if (later >= whole_end_) weight_.copy(free_, EdgeStep{static_cast<uint32_t>(later)});
    copy_rare_tokens(free_, whole(later));
  }
  template <class DecoderVariant>
  TB_DEVICE void copy_usual() {
    const WholeStep later = whole(step_ + p_.layout.steps_ahead);
    if constexpr (kScheme == Scheme::gguf) {
      weight_.template copy<DecoderVariant>(free_, later);
    } else {
      weight_.copy(free_, later);
    }
    copy_usual_tokens(free_, later);
  }

  TB_DEVICE void advance() {
    step_ += p_.layout.k_slices;
    free_ = stage_;
    stage_ = stage_ == last_stage() ? stages_ : stage_ + p_.layout.stage_bytes;
  }

 private:
  using WeightCopier = std::conditional_t<
      kScheme == Scheme::w4a16 || kScheme == Scheme::gguf,
      PlaneCopier<kVariant.strips(), kScheme == Scheme::gguf>,
      std::conditional_t<kScheme == Scheme::wna16, NibbleOrByteCopier<kChannels, kStageK>,
                         RowCopier<kChannels, kStageK>>>;

  TB_DEVICE static WeightCopier weight_copier(const Params& p, const Work& work,
                                              const ChannelPlace& place, const Rows& w, int step) {
    if constexpr (kScheme == Scheme::w4a16 || kScheme == Scheme::gguf) {
      return {p, place, work.weight_offset, step};
    } else if constexpr (kScheme == Scheme::wna16) {
      return {p, place, work.weight_offset};
    } else {
      return {w, static_cast<int>(p.product.n), place};
    }
  }

  [[nodiscard]] TB_DEVICE SharedAddress last_stage() const {
    return stages_ + p_.layout.last_stage;
  }
  [[nodiscard]] TB_DEVICE WholeStep whole(int step) const {
    return {static_cast<uint32_t>(step), step < whole_end_};
  }
  /// Whether it reaches beyond K, or has more passes over x than the usual.
  [[nodiscard]] TB_DEVICE bool is_rare(int step) const {
    return step >= first_rare_ && step < end_;
  }

  TB_DEVICE void copy_rare_tokens(SharedAddress stage, WholeStep step) const {
    if (step.exists) return tokens_.template copy_rest<kPasses>(stage, step);
    tokens_.template copy_rest<0>(stage, EdgeStep{step.index});
  }
  TB_DEVICE void copy_usual_tokens(SharedAddress stage, WholeStep step) {
    tokens_.template copy_first<kPasses>(stage, step);
    tokens_.advance();
    ptx::cp_async_commit();
  }

  [[nodiscard]] TB_DEVICE float* scales_in(SharedAddress stage) const {
    return reinterpret_cast<float*>(memory_ + kControlBytes + (stage - stages_) +
                                    p_.layout.scales_offset) +
           role_.warp * (kChannels + Width);
  }
  TB_DEVICE void start_scales() {
    with_own_product(p_, memory_, [&](const Matmul& product) {
      scale_loader_ = {product, {work_.tile.first_token, place_.channel, Width, kChannels}};
    });
#pragma unroll 1
    for (int stage = 0; stage < p_.layout.stages; ++stage)
      scale_loader_.fill_absent(scales_in(stages_ + stage * p_.layout.stage_bytes));
  }
  TB_DEVICE void copy_scales(SharedAddress stage, int step) {
    if constexpr (kVariant.is_block_scaled) {
      if (step < end_) ScaleWordStage(p_, role_).copy(stage, step, work_, place_.channel);
    } else if constexpr (Traits::kPromotes) {
      if (step < end_) scale_loader_.start_copies(p_.product, step, scales_in(stage));
    }
  }

  const Params& p_;
  const Work& work_;
  const WarpRole& role_;
  const ChannelPlace& place_;
  uint8_t* memory_;
  int step_;
  int end_;
  int whole_end_;
  int first_rare_;
  SharedAddress stages_;
  SharedAddress stage_;
  SharedAddress free_;
  WeightCopier weight_;
  TokenCopier<kVariant.boxes()> tokens_;
  BlockScaleLoader<kWarpSize, kChannels + Width> scale_loader_;
};

}  // namespace tightbit::cuda::mma
