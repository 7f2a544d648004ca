#include "cpu/matmul/plan.h"

#include <numeric>

#include "base/parallel.h"

namespace tightbit::cpu {
namespace {

/// Reading a weight takes about as long as multiplying it by this many tokens.
constexpr int64_t kTokensPerRead = 4;
/// Reading this many weights takes longer than waking a thread.
constexpr int64_t kWeightsPerTask = 1 << 16;

int worthwhile_tasks(const Matmul& product, int64_t items, int threads) {
  const int64_t work = product.n * product.k * ceil_div(product.m, kTokensPerRead);
  return static_cast<int>(clamped<int64_t>(min_of(work / kWeightsPerTask, items), 1, threads));
}

/// What constructing a Part takes from an arena, with the room that the arena needs to align it.
template <class Part>
std::size_t bytes_of(const Plan& plan) {
  Arena counter;
  [[maybe_unused]] const Part part(plan, counter);
  return counter.required_bytes();
}

}  // namespace

int segment_columns(const Matmul& product, int columns) {
  for (const Operand* operand : {&product.x, &product.w}) {
    if (!operand->block_scale.present()) continue;
    columns = static_cast<int>(std::gcd(columns, operand->block_scale.block_columns));
  }
  return columns;
}

Plan::Plan(const Matmul& product, const Kernels& kernels, const ProductKernels& loops, bool expands,
           int block_tokens, int threads)
    : product(product),
      kernels(kernels),
      loops(loops),
      expands(expands),
      folds_scales(expands && !product.x.is_quantized() && !product.x.block_scale.present() &&
                   formats()[product.w.format].has_fixed_block),
      block_tokens(block_tokens),
      chunk_columns(kChunkSteps * loops.step_values),
      segment_columns(cpu::segment_columns(product, loops.max_segment_columns)),
      groups(ceil_div(product.n, kGroupChannels)),
      items(groups * ceil_div(product.m, block_tokens)),
      tasks(worthwhile_tasks(product, items, max_of(threads, 1))) {}

Activations::Activations(const Plan& plan, Arena& arena)
    : steps(arena.take<uint8_t>(ceil_div(plan.product.k, plan.chunk_columns) * plan.product.m *
                                kChunkRowBytes)),
      segments(arena.take<TokenSegment>(ceil_div(plan.product.k, plan.segment_columns) *
                                        plan.product.m)) {}

TaskScratch::TaskScratch(const Plan& plan, Arena& arena)
    : sums(arena.take<float>(plan.block_tokens * kGroupChannels)) {
  const Matmul& product = plan.product;
  const int table = plan.chunk_columns / plan.segment_columns * kGroupChannels;
  if (plan.expands) expanded = arena.take<uint8_t>(kGroupPanels * kExpandedPanelBytes);
  if (product.w.order.is_row_major()) {
    const int64_t columns = min_of<int64_t>(product.k, Plan::kStagedColumns);
    staged =
        arena.take<uint8_t>(kGroupPanels * kPackedOrder.panel_stride(product.w.row_bytes(columns)));
  }
  const bool converts_sums = plan.loops.start_segments != nullptr && !product.has_integer_sums();
  if (product.has_block_scales() || converts_sums) scales = arena.take<float>(table);
  if (tiles_take_zero_points(product)) zero_points = arena.take<float>(table);
}

int64_t scratch_bytes_of(const Plan& plan) {
  return static_cast<int64_t>(bytes_of<Activations>(plan) +
                              plan.tasks * bytes_of<TaskScratch>(plan));
}

void run(const Plan& plan, std::byte* scratch, const Executor& executor) {
  const std::size_t shared_bytes = bytes_of<Activations>(plan);
  const std::size_t task_bytes = bytes_of<TaskScratch>(plan);
  Arena shared({scratch, shared_bytes});
  const Activations x(plan, shared);
  prepare_activations(plan, x, executor);
  alignas(kLineBytes) std::atomic<int64_t> untaken = plan.tasks;
  run_tasks(executor, plan.tasks, [&](int task) {
    Arena own({scratch + shared_bytes + task * task_bytes, task_bytes});
    multiply_items(plan, x, TaskScratch(plan, own), task, untaken);
  });
}

}  // namespace tightbit::cpu
