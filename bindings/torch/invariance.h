// The switch behind `tb.batch_invariant`. Ops read it as they run, so it holds in compiled code
// too.
#pragma once

namespace tightbit::binding {

/// The calling thread's setting, or if it has none, the process's.
bool is_batch_invariant();

}  // namespace tightbit::binding
