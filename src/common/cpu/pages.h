#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace jaxgrad::cpu {

// XLA hands out large buffers fresh from the system, and faulting them in by small pages can take as long as the
// kernel that fills them. This is only advice, so its failure changes nothing.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (uintptr_t(data) + kHugePage - 1) & -kHugePage, end = (uintptr_t(data) + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxgrad::cpu
