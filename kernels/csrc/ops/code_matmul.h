// Multiplies rows by one panel of quantized weights, a span at a time.
//
// A few rows wait for memory, so they unpack each code in registers. More rows share one unpacked
// copy of the span, which stays in the first-level cache.

// Adds the exact products of `kLines` lines of codes with each row's inputs to `dots`.
template <class Dots, int kShortLines, int kLines, int kRows, class Blocks>
INLINE void dot_lines(Ints (&dots)[kRows][kMatmulVecs], const float* const (&x)[kRows],
                      Blocks codes, int block, int first) {
  UNROLL
  for (int i = 0; i < kLines; ++i) {
    Ints w[kMatmulVecs];
    UNROLL
    for (int v = 0; v < kMatmulVecs; ++v) w[v] = (Ints)codes.get(block, first + i, v);
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints inputs = (Ints)splat(x[r][first + i]);
      if constexpr (kShortLines > 0) {
        Dots::byte_pairs(dots[r], w, inputs, i == 0);
      } else {
        UNROLL
        for (int v = 0; v < kMatmulVecs; ++v) dots[r][v] = Dots::bytes(dots[r][v], w[v], inputs);
      }
    }
  }
}

// The products of one group of codes, whose first line is `first`. Each row's begin at `start(r)`.
template <class Dots, int kShortLines, int kGroupLines, int kRows, class Blocks, class Start>
INLINE void dot_group(Ints (&dots)[kRows][kMatmulVecs], const float* const (&x)[kRows],
                      Blocks codes, int block, int first, const Start& start) {
  if constexpr (kShortLines == 0) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNROLL
      for (int v = 0; v < kMatmulVecs; ++v) dots[r][v] = start(r);
    }
    dot_lines<Dots, 0, kGroupLines>(dots, x, codes, block, first);
  } else {
    UNROLL
    for (int line = 0; line < kGroupLines; line += kShortLines) {
      Ints pairs[kRows][kMatmulVecs];
      dot_lines<Dots, kShortLines, kShortLines>(pairs, x, codes, block, first + line);
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        UNROLL
        for (int v = 0; v < kMatmulVecs; ++v) {
          dots[r][v] = (line ? dots[r][v] : start(r)) + Dots::sum_pairs(pairs[r][v]);
        }
      }
    }
  }
}

template <int kRows>
INLINE void to_next_block(const float* (&x)[kRows]) {
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    x[r] += kBlockWords;
    asm("" : "+r"(x[r]));  // or GCC keeps an offset for each word of each row, on the stack
  }
}

// Adds the products of a span's blocks from `block` to `end` to `out`.
template <class Dots, int kRows, int kShortLines, int kGroup, bool kHasMinimums, class Blocks>
__attribute__((noinline)) void multiply_span(float* out, Rows rows, const Spans& spans,
                                             Blocks codes, int block, int end, Prefetcher ahead) {
  constexpr int kGroupLines = kGroup / 4;
  const float* x[kRows];
  UNROLL
  for (int r = 0; r < kRows; ++r) x[r] = rows[r] + block * kBlockWords;
  for (; block < end; ++block) {
    ahead.step();
    UNROLL
    for (int part = 0; part < kBlockInputs / kGroup; ++part) {
      const auto offset = [&](int r) { return splat(x[r][kOffsetWord + part]); };
      Ints dots[kRows][kMatmulVecs];
      dot_group<Dots, kShortLines, kGroupLines>(
          dots, x, codes, block, part * kGroupLines,
          [&](int r) { return kHasMinimums ? Ints{} : (Ints)offset(r); });
      const int group = block * (kBlockInputs / kGroup) + part;
      Vec scales[kMatmulVecs], offsets[kMatmulVecs];
      UNROLL
      for (int v = 0; v < kMatmulVecs; ++v) {
        scales[v] = load(spans.scales[group] + v * kLanes);
        offsets[v] = load(spans.offsets[group] + v * kLanes);
      }
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec scale = splat(x[r][kScaleWord]), less = offset(r);
        UNROLL
        for (int v = 0; v < kMatmulVecs; ++v) {
          float* total = out + r * kPanelWidth + v * kLanes;
          const Vec so_far = kHasMinimums ? fma(offsets[v], less, load(total)) : load(total);
          store(total, fma(__builtin_convertvector(dots[r][v], Vec), scale * scales[v], so_far));
        }
      }
    }
    to_next_block(x);
  }
}

