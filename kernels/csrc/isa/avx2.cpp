#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace tokenlift::avx2 {

constexpr int kLanes = 8;
constexpr int kMatmulRows = 5, kMatmulVecs = 2;
constexpr int kByteRows = 4, kCodeRows = 5;
constexpr int kAttentionRows = 6, kAttentionVecs = 2;
// Without this, matmul on Zen 3 is up to 8% slower, depending on where the linker puts its loop.
#define UNROLL_DEPTH PRAGMA(GCC unroll 2)
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec load(const uint16_t* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}
INLINE void store(uint16_t* halves, Vec v) {
  const __m128i bits = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(halves), bits);
}
INLINE Ints load_signed(const int8_t* bytes) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
}
// Each byte of `indices` picks one of the table's.
INLINE Ints look_up(const uint8_t (&table)[16], Ints indices) {
  const __m128i own = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(own), (__m256i)indices);
}

// Pairs of products are summed in 16 bits, which holds them only once the weights are within 127.
struct PlainDots {
  static constexpr bool kKeepsBias = false;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    const __m256i w = (__m256i)weights ^ _mm256_set1_epi8(-128);
    const __m256i with_signs = _mm256_sign_epi8((__m256i)inputs, w);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), with_signs);
    return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
  // In assembly, or GCC takes all of a tile's products first, and spills its sums.
  static INLINE void byte_pairs(Ints (&sums)[2], const Ints (&codes)[2], Ints inputs, bool starts) {
    Ints first, second, products;
    if (starts) {
      asm("vpmaddubsw %2, %3, %0\n\tvpmaddubsw %2, %4, %1"
          : "=&x"(first), "=x"(second)
          : "x"(inputs), "x"(codes[0]), "x"(codes[1]));
    } else {
      first = sums[0], second = sums[1];
      asm("vpmaddubsw %2, %4, %3\n\tvpmaddubsw %2, %5, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
          : "+x"(first), "+x"(second), "+&x"(inputs), "=&x"(products)
          : "x"(codes[0]), "x"(codes[1]));
    }
    sums[0] = first;
    sums[1] = second;
  }
  static INLINE Ints sum_pairs(Ints sums) {
    return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
  }
  // In assembly for the same reason. Zen 3 runs this order 5% faster than each product with its
  // sum.
  static INLINE void row_of_shorts(Vec a, const Vec (&b)[2], Vec (&sums)[2]) {
    Vec first = sums[0], second = sums[1], products;
    asm("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
        : "+x"(first), "+x"(second), "+&x"(a), "=&x"(products)
        : "x"(b[0]), "x"(b[1]));
    sums[0] = first;
    sums[1] = second;
  }
};

// In assembly, so that no other code here is compiled for processors that have it.
struct VnniDots {
  static constexpr bool kKeepsBias = true;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
  }
  static INLINE Vec shorts(Vec a, Vec b, Vec sums) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
  }
};

#include "../ops/all.h"

extern const Kernels kKernels = kernels_with<PlainDots>("avx2");
extern const Kernels kWithVnni = kernels_with<VnniDots>("avx2+vnni");

}  // namespace tokenlift::avx2
END_TARGET
#endif
