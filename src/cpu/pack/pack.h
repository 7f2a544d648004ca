// Moving and adding up codes. Rows that are not contiguous go to the reference.
#pragma once

#include "backend/backend.h"

namespace tightbit::cpu {

void copy(const View& from, const MutableView& to, const Queue& queue);
void sum_rows(const View& codes, int32_t* sums, const Queue& queue);
void pack_codes(const Reorder& job, const Queue& queue);
void unpack_codes(const Reorder& job, const Queue& queue);

}  // namespace tightbit::cpu
