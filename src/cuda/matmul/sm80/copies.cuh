// Filling a stage with `cp.async`, in the layout that TMA would give it. A warp copies its own
// channels of the weight, and the warps of a slice share x. Each lane works out its addresses once,
// and moves them on after each copy: so a copier must be given its slice's steps in order.
#pragma once

#include "cuda/matmul/sm80/params.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda::mma {

/// A step whose stage lies within K, and whether to copy it at all.
struct WholeStep {
  uint32_t index;
  bool exists;

  TB_DEVICE void copy(bool wanted, SharedAddress to, const uint8_t* from, int /*valid*/) const {
    ptx::cp_async_if(exists && wanted, to, from);
  }
};

/// Any step. Zeros follow the `valid` bytes.
struct EdgeStep {
  uint32_t index;

  TB_DEVICE static void copy(bool wanted, SharedAddress to, const uint8_t* from, int valid) {
    if (wanted) ptx::cp_async(to, from, clamped(valid, 0, kPieceBytes));
  }
};

/// A slice's boxes of [tokens x 128 bytes], swizzled, in passes of four rows for each warp. Rows
/// that do not exist are left as they are: nothing reads their accumulators.
template <int Boxes>
class TokenCopier {
 public:
  TB_DEVICE TokenCopier(const Params& p, const Rows& x, int first_token, int tokens,
                        const WarpRole& role, int first_step)
      : p_(p), bytes_(x.bytes), tokens_(tokens) {
    const Layout& layout = p.layout;
    const int row = role.rank * kWarpRowsAtOnce + lane_index() / kRowPieces;
    passes_ = static_cast<int>(layout.channel_warps.divide(
        static_cast<uint32_t>(tokens - row + layout.pass_rows - 1) / kWarpRowsAtOnce));
    from_ = ptx::held(x.data + static_cast<uint32_t>(first_token + row) * x.stride +
                      static_cast<uint32_t>(first_step * Boxes * kRowBytes + own_byte()));
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      to_[pass] = ptx::fresh(layout.x_offset + role.slice * Boxes * layout.box_bytes +
                             swizzled(row + pass * layout.pass_rows, lane_index() % kRowPieces));
    }
  }

  /// With no branch.
  template <int Passes, class Step>
  TB_DEVICE void copy_first(SharedAddress stage, Step step) const {
    copy_passes<0, Passes>(stage, step, passes_, from_);
  }

  template <int First, class Step>
  TB_DEVICE void copy_rest(SharedAddress stage, Step step) const {
    const uint8_t* from = from_ + First * p_.pass_stride;
#pragma unroll 1
    for (int done = 0; (First + done) * p_.layout.pass_rows < tokens_; done += 2) {
      copy_passes<First, 2>(stage + done * p_.layout.pass_rows * kRowBytes, step, passes_ - done,
                            from);
      from += 2 * p_.pass_stride;
    }
  }

  TB_DEVICE void advance() {
    from_ += static_cast<uint32_t>(p_.layout.k_slices * Boxes * kRowBytes);
  }

 private:
  static constexpr int kRowPieces = kRowBytes / kPieceBytes;

  TB_DEVICE static int own_byte() { return lane_index() % kRowPieces * kPieceBytes; }

  template <int First, int Count, class Step>
  TB_DEVICE void copy_passes(SharedAddress stage, Step step, int passes,
                             const uint8_t* from) const {
#pragma unroll
    for (int pass = First; pass < First + Count; ++pass, from += p_.pass_stride) {
      const SharedAddress to =
          stage + to_[pass % 2] + pass / 2 * 2 * p_.layout.pass_rows * kRowBytes;
#pragma unroll
      for (int box = 0; box < Boxes; ++box) {
        step.copy(pass < passes, to + box * p_.layout.box_bytes, from + box * kRowBytes,
                  bytes_ - (step.index * Boxes + box) * kRowBytes - own_byte());
      }
    }
  }

  const Params& p_;
  int bytes_;
  int tokens_;
  /// Those in which this lane has a row.
  int passes_;
  const uint8_t* from_;
  /// Of the first two passes. The swizzle repeats after them.
  uint32_t to_[2];
};

/// Where a warp's channels start: in the weight, and among those of the stage.
struct ChannelPlace {
  int channel;
  int stage_row;
};

/// A warp's rows of a row-major weight, swizzled.
template <int Channels, int RowBytes>
class RowCopier {
 public:
  TB_DEVICE RowCopier(const Rows& w, int channels, const ChannelPlace& place)
      : w_(w), byte_(lane_index() % kRowPieces * kPieceBytes) {
    const int row = lane_index() / kRowPieces;
    rows_left_ = channels - place.channel - row;
    from_ = ptx::held(w.data + (place.channel + row) * w.stride + byte_);
    to_ = place.stage_row * RowBytes + swizzled<RowBytes>(row, lane_index() % kRowPieces);
  }

