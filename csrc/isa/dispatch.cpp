// Which instruction sets this processor has. The build defines HAS_<name> for each that it has compiled.
#include <vector>

#include "isa/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace draftwood {

extern const Kernels portable_kernels, avx2_kernels, avxvnni_kernels, avx512bw_kernels, avx512_kernels, dotprod_kernels;

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> usable;
#ifdef HAS_avx512
  const bool avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512_kernels);
  if (avx512) usable.push_back(&avx512bw_kernels);
#ifdef HAS_avxvnni
  unsigned features = 0, unused;  // not every compiler's builtin knows this one
  if (avx2 && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1) {
    usable.push_back(&avxvnni_kernels);
  }
#endif
  if (avx2) usable.push_back(&avx2_kernels);
#endif
#if defined(HAS_dotprod) && defined(__APPLE__)
  usable.push_back(&dotprod_kernels);
#elif defined(HAS_dotprod) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&dotprod_kernels);
#endif
  usable.push_back(&portable_kernels);
  return usable;
}

Table<const Kernels*> usable_kernels() {
  static const std::vector<const Kernels*> usable = detect();
  return {usable.data(), usable.size()};
}

}  // namespace draftwood
