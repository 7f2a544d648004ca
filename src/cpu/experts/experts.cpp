// The steps of `moe` around its products. Each takes whole rows on a thread.
#include "backend/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/parallel.h"
#include "cpu/backend.h"
#include "cpu/isa/targets.h"

namespace tightbit::cpu {
namespace {

template <class Body>
void for_each_row(const View& out, int64_t work_per_element, const Queue& queue, const Body& body) {
  parallel_for_each(*queue.executor, out.shape.rows, out.shape.columns * work_per_element, body);
}

class CpuExpertOps final : public ExpertOps {
 public:
  void topk_softmax(const TopkSoftmax& job, const Queue& queue) const override {
    const auto slots = static_cast<int>(job.ids.shape.columns);
    const auto experts = static_cast<int>(job.logits.shape.columns);
    for_each_row(job.logits, slots, queue, [&](int64_t token) {
      std::array<TopkSoftmax::Rank, TopkSoftmax::kMaxExperts> ranks;  // NOLINT(*-member-init)
      for (int i = 0; i < experts; ++i)
        ranks[i] = TopkSoftmax::rank_of(load_element(job.logits, token, i), i);
      std::partial_sort(ranks.begin(), ranks.begin() + slots, ranks.begin() + experts,
                        std::greater());
      const auto share = [&](int place) {
        return std::exp(TopkSoftmax::value_of(ranks[place]) - TopkSoftmax::value_of(ranks[0]));
      };
      float sum = 0.0F;
      for (int place = 0; place < (job.renormalize ? slots : experts); ++place) sum += share(place);
      for (int slot = 0; slot < slots; ++slot)
        job.write(token, slot, ranks[slot], share(slot) / sum);
    });
  }

  /// A counting sort. Each of `ends` starts as its expert's first row, and moves on as that fills.
  void route(const Route& job, const Queue& /*queue*/) const override {
    const Routing& routing = job.routing;
    const std::span ends(job.ends, routing.experts);
    std::ranges::fill(ends, 0);
    int32_t routed = 0;
    for (int pair = 0; pair < routing.pairs; ++pair) {
      const int expert = job.row_of_pair[pair] = routing.expert_of(pair);
      if (expert == routing.experts) continue;
      ++ends[expert];
      ++routed;
    }
    std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
    for (int pair = 0; pair < routing.pairs; ++pair) {
      const int expert = job.row_of_pair[pair];
      const int32_t row = expert == routing.experts ? routed++ : ends[expert]++;
      job.pair_of_row[row] = pair;
      job.row_of_pair[pair] = expert == routing.experts ? -1 : row;
    }
  }

  void gather(const Gather& job, const Queue& queue) const override {
    const int64_t columns = job.out.shape.columns;
    for_each_row(job.out, 1, queue, [&](int64_t row) {
      if (job.weights.apply || !has_contiguous_rows(job.x)) {
        for (int64_t column = 0; column < columns; ++column) job.write(row, column);
        return;
      }
      const int token = job.pair_of_row[row] / job.weights.slots();
      std::memcpy(byte_address(job.out, {0, row, 0}), byte_address(job.x, {0, token, 0}),
                  columns * size_of(job.x.dtype));
    });
  }

  void activate(const Activate& job, const Queue& queue) const override {
    const auto kernel = kernels(queue).activate[static_cast<int>(job.out.dtype)];
    for_each_row(job.out, 1, queue, [&](int64_t row) { kernel(job, row); });
  }

  void combine(const Combine& job, const Queue& queue) const override {
    const auto kernel = kernels(queue).combine[static_cast<int>(job.out.dtype)];
    for_each_row(job.out, job.weights.slots(), queue, [&](int64_t token) { kernel(job, token); });
  }

 private:
  static const FusedKernels& kernels(const Queue& queue) {
    return *instruction_set(queue.target).fused;
  }
};

}  // namespace

const ExpertOps& CpuBackend::expert_ops() const {
  static const CpuExpertOps instance;
  return instance;
}

}  // namespace tightbit::cpu
