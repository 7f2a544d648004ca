// The fused producers on both AVX-512 levels.
#include "cpu/isa/avx512_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/producers.h"

namespace tightbit::cpu {
namespace {

struct Avx512Vnni : Avx512Base {};

}  // namespace

constinit const ProducerKernels kAvx512VnniProducers = make_producers<Avx512Vnni>();

}  // namespace tightbit::cpu
