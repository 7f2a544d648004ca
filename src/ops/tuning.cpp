// The table is keyed by text, so it can be filled before any device has been started. Writing that
// text is too slow for every call: see choice_memory.h.
#include "ops/tuning.h"

#include <pthread.h>

#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "base/check.h"
#include "ops/config_text.h"

namespace tightbit {
namespace {

using detail::TuningSlot;
using ops::Choice;

struct OperandKey {
  int format = Operand::kFloats;
  DType dtype = DType::float32;
  /// The columns that share a scale, or zero if the scales do not change along K.
  int64_t block_columns = 0;
  bool has_zero_points = false;
};

/// A slot, in numbers.
struct Key {
  int64_t n = 0;
  int64_t k = 0;
  int64_t bucket = 0;
  OperandKey x;
  OperandKey w;
  /// The rows of the weight that share a block scale, or zero if there are none or all do.
  int64_t block_rows = 0;
  /// The packed order, or zeros for the standard layout.
  int panel_rows = 0;
  int run_bytes = 0;
  bool rounds_weight = false;
  DType out = DType::float32;
  Device::Kind kind = Device::Kind::cpu;
  int index = 0;
  int level = 0;
  int processors = 0;
  const MatmulKernel* untuned = nullptr;
};

int64_t divided(int64_t extent) { return extent == ScaleTable::kUndivided ? 0 : extent; }

OperandKey key_of(const Operand& operand) {
  return {operand.format, operand.dtype, divided(operand.block_scale.block_columns),
          operand.zero_point.present()};
}

Key key_of(const Matmul& product, const MatmulKernel& untuned, const Queue& queue) {
  const bool packed = product.weight_is_packed;
  return {.n = product.n,
          .k = product.k,
          .bucket = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(product.m))),
          .x = key_of(product.x),
          .w = key_of(product.w),
          .block_rows = divided(product.w.block_scale.block_rows),
          .panel_rows = packed ? product.w.order.panel_rows : 0,
          .run_bytes = packed ? product.w.order.run_bytes : 0,
          .rounds_weight = product.may_round_weight && product.w.is<Nvfp4>() &&
                           product.w.order.fragments == Fragments::e2m1_quads,
          .out = product.out.dtype,
          .kind = queue.device.kind,
          .index = queue.device.index,
          .level = queue.target.level,
          .processors = queue.target.processors,
          .untuned = &untuned};
}

std::string describe(const OperandKey& operand, int64_t block_rows) {
  if (operand.format == Operand::kFloats) return join(operand.dtype);
  std::string text(formats()[operand.format].name);
  if (operand.block_columns != 0) text += join(' ', block_rows, 'x', operand.block_columns);
  return operand.has_zero_points ? text + " with zero points" : text;
}

std::string describe_product(const Key& key) {
  const std::string layout =
      key.panel_rows == 0 ? "unpacked" : join("packed ", key.panel_rows, 'x', key.run_bytes);
  return join(describe(key.x, 1), " by ", describe(key.w, key.block_rows),
              key.rounds_weight ? " rounded" : "", " to ", key.out, ", ", layout, ", N=", key.n,
              " K=", key.k, ", in place of ", key.untuned->name);
}

class Table {
 public:
  struct Entry {
    std::string kernel;
    MatmulConfig config;
  };

  [[nodiscard]] uint64_t edition() const { return edition_.load(std::memory_order_acquire); }

  void set(const TuningSlot& slot, const std::optional<Entry>& entry) {
    const std::scoped_lock lock(mutex_);
    entries_.erase(name_of(slot));
    if (entry) entries_.emplace(name_of(slot), *entry);
    publish();
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    entries_.clear();
    publish();
  }

  [[nodiscard]] bool empty() {
    const std::scoped_lock lock(mutex_);
    return entries_.empty();
  }

  std::optional<Entry> find(const TuningSlot& slot) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(name_of(slot));
    return found == entries_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Kept, because a GPU's driver is slow to give it.
  std::string device_name(const Backend& backend, int index) {
    const std::scoped_lock lock(mutex_);
    std::string& name = device_names_[{&backend, index}];
    if (name.empty()) name = backend.device_name(index);
    return name;
  }

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  using Name = std::tuple<std::string, std::string, int64_t>;

  static Name name_of(const TuningSlot& slot) { return {slot.device, slot.product, slot.bucket}; }

  void publish() { edition_.fetch_add(1, std::memory_order_release); }

  std::mutex mutex_;
  std::map<Name, Entry> entries_;
  std::map<std::pair<const Backend*, int>, std::string> device_names_;
  std::atomic<uint64_t> edition_ = 0;
};

/// Never destroyed, since other threads may still multiply while the process exits.
Table& table() {
  static auto* const instance = [] {
    // A child has none of the other threads, so none of them may hold the lock at a fork.
    const auto unlock = [] { table().unlock(); };
    pthread_atfork([] { table().lock(); }, unlock, unlock);
    return new Table;
  }();
  return *instance;
}

TuningSlot slot_of(const Key& key, const Backend& backend) {
  return {.device = join(
              table().device_name(backend, key.index), ", ", backend.target_names()[key.level],
              key.kind == Device::Kind::cpu ? ", threads=" : ", multiprocessors=", key.processors),
          .product = describe_product(key),
          .bucket = key.bucket};
}

}  // namespace

TuningSlot ops::tuning_slot(const Matmul& product, const MatmulKernel& untuned,
                            const Backend& backend, const Queue& queue) {
  return slot_of(key_of(product, untuned, queue), backend);
}

std::optional<Choice> ops::find_tuning(const Matmul& product, const MatmulKernel& untuned,
                                       const Backend& backend, const Queue& queue) {
  if (table().empty()) return std::nullopt;
  const std::optional<Table::Entry> entry =
      table().find(tuning_slot(product, untuned, backend, queue));
  if (!entry) return std::nullopt;
  for (const MatmulKernel* kernel : backend.matmul_kernels()) {
    if (entry->kernel == kernel->name) return Choice{kernel, entry->config};
  }
  return std::nullopt;
}

uint64_t ops::tuning_edition() { return table().edition(); }

void detail::set_tuning(const TuningSlot& slot, const std::string& kernel,
                        const std::string& configuration) {
  const std::optional<MatmulConfig> config = ops::parse_config(configuration);
  table().set(slot, config && !kernel.empty() ? std::optional(Table::Entry{kernel, *config})
                                              : std::nullopt);
}

void detail::clear_tuning() { table().clear(); }

}  // namespace tightbit
