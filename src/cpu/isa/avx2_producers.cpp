// The fused producers on AVX2.
#include "cpu/isa/avx2_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/producers.h"

namespace tightbit::cpu {
namespace {

struct Avx2 : Avx2Base {};

}  // namespace

constinit const ProducerKernels kAvx2Producers = make_producers<Avx2>();

}  // namespace tightbit::cpu
