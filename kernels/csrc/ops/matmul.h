// Linear layers over packed weights, with the residual sum or the gated activation fused in.

template <class Dots>
constexpr bool kHasPairs = requires { &Dots::pairs; };
template <class Dots>
constexpr bool kHasShorts = requires { &Dots::shorts; } || requires { &Dots::row_of_shorts; };
// Only AVX-512 shifts each 16-bit lane by a count of its own, which compact int16 needs.
template <class Dots, Format kFormat>
constexpr bool kMultiplies =
    (kFormat != Format::kBFloat16Pairs || kHasPairs<Dots>) &&
    (kFormat != Format::kInt16 || kHasShorts<Dots>) &&
    (kFormat != Format::kCompactInt16 || (kHasShorts<Dots> && kLanes == 16));

constexpr int kMaxStreamedRows = 4;

struct Floats {};  // in place of the dot products, for the formats that need none

template <class Dots, int kRows, Format kFormat>
__attribute__((noinline)) void multiply_tile(float* out, Rows x, Panel<kFormat> panel) {
  if constexpr (kRows > kMaxStreamedRows) panel.is_streamed = false;  // so its loop has no branch
  if constexpr (kFormat == Format::kInt16) {
    multiply_shorts<Dots, kRows>(out, x, panel);
  } else {
    Vec sums[kRows][kMatmulVecs];
    clear_tile(sums);
    if constexpr (kFormat == Format::kBFloat16Pairs) {
      accumulate<Dots::pairs>(sums, x.data, x.stride, x.width, panel);
    } else {
      accumulate(sums, x.data, x.stride, x.width, panel);
    }
    store_tile(out, kPanelWidth, sums);
  }
}

// Multiplies a block of rows by one panel, in tiles of nearly equal height. Memory is read while
// the arithmetic runs: several tiles fetch a share of the next panel each, and a lone tile fetches
// a little ahead of itself.
template <class Dots, Format kFormat>
void multiply_panel(float* out, Rows x, int num_rows, const Matrix& matrix, int index) {
  auto panel = Panel<kFormat>::of(matrix, index);
  const int num_tiles = ceil_div(num_rows, kMatmulRows);
  const uintptr_t panel_bytes = static_cast<uintptr_t>(matrix.num_lines()) * panel.kBytesPerLine;
  panel.upcoming = reinterpret_cast<uintptr_t>(panel.weights);
  panel.upcoming += num_tiles == 1 ? kLookaheadBytes : panel_bytes;
  panel.upcoming_stride = ceil_div(panel.kBytesPerLine, num_tiles);
  panel.is_streamed = num_rows <= kMaxStreamedRows && gains_by_streaming();
  for (int tile = 0; tile < num_tiles; ++tile) {
    const int first = num_rows * tile / num_tiles, end = num_rows * (tile + 1) / num_tiles;
    with_constant<kMatmulRows>(end - first, [&](auto rows) {
      multiply_tile<Dots, rows.value>(out + first * kPanelWidth, {x[first], x.width, x.stride},
                                      panel);
    });
    panel.upcoming += panel_bytes / num_tiles;
  }
}

INLINE Vec silu(Vec x) { return times_logistic(x, x); }

// Its form with tanh, which is 2 logistic(2 x) - 1.
INLINE Vec gelu(Vec x) { return times_logistic(x, x * (1.59576912f + 0.0713548163f * x * x)); }

// `first` is the index of the panel's first output.
INLINE void gate(float* out, const float* sums, const Matrix& matrix, int first) {
  const auto [limit, slope] = matrix.clamp;
  for (int i = 0; i < kPanelWidth / 2; i += kLanes) {
    Vec gates = load(sums + 2 * i), values = load(sums + 2 * i + kLanes);
    if (matrix.bias) {
      gates += load(matrix.bias + first + i);
      values += load(matrix.bias + matrix.num_outputs + first + i);
    }
    if (limit) {
      gates = clamp(gates, -kInfinity, limit);
      gates = times_logistic(gates, slope * gates);
      values = clamp(values, -limit, limit) + 1.f;
    } else {
      gates = matrix.gelu ? gelu(gates) : silu(gates);
    }
    store(out + first + i, gates * values);
  }
}

// Cuts rows into blocks of whole tiles. A block stays in the second-level cache while the panels
// pass by.
struct Blocking {
  static constexpr int kBytes = 400 << 10, kMinTiles = 4, kMaxTiles = 16;

  int num_rows, num_tiles, num_blocks;

  Blocking(int count, int width) : num_rows(count), num_tiles(ceil_div(count, kMatmulRows)) {
    const int most_tiles = std::clamp(kBytes / (4 * width * kMatmulRows), kMinTiles, kMaxTiles);
    num_blocks = ceil_div(num_tiles, most_tiles);
  }
  int first_row(int block) const {
    return std::min(num_rows, num_tiles * block / num_blocks * kMatmulRows);
  }
};

// One task of a linear layer: the rows from `first` to `end`, by one panel.
template <class Dots>
void multiply_block(Rows out, Rows x, int first, int end, const Matrix& matrix, int panel,
                    bool add_to_out, Commit& commit) {
  alignas(64) float block_sums[Blocking::kMaxTiles * kMatmulRows * kPanelWidth];
  const int column = panel * (matrix.gated ? kPanelWidth / 2 : kPanelWidth);
  for (int row = first; row < end; ++row) __builtin_prefetch(out[row] + column, 0, 2);
  const Rows own{x[first], x.width, x.stride};
  if (matrix.has_codes()) {
    multiply_coded_panel<Dots>(block_sums, own, end - first, matrix, panel);
  } else {
    with_format(matrix.format, [&](auto format) {
      if constexpr (format.value == Format::kInt8) {
        multiply_int8_panel<Dots>(block_sums, own, end - first, matrix, panel);
      } else if constexpr (!kMultiplies<Dots, format.value>) {
        return;  // no such matrix is packed for this processor
      } else if constexpr (format.value == Format::kCompactInt16) {
        multiply_compact_panel<Dots>(block_sums, own, end - first, matrix, panel);
      } else {
        using Used = std::conditional_t<has_quantized_inputs(format.value), Dots, Floats>;
        multiply_panel<Used, format.value>(block_sums, own, end - first, matrix, panel);
      }
    });
  }
  if (!commit()) return;
  for (int row = first; row < end; ++row) {
    const float* sums = block_sums + (row - first) * kPanelWidth;
    if (matrix.gated) {
      gate(out[row], sums, matrix, column);
      continue;
    }
    float* to = out[row] + column;
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      Vec values = load(sums + i);
      if (matrix.bias) values += load(matrix.bias + column + i);
      if (matrix.gelu) values = gelu(values);
      store(to + i, add_to_out ? load(to + i) + values : values);
    }
  }
}

template <class Dots>
void linear(Member& team, int num_rows, Rows out, Rows x, Rows scratch, const Matrix& matrix,
            bool add_to_out) {
  if (has_quantized_inputs(matrix.format))
    x = quantize_rows<Dots>(team, num_rows, scratch, x, matrix);
  const Blocking blocking(num_rows, x.width);
  const int num_panels = ceil_div(matrix.num_columns(), kPanelWidth);
  team.for_each_repeatable(blocking.num_blocks * num_panels, [&](int task, Commit& commit) {
    const int block = task / num_panels;
    multiply_block<Dots>(out, x, blocking.first_row(block), blocking.first_row(block + 1), matrix,
                         task % num_panels, add_to_out, commit);
  });
}
