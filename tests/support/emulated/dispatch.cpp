// In place of csrc/isa/dispatch.cpp.
#include "isa/kernels.h"

namespace draftwood {

extern const Kernels avx512bw_kernels, amx_kernels;

Table<const Kernels*> usable_kernels() {
  static const Kernels* const usable[] = {&avx512bw_kernels, &amx_kernels};
  return {usable, 2};
}

bool enable(const Kernels&) { return true; }

}  // namespace draftwood
