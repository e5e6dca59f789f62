// bf16 weights as int16, in 12 bits each. A step of a few rows waits for memory, so it gains the
// quarter that is saved.
//
// A bf16 number has a sign and eight significant bits, and so has the int16 that it is rounded to.
// That is therefore a 9-bit mantissa at the top of 16 bits, shifted right by 0 to 7. Nothing is
// lost. A quad of lines is stored as three. Each 16-bit lane holds, from the top: its own weight's
// mantissa, four bits of the fourth line's weight, and its own weight's shift.

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using ShortBits = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr uint16_t kMantissaBits = 0xff80, kSpareBits = 0x78, kShiftBits = 7;

// A weight's mantissa and shift, with its spare bits clear.
INLINE ShortBits split_levels(Shorts levels) {
  const ShortBits sizes = levels < 0 ? -(ShortBits)levels : (ShortBits)levels;
  ShortBits shifts = {};
  UNROLL
  for (uint16_t bound = 1 << 8; bound < 1 << 15; bound *= 2) shifts -= (ShortBits)(sizes < bound);
  return ((ShortBits)levels << shifts & kMantissaBits) | shifts;
}

// `num_lines` counts those of plain int16, which `from` has.
INLINE void compact_lines(uint32_t* to, const uint32_t* from, int num_lines) {
  for (int line = 0; line < num_lines; line += 4, from += 4 * kPanelWidth, to += 3 * kPanelWidth) {
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const auto split = [&](int i) {
        return split_levels(load_bytes<Shorts>(from + i * kPanelWidth + column));
      };
      const ShortBits last = split(3);
      const ShortBits spares[] = {last >> 9, last >> 5, (last >> 1 & 0x40) | (last << 3 & 0x38)};
      for (int i = 0; i < 3; ++i) {
        const ShortBits lanes = split(i) | (spares[i] & kSpareBits);
        std::memcpy(to + i * kPanelWidth + column, &lanes, sizeof lanes);
      }
    }
  }
}

// One of a quad's four lines as int16, where `stored(i)` gives the lanes of the three stored ones.
// The lanes may be vectors, or single numbers.
template <class Signed>
INLINE Signed widen_line(int line, const auto& stored) {
  auto mantissas = stored(std::min(line, 2)), shifts = mantissas;
  if (line == 3) {
    mantissas = (stored(0) << 9 & 0xf000) | (stored(1) << 5 & 0x0f00) | (stored(2) << 1 & 0x80);
    shifts >>= 3;
  }
  return (Signed)(mantissas & kMantissaBits) >> (Signed)(shifts & kShiftBits);
}

// The weight of one input, in a column whose stored words are `word(line)`.
INLINE int16_t compact_level(const auto& word, int input) {
  return widen_line<int16_t>(input / 2 % 4, [&](int i) {
    return static_cast<uint16_t>(word(input / 8 * 3 + i) >> input % 2 * 16);
  });
}

constexpr int kQuadBytes = 3 * kLineBytes;

// Vector `v` of one of a quad's four lines, as int16.
INLINE Vec widen_vector(const uint8_t* quad, int line, int v) {
  return (Vec)widen_line<Shorts>(line, [&](int i) __attribute__((always_inline)) {
    return load_bytes<ShortBits>(quad + i * kLineBytes + v * sizeof(Vec));
  });
}
