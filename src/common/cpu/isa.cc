#include "common/cpu/isa.h"

#include <cstdlib>
#include <string_view>

namespace jaxgrad::cpu {
namespace {

Isa supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return wide ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

}  // namespace

const char* isa_name(Isa isa) { return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline"; }

Isa best_isa() {
  static const Isa best = [] {
    const char* cap = std::getenv("JAXGRAD_CPU_ISA");
    for (Isa isa : {Isa::kBaseline, Isa::kAvx2}) {
      if (cap && isa < supported() && std::string_view(cap) == isa_name(isa)) return isa;
    }
    return supported();
  }();
  return best;
}

}  // namespace jaxgrad::cpu
