#include "invariance.h"

#include <atomic>
#include <optional>
#include <utility>

#include "call.h"

namespace tightbit::binding {
namespace {

std::atomic<bool> of_process = false;
thread_local std::optional<bool> of_thread;

void set_for_process(bool enabled) { of_process = enabled; }
std::optional<bool> exchange_for_thread(std::optional<bool> enabled) {
  return std::exchange(of_thread, enabled);
}

}  // namespace

bool is_batch_invariant() { return of_thread.value_or(of_process); }

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("_is_batch_invariant", boxed<&is_batch_invariant>);
  m.impl("_set_process_invariance", boxed<&set_for_process>);
  m.impl("_exchange_thread_invariance", boxed<&exchange_for_thread>);
}

}  // namespace tightbit::binding
