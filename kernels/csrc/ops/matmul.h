// Linear layers over packed weights, with the residual sum or the gated activation fused in.

constexpr int kPanelWidth = kMatmulVecs * kLanes;

// Where a column sits among a panel's weights for one input. A 32-bit word holds the same lane of
// two bf16 vectors, so that a shift and a mask widen both.
INLINE int slot_in_panel(Format format, int column) {
  if (format != Format::kBFloat16) return column;
  const int vec = column / kLanes, lane = column % kLanes;
  return vec / 2 * 2 * kLanes + 2 * lane + vec % 2;
}

template <class Word>
void pack_panel(const Matrix& out, const Word* weights, int panel) {
  const std::ptrdiff_t depth = out.num_inputs;
  Word* packed = static_cast<Word*>(out.panels) + panel * depth * kPanelWidth;
  for (int i = 0; i < kPanelWidth; ++i) {
    const int column = panel * kPanelWidth + i, vec = column / kLanes;
    const int output = out.gated ? vec / 2 * kLanes + column % kLanes : column;
    const int source = out.gated && vec % 2 ? out.num_outputs + output : output;
    Word* to = packed + slot_in_panel(out.format, i);
    for (std::ptrdiff_t k = 0; k < depth; ++k) {
      to[k * kPanelWidth] = output < out.num_outputs ? weights[source * depth + k] : 0;
    }
  }
}

void pack(Member& team, const Matrix& out, const void* weights) {
  team.for_each(ceil_div(out.num_columns(), kPanelWidth), [&](int panel) {
    if (out.format == Format::kFloat32) {
      pack_panel(out, static_cast<const float*>(weights), panel);
    } else {
      pack_panel(out, static_cast<const uint16_t*>(weights), panel);
    }
  });
}

template <Format kFormat>
struct Panel {
  static constexpr int kBytesPerInput = kPanelWidth * bytes_of(kFormat);

  const char* weights;
  // Weights that will be needed soon. An integer, because it may point past the matrix.
  uintptr_t upcoming = 0;
  int upcoming_stride = 0;

  static Panel of(const Matrix& matrix, std::ptrdiff_t index) {
    return {static_cast<const char*>(matrix.panels) + index * matrix.num_inputs * kBytesPerInput};
  }

  INLINE void get(std::ptrdiff_t k, Vec (&w)[kMatmulVecs]) const {
    const char* at = weights + k * kBytesPerInput;
    UNROLL
    for (int line = 0; line < kBytesPerInput; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming + k * upcoming_stride + line), 0,
                         2);
    }
    UNROLL
    for (int v = 0; v < kMatmulVecs; ++v) {
      if constexpr (kFormat == Format::kBFloat16) {
        const Bits pair = load_bytes<Bits>(at + v / 2 * sizeof(Bits));
        w[v] = (Vec)(v % 2 ? pair & 0xffff0000u : pair << 16);
      } else if constexpr (kFormat == Format::kFloat16) {
        w[v] = load(reinterpret_cast<const uint16_t*>(at) + v * kLanes);
      } else {
        w[v] = load(reinterpret_cast<const float*>(at) + v * kLanes);
      }
    }
  }
};

template <class Body>
INLINE void with_format(Format format, const Body& body) {
  if (format == Format::kBFloat16) body(std::integral_constant<Format, Format::kBFloat16>{});
  if (format == Format::kFloat16) body(std::integral_constant<Format, Format::kFloat16>{});
  if (format == Format::kFloat32) body(std::integral_constant<Format, Format::kFloat32>{});
}

// Reads an embedding out of the packed matrix, so that a tied output layer needs no copy.
template <class Take>
INLINE void read_row(const Matrix& table, int row, const Take& take) {
  with_format(table.format, [&](auto format) {
    auto panel = Panel<format.value>::of(table, row / kPanelWidth);
    panel.upcoming = reinterpret_cast<uintptr_t>(panel.weights);
    for (int k = 0; k < table.num_inputs; ++k) {
      Vec w[kMatmulVecs];
      panel.get(k, w);
      take(k, w[row % kPanelWidth / kLanes][row % kLanes]);
    }
  });
}

void embed(Member& team, const Step& step, Rows out, const Matrix& table, float scale) {
  for_each_row(team, step.num_tokens(), [&](int i) {
    const int token = step.tokens[step.places[i].row][step.places[i].position];
    read_row(table, token, [&](int k, float value) { out[i][k] = scale * value; });
  });
}

