#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")
namespace tokenlift::avx512 {

constexpr int kLanes = 16;
constexpr int kMatmulRows = 12, kMatmulVecs = 2;
constexpr int kByteRows = 6;
constexpr int kAttentionRows = 6, kAttentionVecs = 4;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

// The masked conversions compile to the plain ones, whose headers trip GCC 12's warnings.
constexpr __mmask16 kAllLanes = 0xffff;

INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec load(const uint16_t* halves) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves));
  return _mm512_maskz_cvtph_ps(kAllLanes, bits);
}
INLINE void store(uint16_t* halves, Vec v) {
  const __m256i bits = _mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(halves), bits);
}

// Pairs of products are summed in 16 bits, which holds them only once the weights are within 127.
struct PlainDots {
  static constexpr bool kKeepsBias = false;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    const __m512i w = (__m512i)weights ^ _mm512_set1_epi8(-128), x = (__m512i)inputs;
    const __m512i with_signs = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), with_signs);
    return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
  }
};

// In assembly, so that no other code here is compiled for processors that have these.
struct VnniDots {
  static constexpr bool kKeepsBias = true;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
  static INLINE Vec shorts(Vec a, Vec b, Vec sums) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

struct BFloat16Dots : VnniDots {
  static INLINE Vec pairs(Vec a, Vec b, Vec sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

#include "../ops/all.h"

extern const Kernels kKernels = kernels_with<PlainDots>("avx512");
extern const Kernels kWithVnni = kernels_with<VnniDots>("avx512+vnni");
extern const Kernels kWithBFloat16 = kernels_with<BFloat16Dots>("avx512+vnni+bf16");

}  // namespace tokenlift::avx512
END_TARGET
#endif
