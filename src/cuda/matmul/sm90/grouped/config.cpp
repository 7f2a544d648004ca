#include "cuda/matmul/sm90/grouped/config.h"

#include "cuda/matmul/common/groups.h"
#include "cuda/matmul/sm90/decode/config.h"

namespace tightbit::cuda::grouped {

StageLayout::StageLayout(Scheme scheme, const Operand& w, int tokens)
    : box_bytes(tokens * kTileK),
      x_bytes(box_bytes * activation_bytes(scheme)),
      block_bytes(round_up(weight_stage_bytes(scheme, w, kBlockChannels, kTileK), 128)),
      bytes(round_up(x_bytes + kBlocks * block_bytes, kTileAlignment)),
      count(min_of(pipeline_bytes(is_narrow(scheme, tokens)) / bytes, kMaxStages)) {}

bool is_narrow(Scheme scheme, int tokens) {
  return tokens <= kNarrowTokens && has_narrow_kernel(scheme);
}

bool fills_gpu(const Matmul& product, const Target& target) {
  if (target.batch_invariant) return true;
  const LikelyGroups likely(product.groups);
  const int64_t tiles =
      likely.token_tiles(kMaxTokens) * ceil_div(product.n, kBlocks * kBlockChannels);
  return likely.large_group() > decode::kMaxGroupedTokens || 4 * tiles >= 3 * target.processors;
}

/// With 8-bit codes, small groups are bound by the memory, and gain from running beside large ones.
int usual_rows(Scheme scheme, const Matmul& product) {
  const int64_t rows = LikelyGroups(product.groups).large_group();
  const bool sorts =
      has_narrow_kernel(scheme) && product.groups.tile_counter != nullptr && rows < kMaxTokens;
  return sorts ? static_cast<int>(rows) : 0;
}

/// Room for tokens costs the weight its stages, but a popular expert may have several times the
/// usual rows.
MatmulConfig choose(Scheme scheme, const Matmul& product) {
  int64_t rows = min_of<int64_t>(product.groups.rows(product.m),
                                 3 * LikelyGroups(product.groups).large_group());
  if (has_narrow_kernel(scheme) && LikelyGroups(product.groups).large_group() <= kNarrowTokens)
    rows = min_of<int64_t>(rows, kNarrowTokens);
  const bool promotes = scales_accumulators(product);
  int tokens = least_tokens(scheme);
  while (tokens < min_of<int64_t>(rows, max_tokens(scheme, promotes)))
    tokens = wider(scheme, promotes, tokens);
  return {.tokens = tokens,
          .channels = kBlocks * kBlockChannels,
          .stages = StageLayout(scheme, product.w, tokens).count};
}

}  // namespace tightbit::cuda::grouped
