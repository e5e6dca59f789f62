#if defined(__aarch64__)
#include <arm_neon.h>

#include "prelude.h"

namespace tokenlift::neon {

constexpr int kLanes = 4;
constexpr int kMatmulRows = 5, kMatmulVecs = 4;
constexpr int kByteRows = 3, kCodeRows = 4;
constexpr int kAttentionRows = 5, kAttentionVecs = 4;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

INLINE Vec splat(float x) { return vdupq_n_f32(x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec load(const uint16_t* halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}
INLINE void store(uint16_t* halves, Vec v) {
  vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}
INLINE Ints load_signed(const int8_t* bytes) {
  uint32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}
// Each byte of `indices` picks one of the table's.
INLINE Ints look_up(const uint8_t (&table)[16], Ints indices) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE int8x16_t without_bias(Ints weights) { return (int8x16_t)weights ^ vdupq_n_s8(-128); }

struct PlainDots {
  static constexpr bool kKeepsBias = false;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    const int8x16_t w = without_bias(weights), x = (int8x16_t)inputs;
    const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x)), high = vmull_high_s8(w, x);
    return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
  }
};

// In assembly, so that no other code here is compiled for processors that have it.
struct SdotDots {
  static constexpr bool kKeepsBias = false;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(without_bias(weights)), "w"(inputs));
    return sums;
  }
};

#include "../ops/all.h"

extern const Kernels kKernels = kernels_with<PlainDots>("neon");
extern const Kernels kWithSdot = kernels_with<SdotDots>("neon+dotprod");

}  // namespace tokenlift::neon
#endif