template <Code kCode>
INLINE void unpack_span(uint8_t* to, const Spans& spans) {
  const CodeBlocks<kCode> stored{spans.codes};
  for (int block = 0, end = spans.num_blocks; block < end; ++block) {
    UNROLL
    for (int line = 0; line < kBlockLines; ++line) {
      UNROLL
      for (int v = 0; v < kMatmulVecs; ++v, to += sizeof(Bits)) {
        store(reinterpret_cast<float*>(to), (Vec)stored.get(block, line, v));
      }
    }
  }
}

template <class Dots, Code kCode>
INLINE bool shares_unpacking(int num_tiles) {
  // Zen 5 unpacks nibbles in the pipes that its dot products leave idle.
  if (kCode == Code::kInt4 && !lines_in_16_bits<Dots>(kCode) && is_zen5_or_later()) return false;
  return kCode != Code::kInt8 && num_tiles > (bits_of(kCode) == 4 ? 2 : 1);
}

template <class Dots, Code kCode, bool kHasMinimums>
void multiply_integer_codes(float* out, Rows x, int num_rows, const Matrix& matrix, int panel) {
  constexpr int kShortLines = lines_in_16_bits<Dots>(kCode), kGroup = group_inputs(kCode);
  const Tiles<kCodeRows> tiles(num_rows);
  alignas(64) uint8_t unpacked[kSpanInputs * kPanelWidth];
  Spans spans(matrix, panel, zero_of<Dots>(matrix));
  const auto multiply_by = [&](const uint8_t* start, auto codes) {
    const Rows own{x.data + spans.first_block * kBlockWords, 0, x.stride};
    const int num_blocks = spans.num_blocks;
    tiles.through({start, spans.end()}, num_blocks, [&](int first, auto rows, Prefetcher ahead) {
      multiply_span<Dots, rows.value, kShortLines, kGroup, kHasMinimums>(
          out + first * kPanelWidth, {own[first], 0, own.stride}, spans, codes, 0, num_blocks,
          ahead);
    });
    // This branches on inputs, which is safe in a repeated task: no address depends on them.
    for (int row = 0; matrix.has_fine_inputs && row < num_rows; ++row) {
      const Rows rest{own[row] + x.width / 2, 0, 0};
      for (int block = 0; block < num_blocks; ++block) {
        if (rest[0][block * kBlockWords + kScaleWord] == 0) continue;
        multiply_span<Dots, 1, kShortLines, kGroup, kHasMinimums>(
            out + row * kPanelWidth, rest, spans, codes, block, block + 1, {});
      }
    }
  };
  for (const uint8_t* start = spans.end(); spans.next<kCode>(); start = spans.end()) {
    if (!shares_unpacking<Dots, kCode>(tiles.count)) {
      multiply_by(start, CodeBlocks<kCode>{spans.codes});
    } else {
      unpack_span<kCode>(unpacked, spans);
      multiply_by(start, CodeBlocks<Code::kInt8>{unpacked});
    }
  }
}

