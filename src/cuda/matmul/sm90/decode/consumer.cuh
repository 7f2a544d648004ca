// The mainloops of the decode kernel's consumer warps.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/decode/norm.cuh"
#include "cuda/matmul/sm90/decode/quantizer.cuh"
#include "cuda/matmul/sm90/decode/shared_storage.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/ptx/mma.cuh"

namespace tightbit::cuda::decode {

template <class Cta>
class Consumer {
  using Traits = typename Cta::Traits;
  using Element = typename Traits::Element;
  using Accumulators = typename Cta::Accumulators;

 public:
  /// `row` is the warp's first channel in the tile.
  TB_DEVICE Consumer(const Cta& cta, int row, int k_slice)
      : cta_(cta),
        p_(cta.p),
        quantizer_(cta.product, p_.quantizer, cta.memory + p_.own_x_offset,
                   cta.consumer_warps() * kWarpSize,
                   Cta::kIsGrouped ? cta.work.tile.first_token : 0),
        row_(row),
        w_{k_slice},
        x_{k_slice},
        next_(k_slice) {}

  /// Gives the mainloop the scheme's way to issue one K tile's MMAs.
  TB_DEVICE void run(const Matmul& product, Accumulators& acc) {
    const WorkTile& work = cta_.work;
    const WarpPlace place{work.tile.first_channel, work.tile.channels, row_,
                          (work.k_tiles.first + next_) * kFragments};
    // The cluster's barriers must be ready for the epilogue. A search for amax sees to that too.
    if (p_.is_clustered && !(Cta::kFusesQuant && p_.quantizer.amax_ctas > 1)) ptx::cluster_sync();
    // Decoders read some of the weight's tables from global memory. All else comes through the
    // pipeline.
    if (!product.weight_is_packed) ptx::wait_for_primary_grid();
    ptx::fence_operands(acc);

    if constexpr (Traits::kScheme == Scheme::w8a8) {
      const int w_offset = row_ / kWarpgroupRows * kWarpgroupRows * kRowBytes;
      for_each_chunk([&](KTileRange chunk) {
        mainloop(chunk, acc, [&](int index, Stages stages, auto& into) {
          issue_wgmmas<Element>(into, cta_.w_tile(stages.w, w_offset), x_codes(index, stages.x),
                                !Traits::kPromotes);
        });
      });
    } else if constexpr (Traits::kScheme == Scheme::w4a8) {
      const W4A8Decoder decoder(product, place, cta_.control().tables);
      for_each_chunk([&](KTileRange chunk) {
        decoder.visit<2>([&](auto variant) {
          mainloop(chunk, acc, [&](int index, Stages stages, auto& into) {
            W4A8Decoder::Fragment weights[kFragments];
#pragma unroll
            for (int group = 0; group < kFragments * variant.kLimbs; ++group) {
              const int fragment = group % kFragments;
              W4A8Decoder::Raw raw;
              decoder.load(variant, w_stage(stages.w), fragment, raw);
              if (group >= kFragments) ptx::wgmma_wait<1>();
              decoder.decode(variant, raw, group / kFragments, weights[fragment]);
              issue_wgmmas<Element>(into, weights[fragment], x_codes(index, stages.x), group > 0,
                                    fragment * W4A8Decoder::kFragmentSteps);
            }
          });
        });
      });
      decoder.restore(acc, place);
    } else if constexpr (std::is_same_v<Element, Int8>) {
      multiply_limbs(acc);
    } else {
      constexpr bool kHasTable = Traits::kScheme == Scheme::w4a16;
      std::conditional_t<kHasTable, W4A16Decoder<Element, kTileK, true>, DecoderOf<Traits, kTileK>>
          decoder(product, place);
      if constexpr (kHasTable) {
        if (product.w.is<Nf4>()) decoder.use_table(fill_nf4_table());
      }
      if constexpr (Cta::kInput == Input::norm)
        normalized().template fill<Element>(cta_.p.norm, cta_.consumer_warps() * kWarpSize);
      decoder.visit([&](auto variant) {
        if constexpr (Traits::kPromotes) {
          mainloop({0, work.k_tiles.count}, acc, [&](int /*index*/, Stages stages, auto& into) {
            uint32_t weights[kFragments][kSteps][4];
#pragma unroll
            for (int part = 0; part < kFragments; ++part) {
              decoder.decode(variant, decoder.load(variant, w_stage(stages.w), part), 0,
                             weights[part]);
              issue_wgmmas<Element>(into, weights[part], cta_.x_box(stages.x, part), part > 0);
            }
          });
        } else if (next_ < work.k_tiles.count) {
          if constexpr (Cta::kTokens == 8) {
            if constexpr (Cta::kMode == Mode::dense) {
              if (p_.batch_invariant)
                return mma_mainloop</*Alternates=*/false>(decoder, variant, acc);
            }
            mma_mainloop</*Alternates=*/true>(decoder, variant, acc);
          } else {
            decoding_mainloop(decoder, variant, acc);
          }
        }
      });
      decoder.restore(acc);
    }
  }

