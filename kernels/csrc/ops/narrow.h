// Rounds activations to what a dot-product instruction takes: bytes, or pairs of bf16.

// A run of one row's inputs, as bytes with a scale of their own. A few inputs are hundreds of times
// larger than the rest, so one scale for a whole row would lose the others.
struct ByteBlock {
  int32_t words[kBlockInputs / 4];
  float scale;     // NaN if an input isn't finite
  int32_t offset;  // takes out what the 128 in each stored weight adds to a sum
};
static_assert(sizeof(ByteBlock) == 4 * kBlockWords);

INLINE void round_to_bytes(float* to, const float* from) {
  constexpr float kRound = 0x1.8p23f;
  Vec peaks = splat(1e-30f), zeros = {}, sums = {};
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    peaks = max((Vec)((Bits)load(from + i) & 0x7fffffffu), peaks);
    zeros += load(from + i) * 0.f;
  }
  const float peak = max_of(peaks), factor = 127 / peak;
  uint32_t levels[kBlockInputs];
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec scaled = load(from + i) * factor;
    const Vec shifted = (scaled == scaled ? scaled : Vec{}) + kRound;
    std::memcpy(levels + i, &shifted, sizeof shifted);
    sums += shifted - kRound;
  }
  // GCC vectorizes this loop, and not a conversion of vectors.
  for (int i = 0; i < kBlockInputs; ++i) reinterpret_cast<unsigned char*>(to)[i] = levels[i];
  const int32_t offset = -128 * static_cast<int32_t>(sum_of(sums));
  to[offsetof(ByteBlock, scale) / 4] = peak / 127 + sum_of(zeros);
  std::memcpy(to + offsetof(ByteBlock, offset) / 4, &offset, sizeof offset);
}

INLINE void round_to_pairs(float* to, const float* from) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec values = load(from + i);
    const Bits bits = (Bits)values, nearest = bits + 0x7fff + (bits >> 16 & 1);
    const Halves halves =
        __builtin_convertvector((values == values ? nearest : bits) >> 16, Halves);
    std::memcpy(to + i / 2, &halves, sizeof halves);
  }
}

void narrow_inputs(Member& team, int num_rows, Rows out, Rows x, Format format) {
  for_each_row(team, num_rows, [&](int row) {
    for (int first = 0; first < x.width; first += kBlockInputs) {
      const float* from = x[row] + first;
      float padded[kBlockInputs];
      if (x.width - first < kBlockInputs) {
        std::fill(std::copy(from, from + x.width - first, padded), padded + kBlockInputs, 0.f);
        from = padded;
      }
      if (format == Format::kInt8) {
        round_to_bytes(out[row] + first / kBlockInputs * kBlockWords, from);
      } else {
        round_to_pairs(out[row] + first / 2, from);
      }
    }
  });
}
