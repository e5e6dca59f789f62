// Packing weights into panels, and reading them back.

constexpr int kPanelWidth = kMatmulVecs * kLanes;
constexpr int kLineBytes = 4 * kPanelWidth;  // a word for each column
constexpr int kLookaheadBytes = 3072;        // from the weights in use, to those being fetched

// Where a column sits in a line of a panel. A 32-bit word holds the same lane of
// two bf16 vectors, so that a shift and a mask widen both.
INLINE int slot_in_panel(Format format, int column) {
  if (format != Format::kBFloat16) return column;
  const int vec = column / kLanes, lane = column % kLanes;
  return vec / 2 * 2 * kLanes + 2 * lane + vec % 2;
}

// The row of the given weights that a column holds, or -1 for padding.
INLINE int source_of(const Matrix& matrix, int column) {
  const int vec = column / kLanes;
  const int output = matrix.gated ? vec / 2 * kLanes + column % kLanes : column;
  if (output >= matrix.num_outputs) return -1;
  return matrix.gated && vec % 2 ? matrix.num_outputs + output : output;
}

// `column(source)` gives the words of one row of the given weights.
template <class Word, class Column>
void pack_panel(Word* packed, std::ptrdiff_t depth, const Matrix& out, int panel,
                const Column& column) {
  for (int i = 0; i < kPanelWidth; ++i) {
    const int source = source_of(out, panel * kPanelWidth + i);
    const Word* from = source >= 0 ? column(source) : nullptr;
    Word* to = packed + slot_in_panel(out.format, i);
    for (std::ptrdiff_t k = 0; k < depth; ++k) to[k * kPanelWidth] = from ? from[k] : 0;
  }
}

void pack(Member& team, const Matrix& out, const void* weights) {
  team.for_each(ceil_div(out.num_columns(), kPanelWidth), [&](int panel) {
    const auto copy = [&]<class Word>(const Word* all) {
      const std::ptrdiff_t depth = out.num_lines();
      Word* packed = static_cast<Word*>(out.panels) + panel * depth * kPanelWidth;
      pack_panel(packed, depth, out, panel, [&](std::ptrdiff_t row) { return all + row * depth; });
    };
    if (bytes_of(out.format) == 4) return copy(static_cast<const uint32_t*>(weights));
    copy(static_cast<const uint16_t*>(weights));
  });
}

template <Format kFormat>
struct Panel {
  static constexpr int kBytesPerLine = kPanelWidth * bytes_of(kFormat);

  const char* weights;
  // Weights that will be needed soon. An integer, because it may point past the matrix.
  uintptr_t upcoming = 0;
  int upcoming_stride = 0;
  bool is_streamed = false;  // they are fetched past the outer caches

  static Panel of(const Matrix& matrix, std::ptrdiff_t index) {
    return {static_cast<const char*>(matrix.panels) + index * matrix.num_lines() * kBytesPerLine};
  }

  INLINE void skip(int num_lines) {
    weights += num_lines * kBytesPerLine;
    upcoming += num_lines * upcoming_stride;
  }

  INLINE void get(std::ptrdiff_t k, Vec (&w)[kMatmulVecs]) const {
    const char* at = weights + k * kBytesPerLine;
    UNROLL
    for (int byte = 0; byte < kBytesPerLine; byte += 64) {
      const uintptr_t ahead = upcoming + k * upcoming_stride + byte;
      is_streamed ? fetch_line<true>(ahead) : fetch_line<false>(ahead);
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
  with_constant<kNumFormats>(static_cast<int>(format) + 1, [&](auto number) {
    body(std::integral_constant<Format, static_cast<Format>(number.value - 1)>{});
  });
}
