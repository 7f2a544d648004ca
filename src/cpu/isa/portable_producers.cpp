// The fused producers on any processor.
#include "cpu/isa/portable_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/producers.h"

namespace tightbit::cpu {
namespace {

struct Portable : PortableBase {};

}  // namespace

constinit const ProducerKernels kPortableProducers = make_producers<Portable>();

}  // namespace tightbit::cpu