void add_positions(Member& team, const Step& step, Rows out, const Matrix& table) {
  for_each_row(team, step.num_tokens(), [&](int i) {
    read_row(table, step.places[i].position, [&](int k, float value) { out[i][k] += value; });
  });
}

template <int kRows, Format kFormat>
__attribute__((noinline)) void multiply_tile(float* out, Rows x, Panel<kFormat> panel) {
  Vec sums[kRows][kMatmulVecs];
  clear_tile(sums);
  accumulate(sums, x.data, x.stride, x.width, panel);
  store_tile(out, kPanelWidth, sums);
}

// Multiplies a block of rows by one panel, in tiles of nearly equal height. Memory is read while
// the arithmetic runs: several tiles fetch a share of the next panel each, and a lone tile fetches
// a little ahead of itself.
template <Format kFormat>
void multiply_panel(float* out, Rows x, int num_rows, Panel<kFormat> panel) {
  constexpr int kLookaheadBytes = 4096;
  const int num_tiles = ceil_div(num_rows, kMatmulRows);
  const uintptr_t panel_bytes = static_cast<uintptr_t>(x.width) * panel.kBytesPerInput;
  panel.upcoming = reinterpret_cast<uintptr_t>(panel.weights);
  panel.upcoming += num_tiles == 1 ? kLookaheadBytes : panel_bytes;
  panel.upcoming_stride = ceil_div(panel.kBytesPerInput, num_tiles);
  for (int tile = 0; tile < num_tiles; ++tile) {
    const int first = num_rows * tile / num_tiles, end = num_rows * (tile + 1) / num_tiles;
    with_constant<kMatmulRows>(end - first, [&](auto rows) {
      multiply_tile<rows.value>(out + first * kPanelWidth, {x[first], x.width, x.stride}, panel);
    });
    panel.upcoming += panel_bytes / num_tiles;
  }
}

INLINE Vec silu(Vec x) { return times_logistic(x, x); }

// Its form with tanh, which is 2 logistic(2 x) - 1.
INLINE Vec gelu(Vec x) { return times_logistic(x, x * (1.59576912f + 0.0713548163f * x * x)); }

INLINE void gate(float* out, const float* sums, bool is_gelu) {
  for (int i = 0; i < kPanelWidth; i += 2 * kLanes) {
    const Vec gates = load(sums + i);
    store(out + i / 2, (is_gelu ? gelu(gates) : silu(gates)) * load(sums + i + kLanes));
  }
}

void linear(Member& team, int num_rows, Rows out, Rows x, const Matrix& matrix, bool add_to_out) {
  // A block of rows stays in the second-level cache while the panels pass by.
  constexpr int kBlockBytes = 400 << 10, kMinTiles = 4, kMaxTiles = 16;
  const int tiles_per_block =
      std::clamp(kBlockBytes / (4 * x.width * kMatmulRows), kMinTiles, kMaxTiles);
  const int num_tiles = ceil_div(num_rows, kMatmulRows);
  const int num_blocks = ceil_div(num_tiles, tiles_per_block);
  const int num_panels = ceil_div(matrix.num_columns(), kPanelWidth);
  team.for_each_repeatable(num_blocks * num_panels, [&](int task, Commit& commit) {
    const int block = task / num_panels, panel = task % num_panels;
    const int first = num_tiles * block / num_blocks * kMatmulRows;
    const int end = std::min(num_rows, num_tiles * (block + 1) / num_blocks * kMatmulRows);
    alignas(64) float block_sums[kMaxTiles * kMatmulRows * kPanelWidth];
    with_format(matrix.format, [&](auto format) {
      multiply_panel(block_sums, {x[first], x.width, x.stride}, end - first,
                     Panel<format.value>::of(matrix, panel));
    });
    if (!commit()) return;
    for (int row = first; row < end; ++row) {
      const float* sums = block_sums + (row - first) * kPanelWidth;
      if (matrix.gated) {
        gate(out[row] + panel * kPanelWidth / 2, sums, matrix.gelu);
        continue;
      }
      float* to = out[row] + panel * kPanelWidth;
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        Vec values = load(sums + i);
        if (matrix.bias) values += load(matrix.bias + panel * kPanelWidth + i);
        if (matrix.gelu) values = gelu(values);
        store(to + i, add_to_out ? load(to + i) + values : values);
      }
    }
  });
}
