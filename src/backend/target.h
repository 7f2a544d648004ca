// The hardware that a call is planned for, as a set of features.
//
// Architectures do not contain one another: Ada has FP8 tensor cores but no TMA, and Blackwell has
// TMA but no `wgmma`. So a kernel never asks which architecture it is on, only for what it needs.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace tightbit {

enum class Feature : uint8_t {
  /// With FMA and F16C.
  avx2,
  /// With AVX-512 F, BW, VL and DQ.
  avx512_vnni,
  /// With VBMI.
  avx512_bf16,
  neon,
  /// Arm's `sdot`.
  dotprod,
  /// Arm's `smmla`.
  i8mm,
  /// With the conversions to FP8.
  fp8_mma,
  wgmma,
  /// With thread block clusters.
  tma,
  /// Programmatic dependent launch.
  pdl,
};

/// By Feature.
inline constexpr std::array kFeatureNames{"avx2", "avx512_vnni", "avx512_bf16", "neon", "dotprod",
                                          "i8mm", "fp8_mma",     "wgmma",       "tma",  "pdl"};
static_assert(kFeatureNames.size() == static_cast<int>(Feature::pdl) + 1);

/// What a device has, or what a kernel needs.
class Features {
 public:
  constexpr Features() = default;
  /// `shared_bytes` is the shared memory of one CTA.
  constexpr Features(std::initializer_list<Feature> features, int shared_bytes = 0)
      : shared_bytes_(shared_bytes) {
    for (const Feature feature : features) add(feature);
  }

  constexpr void add(Feature feature, bool is_present = true) {
    if (is_present) bits_ |= 1U << static_cast<int>(feature);
  }
  [[nodiscard]] constexpr bool has(Feature feature) const { return include({feature}); }
  [[nodiscard]] constexpr bool include(const Features& needs) const {
    return (needs.bits_ & ~bits_) == 0 && needs.shared_bytes_ <= shared_bytes_;
  }

 private:
  uint32_t bits_ = 0;
  int shared_bytes_ = 0;
};

/// What a back end has compiled code for. It runs on any device whose features include these.
struct Architecture {
  const char* name = nullptr;
  Features features;
};

struct Target {
  /// An index into the back end's `architectures`.
  int architecture = 0;
  /// Those of the architecture. The device may have more.
  Features features;
  /// CPU threads, or a GPU's SMs.
  int processors = 1;
  /// The peak of the memory, in bytes for each microsecond. Zero if it is not known.
  float bandwidth = 0.0F;
  /// A GPU's compute capability, as 89 for 8.9, and the shared memory that one of its CTAs may
  /// have. No cap lowers them. Zero if they are not known.
  int capability = 0;
  int shared_bytes = 0;
  /// If set, whatever kernels are chosen for a weight must give a row the same bits at every M.
  bool batch_invariant = false;
};

}  // namespace tightbit