 private:
  /// Decoders take a K tile in two fragments of 64 columns.
  static constexpr int kFragments = kTileK / kFragmentK;
  static constexpr int kAccumulators = Cta::kTokens / 2;

  [[nodiscard]] TB_DEVICE SharedAddress w_stage(int stage) const {
    return cta_.w_tile(stage).address();
  }
  /// For all consumers, while the first stage is on its way.
  [[nodiscard]] TB_DEVICE SharedAddress fill_nf4_table() const {
    uint8_t* table = cta_.memory + p_.pipelines.table_offset();
    Nf4Table<Element>::fill(table, cta_.consumer_warps() * kWarpSize);
    ptx::named_barrier_sync(1, cta_.consumer_warps() * kWarpSize);
    return ptx::shared_address(table);
  }
  [[nodiscard]] TB_DEVICE NormalizedTokens normalized() const {
    return {cta_.product, cta_.memory + p_.own_x_offset};
  }
  /// The 8-bit codes of x in a chunk's `index`th K tile.
  [[nodiscard]] TB_DEVICE auto x_codes(int index, int stage) const {
    if constexpr (Cta::kFusesQuant) {
      return quantizer_.codes(index);
    } else {
      return cta_.x_box(stage, 0);
    }
  }
  [[nodiscard]] TB_DEVICE const float* x_scales(int index, int stage) const {
    if constexpr (Cta::kFusesQuant) {
      if (cta_.product.x.block_scale.present()) return quantizer_.scales(index);
    }
    return cta_.scales(stage) + cta_.work.tile.channels;
  }

  TB_DEVICE void acquire() const { cta_.control().full[w_.stage].wait(w_.full_parity()); }

  TB_DEVICE void advance(int k_tiles) {
    w_.advance(p_.pipelines.w.stages, k_tiles);
    x_.advance(p_.pipelines.x.stages, k_tiles);
  }

  /// With block scales every lane arrives, since `compute-sanitizer` reports a race if one lane
  /// arrives for the others' reads.
  TB_DEVICE void release(int stage, bool exists = true) const {
    __syncwarp();
    cta_.control().empty[stage].arrive_if(exists && (lane_index() == 0 || cta_.is_scaled()));
  }

  /// Calls `body(chunk)` for each run of the CTA's K tiles whose activations are ready together.
  /// That is all of them, unless the kernel quantizes x.
  template <class Body>
  TB_DEVICE void for_each_chunk(const Body& body) {
    const KTileRange k_tiles = cta_.work.k_tiles;
    if constexpr (!Cta::kFusesQuant) {
      body({0, k_tiles.count});
    } else {
      ptx::wait_for_primary_grid();
      quantizer_.start(k_tiles, cta_.tile_rank(), cta_.control().operands.token_factor);
#pragma unroll 1
      for (int first = 0; first < k_tiles.count; first += p_.quantizer.chunk_tiles) {
        if (first > 0) quantizer_.sync();
        quantizer_.quantize(p_.encoder, k_tiles.first + first, k_tiles.end());
        body({first, min(p_.quantizer.chunk_tiles, k_tiles.count - first)});
      }
    }
  }

  /// For 16-bit integers by INT8. The two boxes of x are a K tile's low and high limbs.
  TB_DEVICE void multiply_limbs(Accumulators& acc) {
    Accumulators high = {};
    ptx::fence_operands(high);
    mainloop({0, cta_.work.k_tiles.count}, acc, [&](int /*index*/, Stages stages, auto& low) {
      const StageTile w = cta_.w_tile(stages.w, row_ / kWarpgroupRows * kWarpgroupRows * kRowBytes);
      issue_wgmmas<Element>(low, w, cta_.x_box(stages.x, 0), /*accumulate=*/true);
      issue_wgmmas<Element>(high, w, cta_.x_box(stages.x, 1), /*accumulate=*/true);
    });
    ptx::fence_operands(high);
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) acc[i] += high[i] << 8;
  }

  /// An SM has few warps to hide latency, so this is software-pipelined: one fragment is decoded
  /// while the tensor cores have the last, and the next is on its way from shared memory. It has no
  /// branch but the wait's, so after the last K tile the same stage is loaded again and never used.
  template <class Decoder, class Variant>
  TB_DEVICE void decoding_mainloop(Decoder& decoder, Variant variant, Accumulators& acc) {
    const int end = cta_.work.k_tiles.end();
    int k_tile = cta_.work.k_tiles.first + next_;
    acquire();
    auto first = decoder.load(variant, w_stage(w_.stage), 0);
    auto second = decoder.load(variant, w_stage(w_.stage), 1);
    int previous = -1;
#pragma unroll 1
    do {
      const int x_stage = x_.stage;
      uint32_t weights[kFragments][kSteps][4];
      decoder.decode(variant, first, k_tile * kFragments + 1, weights[0]);
      issue_wgmmas<Element>(acc, weights[0], cta_.x_box(x_stage, 0), /*accumulate=*/true);
      ptx::wgmma_wait<1>();
      release(previous, previous >= 0);
      previous = w_.stage;

      k_tile += p_.k_slices;
      advance(k_tile < end ? p_.k_slices : 0);
      acquire();
      first = decoder.load(variant, w_stage(w_.stage), 0);
      decoder.decode(variant, second, k_tile * kFragments, weights[1]);
      second = decoder.load(variant, w_stage(w_.stage), 1);
      issue_wgmmas<Element>(acc, weights[1], cta_.x_box(x_stage, 1), /*accumulate=*/true);
      ptx::wgmma_wait<1>();
    } while (k_tile < end);
    wait_for_wgmmas(acc);
  }

