// Rounds 16-bit weights to int16 while they are packed.

// Writes a scale and then `count` weights as int16. The scale is a power of two, so most bf16
// weights stay exact. It is NaN if a weight isn't finite.
INLINE void round_column(uint32_t* to, const uint16_t* from, int count, Format given) {
  const auto wide = [&](int i) {
    if (given == Format::kFloat16) return load(from + i);
    return (Vec)(__builtin_convertvector(load_bytes<Halves>(from + i), Bits) << 16);
  };
  float least = 1e-30f, zero = 0;
  for (int first = 0; first < count; first += kGroupInputs) {
    Vec squares = {}, peaks = {};
    for (int i = first; i < std::min(count, first + kGroupInputs); i += kLanes) {
      const Vec own = wide(i);
      squares = fma(own, own, squares);
      peaks = max(peaks, max(own, -own));
    }
    const float by_norm = std::sqrt(sum_of(squares)) / kMaxWeightNorm;
    least = std::max({least, by_norm, max_of(peaks) / INT16_MAX});
    zero += by_norm * 0;
  }
  const float scale = std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7fffff) & ~0x7fffff);
  to[0] = std::bit_cast<uint32_t>(scale + zero);
  for (int i = 0; i < count; i += kLanes) {
    const Vec shifted = fma(wide(i), splat(1 / scale), splat(kRoundsToInteger));
    const Halves levels = __builtin_convertvector((Bits)shifted, Halves);
    std::memcpy(to + 1 + i / 2, &levels, sizeof levels);
  }
}

void pack_int16(Member& team, const Matrix& out, Format given, const uint16_t* weights) {
  const int depth = 1 + out.num_pairs();
  std::vector<uint16_t> padded(2 * out.num_pairs());
  std::vector<uint32_t> rounded(depth), plain(depth * kPanelWidth);
  team.for_each(ceil_div(out.num_columns(), kPanelWidth), [&](std::ptrdiff_t panel) {
    pack_panel(plain.data(), depth, out, panel, [&](std::ptrdiff_t row) {
      std::copy_n(weights + row * out.num_inputs, out.num_inputs, padded.data());
      round_column(rounded.data(), padded.data(), 2 * out.num_pairs(), given);
      return rounded.data();
    });
    uint8_t* to = static_cast<uint8_t*>(out.panels) + panel * out.num_lines() * kLineBytes;
    const auto* from = reinterpret_cast<const uint8_t*>(plain.data());
    const bool is_compact = out.format == Format::kCompactInt16;
    std::copy_n(from, (is_compact ? 1 : depth) * kLineBytes, to);
    if (is_compact) compact_lines(to + kLineBytes, from + kLineBytes, out.num_pairs());
  });
}
