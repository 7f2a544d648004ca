// The `mma.sync` kernel's choices, on the properties of GPUs that no test can run on.
#include <gtest/gtest.h>

#include <string_view>

#include "cuda/backend.h"
#include "cuda/matmul/sm80/config.h"

namespace tightbit::cuda::mma {
namespace {

struct Gpu {
  const char* name;
  const char* target;
  int capability;
  int sms;
  int shared_kilobytes;
  float gigabytes_per_second;
};

constexpr std::array kGpus{
    Gpu{"A100", "sm_80", 80, 108, 163, 2039},     Gpu{"RTX3060", "sm_80", 86, 28, 99, 360},
    Gpu{"RTX4090", "sm_89", 89, 128, 99, 1008},   Gpu{"L4", "sm_89", 89, 58, 99, 300},
    Gpu{"RTX5090", "sm_120", 120, 170, 99, 1792}, Gpu{"B200", "sm_100", 100, 148, 227, 7700}};

struct Weight {
  Scheme scheme;
  int format;
};

constexpr std::array kWeights{Weight{Scheme::w4a16, kFormatId<Nvfp4>},
                              Weight{Scheme::gguf, kFormatId<gguf::Q4K>},
                              Weight{Scheme::gguf, kFormatId<gguf::Q8Symmetric>},
                              Weight{Scheme::wna16, kFormatId<Mxfp8>},
                              Weight{Scheme::w8a16, kFormatId<Int8>},
                              Weight{Scheme::w8a8, kFormatId<Int8>},
                              Weight{Scheme::w8a8, kFormatId<Fp8E4m3>},
                              Weight{Scheme::w8a8, kFormatId<Nvfp4>}};

Matmul product_of(const Weight& weight, const Shape& mnk) {
  Matmul product{.m = mnk.batch, .n = mnk.rows, .k = mnk.columns};
  product.w.format = weight.format;
  product.x.dtype = DType::bfloat16;
  if (weight.scheme == Scheme::w8a8) product.x.format = weight.format;
  return product;
}

class MmaConfig : public ::testing::TestWithParam<Gpu> {
 protected:
  static Target target() {
    const Gpu& gpu = GetParam();
    return {.features = features_of({gpu.capability, gpu.shared_kilobytes * 1024}),
            .processors = gpu.sms,
            .bandwidth = gpu.gigabytes_per_second * 1e3F,
            .capability = gpu.capability,
            .shared_bytes = gpu.shared_kilobytes * 1024};
  }
};

TEST_P(MmaConfig, TheGpuGetsItsTarget) {
  std::string_view last;
  for (const Architecture& each : backend().architectures()) {
    if (target().features.include(each.features)) last = each.name;
  }
  EXPECT_EQ(last, GetParam().target);
}

TEST_P(MmaConfig, EveryCandidateFitsAndCoversK) {
  for (const Weight& weight : kWeights) {
    for (const Shape& mnk : {Shape{1, 1, 256}, Shape{7, 576, 7168}, Shape{50, 28672, 4096},
                             Shape{160, 3072, 1024}, Shape{3000, 4304, 14336}}) {
      const Matmul product = product_of(weight, mnk);
      const std::vector configs = candidates(weight.scheme, product, target());
      ASSERT_FALSE(configs.empty());
      EXPECT_EQ(configs.front(), fastest(weight.scheme, product, target()).config);
      for (const MatmulConfig& config : configs) {
        const Variant variant = variant_for(weight.scheme, product, config.tokens);
        const Layout layout = layout_of(variant, product, config);
        EXPECT_LE(config.tokens, variant.width);
        EXPECT_LE(layout.bytes, target().shared_bytes);
        EXPECT_GE(resident_ctas(variant, layout, target()), 1);
        const Schedule schedule = schedule_of(variant, product, config, target());
        EXPECT_EQ(schedule.whole_tiles + schedule.cut_tiles, schedule.walk.tiles());
        EXPECT_GE(schedule.sharing_ctas() * schedule.share.value(),
                  schedule.cut_tiles * ceil_div(product.k, kTileK));
      }
    }
  }
}

TEST_P(MmaConfig, TheChoiceKeepsMostSmsBusy) {
  for (const Weight& weight : {kWeights[0], kWeights[4]}) {
    for (const int64_t m : {1, 16, 60, 200, 2000}) {
      for (const auto& [n, k] :
           {std::pair(4096, 4096), std::pair(28672, 4096), std::pair(3584, 18944)}) {
        const Matmul product = product_of(weight, {m, n, k});
        const MatmulConfig config = fastest(weight.scheme, product, target()).config;
        const Variant variant = variant_for(weight.scheme, product, config.tokens);
        const int64_t ctas = schedule_of(variant, product, config, target()).ctas();
        EXPECT_GE(2 * ctas, target().processors) << m << ' ' << n << ' ' << k;
        // A narrower tile would decode the weight many times.
        EXPECT_TRUE(m < 2000 || config.tokens >= 64) << n << ' ' << k;
      }
    }
  }
}

TEST_P(MmaConfig, UnderBatchInvarianceKIsCutAlikeForEveryM) {
  Target invariant = target();
  invariant.batch_invariant = true;
  for (const int64_t n : {200, 4096, 28672}) {
    const Weight& weight = kWeights[0];
    const int split_k =
        fastest(weight.scheme, product_of(weight, {1, n, 8192}), invariant).config.split_k;
    for (const int64_t m : {1, 9, 100, 4096}) {
      const Matmul product = product_of(weight, {m, n, 8192});
      for (const MatmulConfig& config : candidates(weight.scheme, product, invariant)) {
        const Variant variant = variant_for(weight.scheme, product, config.tokens);
        EXPECT_EQ(config.split_k, split_k);
        EXPECT_EQ(config.stream_k, 0);
        EXPECT_EQ(layout_of(variant, product, config).k_slices, 1);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Gpus, MmaConfig, ::testing::ValuesIn(kGpus),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace tightbit::cuda::mma
