// Vector arithmetic that is the same on every instruction set.

using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max(), kLargestHalf = 65504.f;
constexpr float kRoundsToInteger = 0x1.8p23f;  // adding it leaves an integer in the low bits

template <class V = Vec>
INLINE V load_bytes(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
INLINE Vec load(const float* from) { return load_bytes(from); }
INLINE Vec load(const int8_t* from) { return __builtin_convertvector(load_signed(from), Vec); }
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// Streamed lines pass the outer caches by. The address is an integer, because it may point past an
// array.
template <bool kIsStreamed>
INLINE void fetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kIsStreamed ? 0 : 2);
}

INLINE bool is_zen5_or_later() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && !__builtin_cpu_is("amdfam17h") &&
         !__builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

// Streaming makes a step of one row a tenth faster on Zen 5, and as much slower on Zen 4.
INLINE bool gains_by_streaming() { return is_zen5_or_later(); }

template <class V>
INLINE V max(V a, V b) {
  return a > b ? a : b;
}
// NaN stays NaN.
INLINE Vec clamp(Vec v, float low, float high) {
  v = max(splat(low), v);
  return splat(high) < v ? splat(high) : v;
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bytes<Ints>(kNumbers);
}

// Folds the lanes pairwise, always in the same order.
template <bool kMax, class V>
INLINE auto fold_lanes(V v) {
  using Lane = std::remove_cvref_t<decltype(v[0])>;
  typedef Lane Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  Quad q = quads[0];
  UNROLL
  for (int i = 1; i < kLanes / 4; ++i) q = kMax ? max(q, quads[i]) : q + quads[i];
  const Lane a = q[0], b = q[1], c = q[2], d = q[3];
  return kMax ? std::max(std::max(a, b), std::max(c, d)) : (a + b) + (c + d);
}
INLINE auto sum_of(auto v) { return fold_lanes<false>(v); }
INLINE auto max_of(auto v) { return fold_lanes<true>(v); }

// Each lane's sum begins at `start`.
INLINE float sum_of_squares(const float* values, int count, float start = 0) {
  Vec sums = splat(start);
  for (int i = 0; i < count; i += kLanes) sums = fma(load(values + i), load(values + i), sums);
  return sum_of(sums);
}

constexpr float kLn2High = 0.693359375f;  // few bits, so that its multiples are exact
constexpr float kLn2Low = -2.12194440e-4f;

// e^x for x up to 88. Zero below -80, which keeps slow subnormal numbers out of later products.
INLINE Vec exp(Vec x) {
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRoundsToInteger));
  const Vec twos = shifted - kRoundsToInteger;
  const Vec rest = fma(twos, splat(-kLn2Low), fma(twos, splat(-kLn2High), x));
  Vec series = splat(1.f / 720);
  UNROLL
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = fma(series, rest, splat(term));
  }
  const Vec scale = (Vec)(((Bits)shifted + 127) << 23);
  return x < -80.f ? Vec{} : series * scale;
}

INLINE Vec times_logistic(Vec factor, Vec x) {
  return factor / (1.f + exp(clamp(-x, -100.f, 80.f)));
}

// ln(x) for a positive normal x, as 2 atanh((m - 1) / (m + 1)) of a mantissa m near 1.
INLINE Vec log(Vec x) {
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // the constant is the root of a half
  const Vec mantissa = (Vec)((Bits)x - ((Bits)exponent << 23));
  const Vec ratio = (mantissa - 1.f) / (mantissa + 1.f), square = ratio * ratio;
  Vec series = splat(2.f / 9);
  UNROLL
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) {
    series = fma(series, square, splat(term));
  }
  return fma(__builtin_convertvector(exponent, Vec), splat(0.693147181f), series * ratio);
}

#ifndef UNROLL_DEPTH  // an instruction set with small tiles may unroll the loop below
#define UNROLL_DEPTH
#endif

// The inner loop of matmul and attention: sums[r][v] += x[r][k] * vectors(k)[v], k by k.
template <Vec (*kMultiplyAdd)(Vec, Vec, Vec) = fma, int kRows, int kVecs, class Vectors>
INLINE void accumulate(Vec (&sums)[kRows][kVecs], const float* x, std::ptrdiff_t stride, int depth,
                       const Vectors& vectors) {
  UNROLL_DEPTH
  for (int k = 0; k < depth; ++k) {
    Vec w[kVecs];
    vectors.get(k, w);
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(x[r * stride + k]);
      UNROLL
      for (int v = 0; v < kVecs; ++v) sums[r][v] = kMultiplyAdd(factor, w[v], sums[r][v]);
    }
  }
}

template <int kRows, int kVecs>
INLINE void load_tile(Vec (&tile)[kRows][kVecs], const float* from, std::ptrdiff_t stride) {
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNROLL
    for (int v = 0; v < kVecs; ++v) tile[r][v] = load(from + r * stride + v * kLanes);
  }
}

template <int kRows, int kVecs>
INLINE void store_tile(float* to, std::ptrdiff_t stride, const Vec (&tile)[kRows][kVecs]) {
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNROLL
    for (int v = 0; v < kVecs; ++v) store(to + r * stride + v * kLanes, tile[r][v]);
  }
}

template <int kRows, int kVecs>
INLINE void clear_tile(Vec (&tile)[kRows][kVecs]) {
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNROLL
    for (int v = 0; v < kVecs; ++v) tile[r][v] = Vec{};
  }
}

// Calls `body` with `count`, from 1 to kMax, as a compile-time constant.
template <int kMax, class Body>
INLINE void with_constant(int count, const Body& body) {
  if (count == kMax) {
    body(std::integral_constant<int, kMax>{});
  } else if constexpr (kMax > 1) {
    with_constant<kMax - 1>(count, body);
  }
}

// A task takes up to eight rows, and fewer where threads would otherwise have none.
template <class Body>
void for_each_row(Member& team, int num_rows, const Body& body) {
  const int rows_per_task = std::clamp(ceil_div(num_rows, team.team_size()), 1, 8);
  team.for_each(ceil_div(num_rows, rows_per_task), [&](int task) {
    const int end = std::min(num_rows, (task + 1) * rows_per_task);
    for (int row = task * rows_per_task; row < end; ++row) body(row);
  });
}