  template <class Step>
  TB_DEVICE void copy(SharedAddress stage, Step step) const {
    const int valid = w_.bytes - step.index * RowBytes - byte_;
    const uint8_t* from = from_ + uint64_t{step.index} * RowBytes;
#pragma unroll
    for (int row = 0; row < Channels; row += kPassRows, from += kPassRows * w_.stride) {
      const uint32_t flip = swizzled<RowBytes>(row, 0) - row * RowBytes;
      step.copy(row < rows_left_, ((stage + to_) ^ flip) + row * RowBytes, from, valid);
    }
  }

 private:
  static constexpr int kRowPieces = RowBytes / kPieceBytes;
  static constexpr int kPassRows = kWarpSize / kRowPieces;

  Rows w_;
  int byte_;
  int rows_left_;
  const uint8_t* from_;
  uint32_t to_;
};

/// One lane's piece of a plane. A warp has two fragments in a stage: of two strips, or else of one
/// strip and twice the columns.
template <int Strips>
struct Piece {
  /// The fragments along K by which it follows the stage's first.
  int ahead;
  bool exists;
  const uint8_t* from;
  uint32_t to;

  struct Which {
    int fragment;
    int index;
  };

  /// `offset` is in bytes, from the plane to the unit of the first copy.
  TB_DEVICE Piece(const Plane& plane, const ChannelPlace& place, int64_t offset, Which which)
      : ahead(Strips == 1 ? which.fragment : 0) {
    const int run = which.index >> plane.piece_bits;
    const int within = which.index - (run << plane.piece_bits);
    const auto byte_of = [&](unsigned row) {
      const int strip = row / kStripChannels % kPanelStrips + which.fragment - ahead;
      return (((run * kPanelStrips + strip) << plane.piece_bits) + within) * kPieceBytes;
    };
    const auto panel_of = [](unsigned row) { return row / fragments::kTileRows; };
    exists = run < plane.runs && (ahead == 0 || plane.fragment_pitch != 0);
    from = ptx::held(plane.data + offset + panel_of(place.channel) * plane.panel_stride +
                     (ahead * plane.unit_stride + byte_of(place.channel)));
    to = ptx::fresh(plane.offset + panel_of(place.stage_row) * plane.panel_pitch +
                    ahead * plane.fragment_pitch + byte_of(place.stage_row));
  }
};

/// A warp's channels of a packed weight.
template <int Strips, bool IsGguf>
class PlaneCopier {
 public:
  TB_DEVICE PlaneCopier(const Params& p, const ChannelPlace& place, int64_t offset, int first_step)
      : p_(p),
        codes_(codes_of(p), place, at_step(offset, first_step), {0, lane_index()}),
        high_bits_(p.planes.high_bits, place, at_step(offset, first_step),
                   {lane_index() / 16, lane_index() % 16}),
        table_(own_table(), place, offset, {lane_index() / 8 % 2, lane_index() % 8}),
        table_stride_(own_table().unit_stride),
        table_fragments_(own_table().unit_fragments) {}

