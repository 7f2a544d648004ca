// Times here are in clocks. The constants are fitted to an H200, on the model shapes that are not
// held out. The SMs, their shared memory, the bandwidth and the tensor cores' rate are the GPU's.
#include "cuda/matmul/sm80/cost_model.h"

#include <cmath>

namespace tightbit::cuda::mma {
namespace {

constexpr double kClocksPerMicrosecond = 1755;

// What a warp takes of its scheduler: for an MMA, for a stage, and for a pass over a box of x.
constexpr double kMmaIssue = 5.68;
constexpr double kStepIssue = 37.2;
constexpr double kPassIssue = 9.21;
/// How much a scheduler with one warp more than the others holds them up.
constexpr double kUnevenness = 0.484;
/// A stage takes a warp that has the SM to itself so many times its issue, and so much more.
constexpr double kSerialFactor = 1.72;
constexpr double kSerialStep = 21.4;
/// For each stage, and each doubling of the warps that meet at its barrier.
constexpr double kBarrier = 30.6;
constexpr double kLatency = 797;
constexpr double kPerL2Byte = 0.0138;
constexpr double kDramFactor = 0.792;

constexpr double kLaunch = 3900;
// A wave's prologue and epilogue: a constant, and for each warp, each output, and each slice of it.
constexpr double kWave = 2580;
constexpr double kPerWarp = 24;
constexpr double kPerOutput = 0.113;
constexpr double kPerTerm = 0.0522;
// The kernel that adds parts, each of their accumulators, and a CTA's second part under stream-K.
constexpr double kAddingLaunch = 3700;
constexpr double kPerPartOutput = 0.00136;
constexpr double kSecondPart = 7410;

/// To get the four registers of one MMA.
double decoding_issue(Scheme scheme) {
  constexpr double kPacked = 9.46;
  constexpr double kGguf = 22.8;
  constexpr double kBytes = 9.36;
  constexpr double kLoaded = 1.84;
  if (scheme == Scheme::w4a16) return kPacked;
  if (scheme == Scheme::w8a16) return kBytes;
  return scheme == Scheme::w8a8 ? kLoaded : kGguf;
}

/// What an MMA takes of a tensor core, by NVIDIA's published rates, where that is more than its
/// issue. GeForce cards take 32 for float32 sums, and the others of their generations 16.
double mma_clocks(const Variant& variant, const Target& target) {
  if (target.capability == 80) return 10;
  if (target.capability >= 90 && target.capability < 120) return 0;
  return variant.scheme == Scheme::w8a8 && !variant.promotes ? 16 : 24;
}

class Estimate {
 public:
  Estimate(const Variant& variant, const Matmul& product, const MatmulConfig& config,
           const Target& target)
      : variant_(variant),
        product_(product),
        config_(config),
        target_(target),
        layout_(layout_of(variant, product, config)),
        resident_(resident_ctas(variant, layout_, target)) {}

  [[nodiscard]] double of_dense() const {
    const Schedule schedule = schedule_of(variant_, product_, config_, target_);
    const auto m = static_cast<double>(product_.m);
    const Tokens tokens{min_of<double>(m, config_.tokens), m / std::ceil(m / config_.tokens),
                        std::ceil(m / config_.tokens)};
    double clocks = kLaunch + of_ctas(schedule.whole_tiles, product_.k, tokens);
    if (schedule.cut_tiles == 0) return clocks;
    const int64_t ctas = schedule.sharing_ctas();
    clocks += of_ctas(ctas, int64_t{schedule.share.value()} * kTileK, tokens);
    return clocks + kAddingLaunch + kSecondPart * config_.stream_k +
           kPerPartOutput * static_cast<double>(ctas) * tokens.most * config_.channels;
  }

  [[nodiscard]] double of_groups() const {
    const LikelyGroups groups(product_.groups);
    const int64_t tiles = groups.token_tiles(config_.tokens);
    const double most = min_of<double>(static_cast<double>(groups.large_group()), config_.tokens);
    const double mean =
        clamped(product_.groups.likely_rows / static_cast<double>(tiles), 1.0, most);
    return kLaunch +
           of_ctas(tiles * ceil_div(product_.n, config_.channels), product_.k,
                   {most, mean, max_of(1.0, static_cast<double>(tiles) / product_.groups.count)});
  }

