// How a block of rows meets a panel of quantized or compact weights.
//
// The panel passes in spans, and every tile of rows multiplies one span before any takes the next.
// So memory is read once and in order, at an even pace. A span of quantized weights fits the
// first-level cache, and a compact panel is one span.

// These kernels fetch in bursts. On Zen 5, steps of 4 to 12 rows are up to a fifth slower if they
// look only as far ahead as the others.
constexpr int kTileLookaheadBytes = 7168;

// Fetches the weights that are soon needed, while a tile does its arithmetic.
struct Prefetcher {
  uintptr_t next;  // an integer, because it may point past the matrix
  int step_bytes;
  bool is_streamed;

  INLINE void step() {
    if (is_streamed) {
      for (int byte = 0; byte < step_bytes; byte += 64) fetch_line<true>(next + byte);
    } else {
      for (int byte = 0; byte < step_bytes; byte += 64) fetch_line<false>(next + byte);
    }
    next += step_bytes;
  }
};

// A block of rows, in tiles of nearly equal height.
template <int kMaxRows>
struct Tiles {
  const int count, height, num_taller;

  explicit Tiles(int num_rows)
      : count(ceil_div(num_rows, kMaxRows)),
        height(num_rows / count),
        num_taller(num_rows % count) {}

  // Calls `body(first_row, rows)`, with the last as a compile-time constant.
  template <class Body>
  INLINE void for_each(const Body& body) const {
    for (int index = 0, first = 0; index < count; ++index) {
      const int own = height + (index < num_taller);
      with_constant<kMaxRows>(own, [&](auto rows) { body(first, rows); });
      first += own;
    }
  }

  // Calls `body(first_row, rows, prefetcher)`. Each tile goes through the span's weights in
  // `num_steps` steps, and fetches its share of those that follow.
  template <class Body>
  INLINE void through(std::span<const uint8_t> span, int num_steps, const Body& body) const {
    const int num_bytes = static_cast<int>(span.size());
    const int lookahead = kTileLookaheadBytes + num_bytes - num_bytes / count;
    Prefetcher ahead{reinterpret_cast<uintptr_t>(span.data()) + lookahead,
                     ceil_div(num_bytes, count * num_steps), gains_by_streaming()};
    for_each([&](int first, auto rows) {
      body(first, rows, ahead);
      ahead.next += num_steps * ahead.step_bytes;
    });
  }
};