  /// `Format` is a GGUF weight's, where the compiler knows it.
  template <class Format = void, class Step>
  TB_DEVICE void copy(SharedAddress stage, Step step) {
    const uint32_t first = step.index * kStepFragments;
    const auto valid = [&](int ahead) {
      return (first + ahead) * kFragmentK < static_cast<uint32_t>(p_.product.k) ? kPieceBytes : 0;
    };
    const CodeSizes sizes = code_sizes<Format>();
    const auto copy_codes = [&](bool wanted, int byte) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t moved = i * (Strips == 1 ? sizes.fragment_bytes : sizes.strip_bytes);
        step.copy(wanted, stage + codes_.to + moved + byte, codes_.from + moved + byte,
                  valid(Strips == 1 ? i : 0));
      }
    };
    copy_codes(lane_index() * kPieceBytes < sizes.strip_bytes, 0);
    step.copy(table_.exists, stage + table_.to,
              table_.from + uint64_t{table_fragments_.divide(first)} * table_stride_,
              valid(table_.ahead));
    if (sizes.may_be_bytes) copy_codes(sizes.strip_bytes > kWarpBytes, kWarpBytes);
    if (sizes.may_have_high_bits) {
      step.copy(high_bits_.exists, stage + high_bits_.to, high_bits_.from, valid(high_bits_.ahead));
      high_bits_.from += p_.planes.step_stride;
    }
    codes_.from += p_.planes.step_stride;
  }

 private:
  static constexpr int kStepFragments = 2 / Strips;
  static constexpr int kWarpBytes = kWarpSize * kPieceBytes;
  static constexpr int kStripBits = 5;
  static_assert(kPieceBytes << kStripBits == fragments::kTileBytes / kPanelStrips);

  struct CodeSizes {
    /// To the codes of the next fragment and of the next strip, which is the same in a stage.
    uint32_t fragment_bytes = fragments::kTileBytes;
    uint32_t strip_bytes = kWarpBytes;
    bool may_be_bytes = false;
    bool may_have_high_bits = false;
  };

  template <class Format>
  [[nodiscard]] TB_DEVICE CodeSizes code_sizes() const {
    if constexpr (!IsGguf) {
      return {};
    } else if constexpr (std::is_void_v<Format>) {
      const Plane& plane = p_.planes.codes;
      return {static_cast<uint32_t>(plane.unit_stride),
              static_cast<uint32_t>(kPieceBytes << plane.piece_bits), true, true};
    } else {
      using PackedTile = gguf::PackedTile<Format>;
      constexpr uint32_t kTileBytes = PackedTile::kSizes.tile_bytes;
      return {kTileBytes, PackedTile::kExtraStart / kPanelStrips, PackedTile::kMainBits == 8,
              PackedTile::kExtraBits > 0};
    }
  }

  /// With what the compiler may know of it.
  TB_DEVICE static Plane codes_of(const Params& p) {
    Plane plane = p.planes.codes;
    if constexpr (!IsGguf) {
      plane.unit_stride = plane.fragment_pitch = fragments::kTileBytes;
      plane.piece_bits = kStripBits;
      plane.offset = 0;
      plane.panel_pitch = kStepFragments * fragments::kTileBytes;
    }
    return plane;
  }
  [[nodiscard]] TB_DEVICE int64_t at_step(int64_t offset, int step) const {
    return offset + int64_t{step * kStepFragments} * p_.planes.codes.unit_stride;
  }
  [[nodiscard]] TB_DEVICE const Plane& own_table() const {
    return p_.planes.tables[lane_index() / 16];
  }

  const Params& p_;
  Piece<Strips> codes_;
  Piece<Strips> high_bits_;
  Piece<Strips> table_;
  uint32_t table_stride_;
  FastDivisor table_fragments_;
};

/// For the block-scaled MMA: the words of a warp's 32 channels, and those of its slice's tokens.
class ScaleWordStage {
 public:
  TB_DEVICE ScaleWordStage(const Params& p, const WarpRole& role)
      : p_(p),
        role_(role),
        channels_(p.layout.scales_offset + role.warp * kWarpSize * kScaleWordBytes),
        tokens_(p.layout.scales_offset +
                (p.layout.warps() * kWarpSize + role.slice * p.layout.box_bytes / kRowBytes) *
                    kScaleWordBytes) {}

  TB_DEVICE void copy(SharedAddress stage, int step, const Work& work, int channel) const {
    const int64_t n = p_.product.n;
    ptx::cp_async(
        stage + channels_ + lane_index() * kScaleWordBytes,
        p_.scale_words.w + (step * n + min_of<int64_t>(channel + lane_index(), n - 1)) * kSteps);
    const uint32_t* of_x =
        p_.scale_words.x + (step * p_.product.m + work.tile.first_token) * kSteps;
#pragma unroll 1
    for (int token = role_.rank * kWarpSize + lane_index(); token < work.tokens;
         token += static_cast<int>(p_.layout.channel_warps.value()) * kWarpSize)
      ptx::cp_async(stage + tokens_ + token * kScaleWordBytes, of_x + token * kSteps);
  }

  /// Where the words lie that this lane gives the MMA.
  [[nodiscard]] TB_DEVICE uint32_t of_strip(int strip) const {
    return channels_ +
           (strip * kStripChannels + lane_index() / 4 + lane_index() % 2 * 8) * kScaleWordBytes;
  }
  [[nodiscard]] TB_DEVICE uint32_t of_fragment(int fragment) const {
    return tokens_ + (fragment * kFragmentTokens + lane_index() / 4) * kScaleWordBytes;
  }

 private:
  const Params& p_;
  const WarpRole& role_;
  uint32_t channels_;
  uint32_t tokens_;
};

/// For Scheme::wna16, whose codes have 4 bits or 8.
template <int Channels, int StageK>
class NibbleOrByteCopier {
 public:
  TB_DEVICE NibbleOrByteCopier(const Params& p, const ChannelPlace& place, int64_t offset)
      : p_(p), place_(place), offset_(offset) {}

  template <class Step>
  TB_DEVICE void copy(SharedAddress stage, Step step) const {
    const Operand& w = p_.product.w;
    const auto n = static_cast<int>(p_.product.n);
    const auto k = static_cast<int>(p_.product.k);
    if (w.is<Mxfp8>())
      return RowCopier<Channels, StageK>({w.data + offset_, w.stride, k}, n, place_)
          .copy(stage, step);
    RowCopier<Channels, StageK / 2>({w.data + offset_, w.stride, k / 2}, n, place_)
        .copy(stage, step);
  }

 private:
  const Params& p_;
  ChannelPlace place_;
  int64_t offset_;
};

}  // namespace tightbit::cuda::mma
