// The table is keyed by text, so it can be filled before any device has been started. Writing that
// text is too slow for every call: see choice_cache.h.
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

// The text below is stored in tuning files: a change to it orphans their entries.

/// Zero for an axis that has a single block.
int64_t divided(int64_t extent) { return extent == ScaleTable::kUndivided ? 0 : extent; }

std::string describe(const Operand& operand, int64_t block_rows) {
  if (!operand.is_quantized()) return join(operand.dtype);
  std::string text(formats()[operand.format].name);
  const ScaleTable& scale = operand.block_scale;
  if (scale.varies_along_rows()) text += join(' ', block_rows, 'x', scale.block_columns);
  return operand.zero_point.present() ? text + " with zero points" : text;
}

std::string describe(const Matmul& product, const MatmulKernel& untuned, const Target& target) {
  // Such a kernel has other work to divide than one that is given codes.
  const bool quantizes_x =
      untuned.quantizes_activations != nullptr && product.quantization.is_pending &&
      untuned.quantizes_activations(product, untuned.choose(product, target), target);
  const Operand& w = product.w;
  const bool rounds_weight =
      product.may_round_weight && w.is<Nvfp4>() && w.order.fragments == Fragments::w4a8_e2m1;
  const std::string layout = product.weight_is_packed
                                 ? join("packed ", w.order.panel_rows, 'x', w.order.run_bytes)
                                 : "unpacked";
  return join(describe(product.x, 1), product.may_round_activations ? " or rounded" : "",
              quantizes_x ? " from floats by " : " by ",
              describe(w, divided(w.block_scale.block_rows)), rounds_weight ? " rounded" : "",
              " to ", product.out.dtype, ", ", layout, ", N=", product.n, " K=", product.k,
              ", in place of ", untuned.name);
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

}  // namespace

TuningSlot ops::tuning_slot(const Matmul& product, const MatmulKernel& untuned,
                            const Backend& backend, const Queue& queue) {
  const bool is_cpu = queue.device.kind == Device::Kind::cpu;
  return {.device = join(table().device_name(backend, queue.device.index), ", ",
                         backend.architectures()[queue.target.architecture].name,
                         is_cpu ? ", threads=" : ", multiprocessors=", queue.target.processors),
          .product = describe(product, untuned, queue.target),
          .bucket = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(product.m)))};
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
