// tightbit: quantize, dequantize and multiply low-precision matrices on NVIDIA GPUs and CPUs.
// This header is the whole public API. Nothing under tightbit/detail/ is part of it.
// An output must not overlap an input, except where a header says that it may.
#pragma once

#include "tightbit/context.h"
#include "tightbit/decoder.h"
#include "tightbit/error.h"
#include "tightbit/experts.h"
#include "tightbit/format.h"
#include "tightbit/linear.h"
#include "tightbit/pack.h"
#include "tightbit/producers.h"
#include "tightbit/quantize.h"
#include "tightbit/version.h"
#include "tightbit/view.h"