  /// The same on `mma.sync`, which for 8 tokens takes less from the decoder than `wgmma` does.
  /// If it `Alternates`, odd steps have accumulators of their own, so that no MMA waits for the
  /// last.
  template <bool Alternates, class Decoder, class Variant>
  TB_DEVICE void mma_mainloop(Decoder& decoder, Variant variant, Accumulators& acc) {
    float odd[kAccumulators] = {};
    constexpr bool kIsStaged = Cta::kInput == Input::tma;
    const uint32_t own_row =
        kIsStaged ? swizzled(lane_index() % 8, lane_index() / 8) : normalized().own_row();
    const int end = cta_.work.k_tiles.end();
    int k_tile = cta_.work.k_tiles.first + next_;
    acquire();
    auto first = decoder.load(variant, w_stage(w_.stage), 0);
    auto second = decoder.load(variant, w_stage(w_.stage), 1);
#pragma unroll 1
    do {
      const Stages stages{w_.stage, x_.stage};
      const int first_fragment = k_tile * kFragments;
      const auto add = [&](auto& raw, int part, int next_fragment) TB_INLINE_LAMBDA {
        const SharedAddress box =
            kIsStaged ? cta_.x_box(stages.x, part).address() : (first_fragment + part) * kRowBytes;
        uint32_t tokens[kSteps / 2][4];
        ptx::ldmatrix(tokens[0], box + own_row);
        ptx::ldmatrix(tokens[1],
                      box + (kIsStaged ? own_row ^ 2 * kStepBytes : own_row + 2 * kStepBytes));
        uint32_t weights[kSteps][4];
        decoder.decode(variant, raw, next_fragment, weights);
        if (part == 0) acquire();
        raw = decoder.load(variant, w_stage(w_.stage), part);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint32_t* b = tokens[step / 2] + step % 2 * 2;
          ptx::mma(Element{}, Alternates && step % 2 != 0 ? odd : acc, weights[step], b[0], b[1]);
        }
      };
      k_tile += p_.k_slices;
      advance(k_tile < end ? p_.k_slices : 0);
      add(first, 0, first_fragment + 1);
      add(second, 1, k_tile * kFragments);
      release(stages.w);
    } while (k_tile < end);
    if constexpr (Alternates) {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] += odd[i];
    }
  }

  /// `issue(index, stages, into)` issues the MMAs of the chunk's `index`th K tile.
  template <class Issue>
  TB_DEVICE void mainloop(KTileRange chunk, Accumulators& acc, const Issue& issue) {
    int previous = -1;
#pragma unroll 1
    for (; next_ < chunk.end(); next_ += p_.k_slices, advance(p_.k_slices)) {
      const int index = next_ - chunk.first;
      const Stages stages{w_.stage, x_.stage};
      acquire();
      if constexpr (!Traits::kPromotes) {
        // A K tile's MMAs stay in flight, so its stages are released one iteration late.
        issue(index, stages, acc);
        ptx::wgmma_wait<1>();
        release(previous, previous >= 0);
        previous = stages.w;
      } else {
        // Each K tile starts from zero, and is then promoted: scaled, and added in fp32.
        typename Traits::MmaAccumulator tile_acc[kAccumulators];
        issue(index, stages, tile_acc);
        wait_for_wgmmas(tile_acc);
        if (cta_.is_scaled()) {
          add_scaled(acc, tile_acc, cta_.scales(stages.x) + row_, x_scales(index, stages.x));
        } else {
#pragma unroll
          for (int i = 0; i < kAccumulators; ++i) acc[i] += static_cast<float>(tile_acc[i]);
        }
        release(stages.w);
      }
    }
    if constexpr (!Traits::kPromotes) {
      wait_for_wgmmas(acc);
      if constexpr (Cta::kFusesQuant) release(previous, previous >= 0);
    }
  }

  const Cta& cta_;
  const Params& p_;
  ActivationQuantizer<Element, Cta::kTokens> quantizer_;
  int row_;
  /// The stages of this warpgroup's next K tile, and its number among the CTA's.
  PipelineState w_;
  PipelineState x_;
  int next_;
};

}  // namespace tightbit::cuda::decode
