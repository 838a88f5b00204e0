// Which instruction sets this processor has. The build defines HAS_<name> for each that it has compiled.
#include <vector>

#include "isa/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace draftwood {

extern const Kernels portable_kernels, avx2_kernels, avxvnni_kernels, avx512bw_kernels, avx512_kernels, amx_kernels,
    dotprod_kernels, i8mm_kernels;

#ifdef HAS_avx512
// Not every compiler's builtin knows the newer features.
struct ExtendedFeatures {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit ExtendedFeatures(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

static void detect_x86(std::vector<const Kernels*>& usable) {
  const bool avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni) usable.push_back(&avx512_kernels);
#ifdef HAS_amx
  // It has run only in software, so it is not the default.
  if (vnni && (ExtendedFeatures(0).edx >> 24 & 3) == 3) usable.push_back(&amx_kernels);
#endif
  if (avx512) usable.push_back(&avx512bw_kernels);
#ifdef HAS_avxvnni
  if (avx2 && ExtendedFeatures(1).eax >> 4 & 1) usable.push_back(&avxvnni_kernels);
#endif
  if (avx2) usable.push_back(&avx2_kernels);
}
#endif

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> usable;
#if defined(HAS_avx512)
  detect_x86(usable);
#elif defined(HAS_dotprod) && defined(__APPLE__)
  usable.push_back(&dotprod_kernels);
#elif defined(HAS_dotprod) && defined(__linux__)
  const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#ifdef HAS_i8mm
  constexpr unsigned long kI8mm = 1 << 13;  // older headers lack HWCAP2_I8MM
  if (dotprod && getauxval(AT_HWCAP2) & kI8mm) usable.push_back(&i8mm_kernels);
#endif
  if (dotprod) usable.push_back(&dotprod_kernels);
#endif
  usable.push_back(&portable_kernels);
  return usable;
}

Table<const Kernels*> usable_kernels() {
  static const std::vector<const Kernels*> usable = detect();
  return {usable.data(), usable.size()};
}

bool enable([[maybe_unused]] const Kernels& kernels) {
#if defined(HAS_amx) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (&kernels == &amx_kernels) return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return true;
}

}  // namespace draftwood
