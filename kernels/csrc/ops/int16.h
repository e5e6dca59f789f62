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
  const bool is_compact = out.format == Format::kCompactInt16;
  std::vector<uint32_t> rounded(depth), plain(is_compact ? depth * kPanelWidth : 0);
  team.for_each(ceil_div(out.num_columns(), kPanelWidth), [&](std::ptrdiff_t panel) {
    auto* to = static_cast<uint32_t*>(out.panels) + panel * out.num_lines() * kPanelWidth;
    pack_panel(is_compact ? plain.data() : to, depth, out, panel, [&](std::ptrdiff_t row) {
      std::copy_n(weights + row * out.num_inputs, out.num_inputs, padded.data());
      round_column(rounded.data(), padded.data(), 2 * out.num_pairs(), given);
      return rounded.data();
    });
    if (!is_compact) return;
    std::copy_n(plain.data(), kPanelWidth, to);  // the scales
    compact_lines(to + kPanelWidth, plain.data() + kPanelWidth, out.num_pairs());
  });
}
