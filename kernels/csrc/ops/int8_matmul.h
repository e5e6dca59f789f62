// Multiplies rows by one panel of int8 weights. Those have one scale for a whole group of blocks,
// which saves the other codes' multiplication in each block.

constexpr int kInt8GroupBytes = (1 + kGroupBlocks * kBlockLines) * kLineBytes;
constexpr int kInt8SpanBlocks = 4 * kGroupBlocks;

// Adds the products of `num_blocks` blocks, from the start of a group, to `out`.
template <class Dots, int kRows>
__attribute__((noinline)) void multiply_int8_span(float* out, Rows rows, const uint8_t* group,
                                                  int num_blocks, Prefetcher ahead) {
  const float* x[kRows];
  UNROLL
  for (int r = 0; r < kRows; ++r) x[r] = rows[r];
  for (; num_blocks > 0; num_blocks -= kGroupBlocks, group += kInt8GroupBytes) {
    const CodeBlocks<Code::kInt8> codes{group + kLineBytes};
    Vec sums[kRows][kMatmulVecs];
    clear_tile(sums);
    for (int block = 0; block < std::min(kGroupBlocks, num_blocks); ++block) {
      ahead.step();
      Ints dots[kRows][kMatmulVecs];
      dot_group<Dots, 0, kBlockLines>(dots, x, codes, block, 0, [&](int r) {
        return Dots::kKeepsBias ? (Ints)splat(x[r][kOffsetWord]) : Ints{};
      });
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec scale = splat(x[r][kScaleWord]);
        UNROLL
        for (int v = 0; v < kMatmulVecs; ++v) {
          sums[r][v] = fma(__builtin_convertvector(dots[r][v], Vec), scale, sums[r][v]);
        }
      }
      to_next_block(x);
    }
    UNROLL
    for (int v = 0; v < kMatmulVecs; ++v) {
      const Vec scales = load_bytes(group + v * sizeof(Vec));
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* total = out + r * kPanelWidth + v * kLanes;
        store(total, fma(sums[r][v], scales, load(total)));
      }
    }
  }
}

template <class Dots>
void multiply_int8_panel(float* out, Rows x, int num_rows, const Matrix& matrix, int panel) {
  std::fill_n(out, num_rows * kPanelWidth, 0.f);
  const Tiles<kByteRows> tiles(num_rows);
  auto* span = reinterpret_cast<const uint8_t*>(Panel<Format::kInt8>::of(matrix, panel).weights);
  for (int block = 0, end = matrix.num_blocks(); block < end; block += kInt8SpanBlocks) {
    const int num_blocks = std::min(kInt8SpanBlocks, end - block);
    const int num_lines = num_blocks * kBlockLines + ceil_div(num_blocks, kGroupBlocks);
    const uint8_t* next = span + num_lines * kLineBytes;
    tiles.through({span, next}, num_blocks, [&](int first, auto rows, Prefetcher ahead) {
      const Rows own{x[first] + block * kBlockWords, 0, x.stride};
      multiply_int8_span<Dots, rows.value>(out + first * kPanelWidth, own, span, num_blocks, ahead);
    });
    span = next;
  }
}
