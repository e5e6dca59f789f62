// Multiplies rows by one panel of compact int16 weights, with the bits that plain int16 would give.
// Each tile of rows widens the weights in registers, in the pipes that its dot products leave idle.

constexpr int kGroupQuads = kGroupInputs / 8;

// Adds the products of `num_quads` quads to `out`.
template <class Dots, int kRows>
__attribute__((noinline)) void multiply_quads(float* out, Rows x, const uint8_t* quad,
                                              int num_quads, Prefetcher ahead) {
  for (; num_quads > 0; num_quads -= kGroupQuads, x.data += 1 + 4 * kGroupQuads) {
    Vec sums[kRows][kMatmulVecs];
    clear_tile(sums);
    const float* inputs = x.data + 1;
    const uint8_t* end = quad + std::min(num_quads, kGroupQuads) * kQuadBytes;
    for (; quad < end; quad += kQuadBytes, inputs += 4) {
      ahead.step();
      UNROLL
      for (int line = 0; line < 4; ++line) {
        Vec w[kMatmulVecs];
        UNROLL
        for (int v = 0; v < kMatmulVecs; ++v) w[v] = widen_vector(quad, line, v);
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec pair = splat(inputs[r * x.stride + line]);
          UNROLL
          for (int v = 0; v < kMatmulVecs; ++v) sums[r][v] = Dots::shorts(pair, w[v], sums[r][v]);
        }
      }
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNROLL
      for (int v = 0; v < kMatmulVecs; ++v) {
        float* total = out + r * kPanelWidth + v * kLanes;
        const Vec dots = __builtin_convertvector((Ints)sums[r][v], Vec);
        store(total, fma(dots, splat(x[r][0]), load(total)));
      }
    }
  }
}

template <class Dots>
void multiply_compact_panel(float* out, Rows x, int num_rows, const Matrix& matrix, int panel) {
  std::fill_n(out, num_rows * kPanelWidth, 0.f);
  const auto* scales =
      reinterpret_cast<const uint8_t*>(Panel<Format::kCompactInt16>::of(matrix, panel).weights);
  const Tiles<kMatmulRows> tiles(num_rows);
  const int num_quads = matrix.num_pairs() / 4;
  const std::span quads(scales + kLineBytes, num_quads * kQuadBytes);
  tiles.through(quads, num_quads, [&](int first, auto rows, Prefetcher ahead) {
    ahead.is_streamed &= tiles.count == 1;  // a panel that is read again must stay in the cache
    const Rows own{x[first], 0, x.stride};
    multiply_quads<Dots, rows.value>(out + first * kPanelWidth, own, quads.data(), num_quads,
                                     ahead);
  });
  for (int i = 0; i < num_rows * kPanelWidth; i += kLanes) {
    store(out + i, load(out + i) * load_bytes(scales + i % kPanelWidth * sizeof(float)));
  }
}
