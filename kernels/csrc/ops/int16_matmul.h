// Multiplies rows by one panel of int16 weights, plain or compact. The two give the same bits.
//
// Each group of a row's inputs is a scale and pairs of int16. A group's products are summed
// exactly, in integers.

// Adds a tile's integer sums to `out`. Each row of `x` points at its group's scale.
template <int kRows>
INLINE void add_group(float* out, const Vec (&sums)[kRows][kMatmulVecs], Rows x) {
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

// `scales` is the panel's first line.
INLINE void scale_columns(float* out, int num_rows, const char* scales) {
  for (int i = 0; i < num_rows * kPanelWidth; i += kLanes) {
    store(out + i, load(out + i) * load_bytes(scales + i % kPanelWidth * sizeof(float)));
  }
}

template <class Dots, int kRows>
INLINE void multiply_shorts(float* out, Rows x, Panel<Format::kInt16> panel) {
  constexpr int kLines = kGroupInputs / 2;
  Vec sums[kRows][kMatmulVecs];
  const char* scales = panel.weights;
  clear_tile(sums);
  store_tile(out, kPanelWidth, sums);
  panel.skip(1);
  for (int start = 0; start < x.width; start += 1 + kLines, panel.skip(kLines)) {
    clear_tile(sums);
    const int depth = std::min(kLines, x.width - start - 1);
    if constexpr (requires { &Dots::row_of_shorts; }) {
      UNROLL_DEPTH
      for (int k = 0; k < depth; ++k) {
        Vec w[kMatmulVecs];
        panel.get(k, w);
        UNROLL
        for (int r = 0; r < kRows; ++r) Dots::row_of_shorts(splat(x[r][start + 1 + k]), w, sums[r]);
      }
    } else {
      accumulate<Dots::shorts>(sums, x.data + start + 1, x.stride, depth, panel);
    }
    add_group(out, sums, {x.data + start, 0, x.stride});
  }
  scale_columns(out, kRows, scales);
}

constexpr int kGroupQuads = kGroupInputs / 8;

// Adds the products of `num_quads` compact quads to `out`. Each tile of rows widens the weights in
// registers, in the pipes that its dot products leave idle.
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
    add_group(out, sums, x);
  }
}

template <class Dots>
void multiply_compact_panel(float* out, Rows x, int num_rows, const Matrix& matrix, int panel) {
  std::fill_n(out, num_rows * kPanelWidth, 0.f);
  const char* scales = Panel<Format::kCompactInt16>::of(matrix, panel).weights;
  const Tiles<kMatmulRows> tiles(num_rows);
  const int num_quads = matrix.num_pairs() / 4;
  const std::span quads(reinterpret_cast<const uint8_t*>(scales) + kLineBytes,
                        num_quads * kQuadBytes);
  tiles.through(quads, num_quads, [&](int first, auto rows, Prefetcher ahead) {
    ahead.is_streamed &= tiles.count == 1;  // a panel that is read again must stay in the cache
    const Rows own{x[first], 0, x.stride};
    multiply_quads<Dots, rows.value>(out + first * kPanelWidth, own, quads.data(), num_quads,
                                     ahead);
  });
  scale_columns(out, num_rows, scales);
}
