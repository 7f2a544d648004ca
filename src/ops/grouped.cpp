// A GPU has kernels that read the groups. A CPU runs many dense products at once, each on one
// thread: some rows of one group, by a slice of its expert's channels.
#include "ops/grouped.h"

#include <cstring>

#include "backend/cpu_tokens.h"
#include "backend/experts.h"
#include "base/parallel.h"
#include "ops/dispatch.h"
#include "ops/packed.h"
#include "ops/slice_queue.h"

namespace tightbit::ops {
namespace {

LinearArguments of_first_expert(const char* op, const View& x, const ExpertStack& stack,
                                const MutableView& out) {
  std::optional<View> bias = stack.bias;
  if (bias) bias->shape.rows = 1;
  return {.x = x,
          .w = matrix_of(op, stack.w, 0),
          .out = out,
          .bias = bias,
          .activations = stack.activations,
          .round_activations = stack.round_activations};
}

Queue on_calling_thread(Queue queue) {
  static const CallingThread executor;
  queue.executor = &executor;
  queue.target.processors = 1;
  return queue;
}

/// Leaves `count` channels of a packed weight, from one that starts a panel and a row of blocks.
void keep_channels(Matmul& product, int64_t first, int64_t count) {
  Operand& w = product.w;
  w.data += first / w.order.panel_rows * w.stride;
  for (ScaleTable* table : {&w.block_scale, &w.row_scale, &w.global_scale})
    table->start_at({0, first, 0});
  w.zero_point.start_at({0, first, 0});
  if (w.sums != nullptr) w.sums += first;
  product.bias.skip(first * product.bias.stride);
  product.out.data = static_cast<std::byte*>(product.out.data) + first * size_of(product.out.dtype);
  product.n = count;
}

/// The dense product of those rows.
LinearCall of_rows(LinearCall call, int64_t first, int64_t count) {
  Matmul& product = call.product;
  call.x.data = byte_address(call.x, {0, first, 0});
  call.x.shape.rows = product.m = count;
  product.out.data = static_cast<std::byte*>(product.out.data) +
                     first * product.out.stride * size_of(product.out.dtype);
  product.groups = {};
  return call;
}

Choice grouped_choice(const Backend& backend, const Matmul& product, const Target& target) {
  return first_choice(backend.expert_ops().grouped_kernels(), product, target);
}

}  // namespace

bool runs_on_host(const Backend& backend) { return backend.expert_ops().grouped_kernels().empty(); }

void check_index_dtype(const Validator& check, const char* name, const View& view) {
  check.view("", name, view);
  check.require(view.dtype == DType::int32 || view.dtype == DType::int64, name,
                " must be int32 or int64, got ", view.dtype);
}

Indexes check_indexes(const Validator& check, const char* name, const View& vector) {
  check_index_dtype(check, name, vector);
  check.require(vector.shape.batch == 1 && vector.shape.rows == 1, name,
                " must be a vector, got shape ", vector.shape);
  return {vector.data, vector.dtype, vector.strides.column};
}

Shape check_stack(const Validator& check, const char* name, const ExpertStack& stack) {
  const PackedLayout& layout = stack.w.layout;
  const Shape shape{layout.batch, layout.rows, layout.columns};
  check.on_device("", name, stack.w.device);
  check.require(shape.batch > 0, name, " must hold at least one expert, got shape ", shape);
  check.require(max_of(shape.batch, max_of(shape.rows, shape.columns)) <= Groups::kMaxExtent, name,
                " must have no extent beyond ", Groups::kMaxExtent, ", got shape ", shape);
  if (const std::optional<View>& bias = stack.bias) {
    const Shape wanted{1, shape.batch, shape.rows};
    check.require(bias->shape == wanted, "the bias of ", name, " must have shape ", wanted,
                  ", got ", bias->shape);
  }
  if (const std::optional<ActivationRounding>& rounding = stack.activations) {
    check.format("activations.", rounding->format);
    check.require(!rounding->scale && !rounding->format->has_global_scale &&
                      rounding->block.value_or(Block::row()).rows == 1,
                  "each row of activations must have dynamic scales of its own, got ",
                  rounding->format->name, " in blocks ",
                  rounding->block.value_or(rounding->format->default_block),
                  rounding->scale ? " with a static scale" : "",
                  rounding->format->has_global_scale ? " with a global scale" : "");
  }
  return shape;
}

GroupedProduct::GroupedProduct(const Validator& check, const View& x, const ExpertStack& stack,
                               const Groups& groups, const MutableView& out, int64_t group_rows,
                               const Queue& queue)
    : call_(check_linear(of_first_expert(check.op(), x, stack, out), {}, check.op())),
      backend_(backend_for(check.op(), out.device.kind)),
      queue_(queue),
      pass_rows_(clamped<int64_t>(group_rows, 1, cpu::kUsualWorkTokens)) {
  check.require(x.shape.rows <= Groups::kMaxExtent, "there must be at most ", Groups::kMaxExtent,
                " rows, got ", x.shape.rows);
  Groups& own = call_.product.groups = groups;
  own.count = static_cast<int>(stack.w.layout.batch);
  own.weight_bytes = matrix_bytes(check.op(), stack.w.layout);
  own.bias_stride = stack.bias ? stack.bias->strides.row : 0;
  settle_activations(call_, backend_, queue.target);
}

bool GroupedProduct::can_gather() const {
  return !runs_on_host(backend_) &&
         grouped_choice(backend_, call_.product, queue_.target).kernel->gathers;
}

bool GroupedProduct::can_activate(const Activation& activation) const {
  if (runs_on_host(backend_)) return false;
  Matmul product = call_.product;
  product.groups.activation = activation;
  const MatmulKernel& kernel = *grouped_choice(backend_, product, queue_.target).kernel;
  return kernel.can_activate != nullptr && kernel.can_activate(product);
}

void GroupedProduct::activate_into(const Activation& activation, const MutableView& out) {
  Matmul& product = call_.product;
  product.groups.activates = true;
  product.groups.activation = activation;
  product.out = {out.data, out.dtype, out.strides.row};
}

bool GroupedProduct::can_combine() const {
  const MatmulKernel& kernel = *grouped_choice(backend_, call_.product, queue_.target).kernel;
  return kernel.can_combine != nullptr && kernel.can_combine(call_.product);
}

void GroupedProduct::combine_into(const View& weights, const MutableView& out) {
  call_.product.groups.weights = {weights, true};
  call_.product.out = {out.data, out.dtype, out.strides.row};
}

std::size_t GroupedProduct::task_bytes() const {
  const Queue serial = on_calling_thread(queue_);
  const int64_t most_rows = min_of(pass_rows_, call_.product.m);
  std::size_t most = 0;
  for (int64_t rows = most_rows; rows > 0;
       rows = min_of<int64_t>(rows - 1, cpu::kMaxDecodeTokens)) {
    const LinearCall dense = of_rows(call_, 0, rows);
    const Choice choice = first_choice(backend_.matmul_kernels(), dense.product, serial.target);
    Arena counter;
    run_linear(dense, choice, backend_, serial, counter, /*execute=*/false);
    most = max_of(most, counter.required_bytes());
  }
  return most + kTaskGapBytes;
}

std::size_t GroupedProduct::workspace_bytes() const {
  const Matmul& product = call_.product;
  if (product.m == 0 || product.n == 0) return 0;
  Arena counter;
  if (runs_on_host(backend_)) {
    counter.take(static_cast<int64_t>(task_bytes()) * queue_.target.processors);
  } else {
    run_linear(call_, grouped_choice(backend_, product, queue_.target), backend_, queue_, counter,
               /*execute=*/false);
  }
  return counter.required_bytes();
}

void GroupedProduct::run(Arena arena) const {
  const Matmul& product = call_.product;
  if (product.m == 0 || product.n == 0) return;
  if (runs_on_host(backend_)) return run_on_host(arena);
  run_linear(call_, grouped_choice(backend_, product, queue_.target), backend_, queue_, arena,
             /*execute=*/true);
}

void GroupedProduct::run_on_host(Arena arena) const {
  const Matmul& whole = call_.product;
  const Groups& groups = whole.groups;
  const int64_t size = size_of(whole.out.dtype);
  for (int64_t row = groups.ends.at(groups.count - 1); row < whole.m; ++row)
    std::memset(static_cast<std::byte*>(whole.out.data) + row * whole.out.stride * size, 0,
                whole.n * size);

  SliceQueue slices(whole, pass_rows_, queue_.target.processors);
  const std::size_t bytes = task_bytes();
  std::byte* const memory = arena.take(static_cast<int64_t>(bytes) * slices.tasks());
  const Queue serial = on_calling_thread(queue_);
  run_tasks(*queue_.executor, slices.tasks(), [&](int task) {
    PassCursor cursor = slices.cursor();
    while (const std::optional<Slice> slice = slices.take(cursor)) {
      LinearCall dense = of_rows(call_, slice->first_row, slice->rows);
      groups.select(slice->group, dense.product.w, dense.product.bias);
      keep_channels(dense.product, slice->first_channel, slice->channels);
      Arena own({memory + task * bytes, bytes});
      run_linear(dense, first_choice(backend_.matmul_kernels(), dense.product, serial.target),
                 backend_, serial, own, /*execute=*/true);
    }
  });
}

}  // namespace tightbit::ops
