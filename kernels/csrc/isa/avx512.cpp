#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")
namespace tokenlift::avx512 {

constexpr int kLanes = 16;
constexpr int kMatmulRows = 12, kMatmulVecs = 2;
constexpr int kByteRows = 6, kCodeRows = 6;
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
INLINE Ints load_signed(const int8_t* bytes) {
  const __m128i own = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  return (Ints)_mm512_maskz_cvtepi8_epi32(kAllLanes, own);
}
// Each byte of `indices` picks one of the table's.
INLINE Ints look_up(const uint8_t (&table)[16], Ints indices) {
  const __m128i own = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Ints)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAllLanes, own), (__m512i)indices);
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
  // In assembly, or GCC takes all of a tile's products first, and spills its sums.
  static INLINE void byte_pairs(Ints (&sums)[2], const Ints (&codes)[2], Ints inputs, bool starts) {
    Ints first, second, products;
    if (starts) {
      asm("vpmaddubsw %2, %3, %0\n\tvpmaddubsw %2, %4, %1"
          : "=&v"(first), "=v"(second)
          : "v"(inputs), "v"(codes[0]), "v"(codes[1]));
    } else {
      first = sums[0], second = sums[1];
      asm("vpmaddubsw %2, %4, %3\n\tvpmaddubsw %2, %5, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
          : "+v"(first), "+v"(second), "+&v"(inputs), "=&v"(products)
          : "v"(codes[0]), "v"(codes[1]));
    }
    sums[0] = first;
    sums[1] = second;
  }
  static INLINE Ints sum_pairs(Ints sums) {
    return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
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