 private:
  struct Tokens {
    /// In a tile.
    double most;
    double mean;
    /// The tiles that read the same weight.
    double sharing_tiles;
  };

  struct Wave {
    double ctas;
    double per_sm;
    double steps;
    /// As many as a tile multiplies, and as many as it copies.
    double tokens;
    double rows;
    double sharing_tiles;
  };

  [[nodiscard]] double of_ctas(int64_t ctas, int64_t columns, const Tokens& tokens) const {
    const int64_t per_sm = ceil_div(ctas, target_.processors);
    const int64_t full_waves = per_sm / resident_;
    const int64_t full_wave = int64_t{resident_} * target_.processors;
    constexpr double kRun = kFragmentTokens;
    const double most = std::ceil(tokens.most / kRun) * kRun;
    const double in_runs =
        per_sm > 1 ? min_of(most, tokens.mean + kRun / 2 / tokens.sharing_tiles) : most;
    const auto steps =
        static_cast<double>(ceil_div(columns, variant_.stage_k() * layout_.k_slices));
    const auto of = [&](int64_t count, int64_t together) {
      return of_wave({static_cast<double>(count), static_cast<double>(together), steps,
                      tokens.sharing_tiles > 1 ? in_runs : most, tokens.most,
                      tokens.sharing_tiles});
    };
    const double rest =
        per_sm % resident_ == 0 ? 0 : of(ctas - full_waves * full_wave, per_sm % resident_);
    return static_cast<double>(full_waves) * of(min_of(ctas, full_wave), resident_) + rest;
  }

  [[nodiscard]] double of_wave(const Wave& wave) const {
    constexpr int kBoxSteps = 4;
    constexpr int kSchedulers = 4;
    const double operands = variant_.strips() * variant_.boxes() * kBoxSteps;
    const double mmas = operands * wave.tokens / kFragmentTokens;
    const double passes =
        max_of<double>(std::ceil(wave.rows / layout_.pass_rows), variant_.usual_passes());
    // A promotion takes about three instructions for each accumulator.
    const double promotion = variant_.promotes ? 3 * variant_.strips() * variant_.width / 2.0 : 0;
    const double issue = operands * decoding_issue(variant_.scheme) + mmas * kMmaIssue + promotion +
                         kStepIssue + kPassIssue * variant_.boxes() * passes;
    const double mean_warps = wave.per_sm * layout_.warps() / kSchedulers;
    const double warps = std::lerp(mean_warps, std::ceil(mean_warps), kUnevenness);
    const double weight = layout_.k_slices * config_.channels * weight_row_bytes();
    const double x = layout_.k_slices * wave.rows * variant_.boxes() * kTileK;
    const double dram =
        wave.ctas * weight / wave.sharing_tiles * kClocksPerMicrosecond / bandwidth_of(target_);

    // Where two bounds are near, they hold each other up.
    double squares = 0;
    for (const double bound : {warps * issue, warps * mmas * mma_clocks(variant_, target_),
                               kSerialFactor * issue + kSerialStep, kLatency / (layout_.stages - 1),
                               kPerL2Byte * wave.per_sm * (weight + x), kDramFactor * dram})
      squares += bound * bound;
    const double step = std::sqrt(squares) + kBarrier * std::log2(layout_.channel_warps.value());
    return wave.steps * step + kWave + kPerWarp * layout_.warps() +
           wave.per_sm * wave.tokens * config_.channels *
               (kPerOutput + kPerTerm * layout_.k_slices);
  }

  /// In one stage.
  [[nodiscard]] double weight_row_bytes() const {
    constexpr int kRows = fragments::kTileRows;
    return static_cast<double>(
               weight_stage_bytes(variant_.scheme, product_.w, kRows, variant_.stage_k())) /
           kRows;
  }

  const Variant& variant_;
  const Matmul& product_;
  const MatmulConfig& config_;
  const Target& target_;
  Layout layout_;
  int resident_;
};

}  // namespace

float estimate_time(const Variant& variant, const Matmul& product, const MatmulConfig& config,
                    const Target& target) {
  const Estimate estimate(variant, product, config, target);
  const double clocks = product.groups.count > 0 ? estimate.of_groups() : estimate.of_dense();
  return static_cast<float>(clocks / kClocksPerMicrosecond);
}

}  // namespace tightbit::cuda::mma
