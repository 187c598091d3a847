// CPU kernels are compiled once for each instruction set, and picked at run time.
#pragma once

#include <type_traits>

namespace jaxgrad::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// The widest that this processor has, capped by the environment variable JAXGRAD_CPU_ISA.
Isa best_isa();
const char* isa_name(Isa isa);

constexpr int vector_bytes(Isa isa) { return 16 << int(isa); }

// Calls f with best_isa() as a compile-time constant.
template <class F>
auto with_isa(F&& f) {
#ifdef __x86_64__
  if (best_isa() == Isa::kAvx512) return f(std::integral_constant<Isa, Isa::kAvx512>{});
  if (best_isa() == Isa::kAvx2) return f(std::integral_constant<Isa, Isa::kAvx2>{});
#endif
  return f(std::integral_constant<Isa, Isa::kBaseline>{});
}

}  // namespace jaxgrad::cpu
