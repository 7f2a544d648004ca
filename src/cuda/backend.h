#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

/// Asking for it does not start the CUDA driver.
const Backend& backend();

struct Generation {
  /// As 89 for 8.9.
  int capability;
  /// The most that one CTA may have.
  int shared_bytes;
};

Features features_of(const Generation& gpu);

}  // namespace tightbit::cuda
