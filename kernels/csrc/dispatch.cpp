#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace tokenlift {

// clang-format off
namespace avx512 { extern const Kernels kKernels, kWithVnni, kWithBFloat16; }
namespace avx2 { extern const Kernels kKernels, kWithVnni; }
namespace neon { extern const Kernels kKernels, kWithSdot; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // Older compilers can't ask for these by name.
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  const bool has_avx_vnni = features >> 4 & 1, has_bfloat16 = features >> 5 & 1;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (has_bfloat16) found.push_back(&avx512::kWithBFloat16);
      found.push_back(&avx512::kWithVnni);
    }
    found.push_back(&avx512::kKernels);
  }
  // Every processor with AVX2 and FMA has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni) found.push_back(&avx2::kWithVnni);
    found.push_back(&avx2::kKernels);
  }
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kWithSdot);
#elif defined(__ARM_FEATURE_DOTPROD)
  found.push_back(&neon::kWithSdot);
#endif
  found.push_back(&neon::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

}  // namespace tokenlift
