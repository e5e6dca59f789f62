#include "prelude.h"

namespace tokenlift::portable {

constexpr int kLanes = 4;
constexpr int kMatmulRows = 4, kMatmulVecs = 2;
constexpr int kByteRows = 2, kCodeRows = 2;
constexpr int kAttentionRows = 4, kAttentionVecs = 2;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// A half's exponent and mantissa, moved into a float's fields, are its value times 2^-112.
INLINE float widen(uint16_t half) {
  const uint32_t fields = (half & 0x7fffu) << 13;
  const float size = fields >= 0x0f800000u ? std::bit_cast<float>(fields | 0x7f800000u)
                                           : std::bit_cast<float>(fields) * 0x1p112f;
  return half & 0x8000u ? -size : size;
}

// Rounds to the nearest half, ties to even. `x` is NaN or within the range of a half.
INLINE uint16_t narrow(float x) {
  if (std::isnan(x)) return 0x7e00;
  const float size = std::fabs(x);
  // Adding a number with 13 more bits before the point makes the hardware do the rounding.
  const uint32_t exponent = std::bit_cast<uint32_t>(std::max(size, 0x1p-14f)) & 0x7f800000u;
  const float shift = std::bit_cast<float>(exponent) * 0x1p13f;
  const uint32_t fields = std::bit_cast<uint32_t>((size + shift - shift) * 0x1p-112f);
  return static_cast<uint16_t>(fields >> 13 | (std::signbit(x) ? 0x8000u : 0u));
}

INLINE Vec load(const uint16_t* halves) {
  return Vec{widen(halves[0]), widen(halves[1]), widen(halves[2]), widen(halves[3])};
}
INLINE void store(uint16_t* halves, Vec v) {
  for (int lane = 0; lane < kLanes; ++lane) halves[lane] = narrow(v[lane]);
}
INLINE Ints load_signed(const int8_t* bytes) {
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}
// Each byte of `indices` picks one of the table's.
INLINE Ints look_up(const uint8_t (&table)[16], Ints indices) {
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof(Ints)>>(indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<Ints>(bytes);
}

struct PlainDots {
  static constexpr bool kKeepsBias = true;
  static INLINE Ints bytes(Ints sums, Ints weights, Ints inputs) {
    UNROLL
    for (int shift = 0; shift < 32; shift += 8) {
      sums += (weights >> shift & 0xff) * (((inputs >> shift & 0xff) ^ 0x80) - 0x80);
    }
    return sums;
  }
};

#include "../ops/all.h"

extern const Kernels kKernels = kernels_with<PlainDots>("portable");

}  // namespace tokenlift::portable