// Calls `take(input, weights)` for each input of one block of a span, up to the `end` of the row.
template <class Take>
INLINE void for_each_float8(const Spans& spans, int block, int end, const Take& take) {
  const CodeBlocks<Code::kFloat8> codes{spans.codes};
  const int first = (spans.first_block + block) * kBlockInputs;
  const int count = std::min(kBlockInputs, end - first);
  Vec factors[kMatmulVecs];
  UNROLL
  for (int v = 0; v < kMatmulVecs; ++v) {
    factors[v] = load(spans.scales[block] + v * kLanes) * kFloat8Factor;
  }
  const auto one = [&](int line, int byte) __attribute__((always_inline)) {
    Vec w[kMatmulVecs];
    UNROLL
    for (int v = 0; v < kMatmulVecs; ++v) {
      w[v] = widen_float8(codes.get(block, line, v), byte) * factors[v];
    }
    take(first + 4 * line + byte, w);
  };
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(spans.codes) + kLookaheadBytes;
  Prefetcher{ahead + block * codes.kBytes, codes.kBytes + 64, false}.step();
  for (int line = 0; line < count / 4; ++line) {
    UNROLL
    for (int byte = 0; byte < 4; ++byte) one(line, byte);
  }
  for (int byte = 0; byte < count % 4; ++byte) one(count / 4, byte);
}

struct WidenedVectors {
  const float* start;

  INLINE void get(int input, Vec (&w)[kMatmulVecs]) const {
    UNROLL
    for (int v = 0; v < kMatmulVecs; ++v) w[v] = load(start + input * kPanelWidth + v * kLanes);
  }
};

// These are no integers, so they are multiplied as floats, by inputs that aren't rounded.
void multiply_float8_codes(float* out, Rows x, int num_rows, const Matrix& matrix, int panel) {
  constexpr int kBlocksAtOnce = 64 / kPanelWidth, kDirectRows = 4;
  const Tiles<kMatmulRows> tiles(num_rows);
  alignas(64) float wide[kBlocksAtOnce * kBlockInputs * kPanelWidth];
  for (Spans spans(matrix, panel); spans.next<Code::kFloat8>();) {
    if (num_rows <= kDirectRows) {
      with_constant<kDirectRows>(num_rows, [&](auto rows) {
        Vec sums[rows.value][kMatmulVecs];
        load_tile(sums, out, kPanelWidth);
        for (int block = 0; block < spans.num_blocks; ++block) {
          for_each_float8(spans, block, x.width, [&](int input, const auto& w) {
            UNROLL
            for (int r = 0; r < rows.value; ++r) {
              UNROLL
              for (int v = 0; v < kMatmulVecs; ++v)
                sums[r][v] = fma(splat(x[r][input]), w[v], sums[r][v]);
            }
          });
        }
        store_tile(out, kPanelWidth, sums);
      });
      continue;
    }
    for (int block = 0; block < spans.num_blocks;) {
      const int first = (spans.first_block + block) * kBlockInputs;
      const int end = std::min(spans.num_blocks, block + kBlocksAtOnce);
      const int depth = std::min((end - block) * kBlockInputs, x.width - first);
      for (; block < end; ++block) {
        for_each_float8(spans, block, x.width, [&](int input, const auto& w) {
          UNROLL
          for (int v = 0; v < kMatmulVecs; ++v)
            store(wide + (input - first) * kPanelWidth + v * kLanes, w[v]);
        });
      }
      tiles.for_each([&](int row, auto rows) {
        Vec sums[rows.value][kMatmulVecs];
        load_tile(sums, out + row * kPanelWidth, kPanelWidth);
        accumulate(sums, x[row] + first, x.stride, depth, WidenedVectors{wide});
        store_tile(out + row * kPanelWidth, kPanelWidth, sums);
      });
    }
  }
}

template <class Dots>
void multiply_coded_panel(float* out, Rows x, int num_rows, const Matrix& matrix, int panel) {
  std::fill_n(out, num_rows * kPanelWidth, 0.f);
  with_code(matrix.coding.code, [&](auto code) {
    if constexpr (code.value == Code::kFloat8) {
      multiply_float8_codes(out, x, num_rows, matrix, panel);
    } else if (matrix.coding.has_minimums()) {
      multiply_integer_codes<Dots, code.value, true>(out, x, num_rows, matrix, panel);
    } else {
      multiply_integer_codes<Dots, code.value, false>(out, x, num_rows, matrix, panel);
    }
  });
}
