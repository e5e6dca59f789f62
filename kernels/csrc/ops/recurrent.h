// The gated delta rule and its convolution. recurrent.py describes the rule, and what a page holds.
//
// The rule runs in its chunked form, with a page as the chunk: each token is computed from the
// state at its page's start and the log of the page's earlier tokens. Decoding does the same, so it
// only reads the state, and a token has the same bits however the steps were cut.

// A state is kept in strips of this many columns, each [key dimension][column]. A page's keys,
// transposed, have the form of one more strip.
constexpr int kStrip = kStatePageSize, kStripVecs = kStrip / kLanes;
constexpr int kStripRows = std::max(kMatmulRows, kAttentionRows);

// Rounds as the cache does. A value is used in this form even by the step that has computed it.
template <class Stored>
INLINE Vec as_stored(Vec v) {
  if constexpr (std::is_same_v<Stored, float>) return v;
  Stored narrowed[kLanes];
  store(narrowed, clamp(v, -kLargestHalf, kLargestHalf));
  return load(narrowed);
}

template <class To, class From>
INLINE void convert(To* to, const From* from, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

// One request's pages in one layer.
template <class Stored>
struct StatePages {
  struct Head {
    float *state, *log_decays;
    Stored *keys, *updates;
  };

  const StateCache& cache;
  const int32_t* pages;

  bool has(int position) const { return pages[position / kStatePageSize] >= 0; }

  Head head(int position, int index) const {
    const auto& shape = cache.shape;
    auto* state = reinterpret_cast<float*>(page(position) + index * cache.head_bytes());
    float* log_decays = state + shape.key_size * shape.value_size;
    auto* keys = reinterpret_cast<Stored*>(log_decays + kStatePageSize);
    return {state, log_decays, keys, keys + shape.key_size * kStatePageSize};
  }

  // The convolution's input at `position`, as the page of `owner` has it.
  Stored* input(int owner, int position) const {
    const auto& shape = cache.shape;
    const int slot = shape.conv_width - 1 + position - owner / kStatePageSize * kStatePageSize;
    uint8_t* inputs = page(owner) + shape.num_value_heads * cache.head_bytes();
    return reinterpret_cast<Stored*>(inputs) + slot * shape.num_channels();
  }

 private:
  uint8_t* page(int position) const { return cache.pages[pages[position / kStatePageSize]]; }
};

// It also copies the inputs to `stored`, unless that is null.
template <class Stored, class From>
void add_tap(float* sums, const From* inputs, const float* weights, Stored* stored, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec input = as_stored<Stored>(load(inputs + i));
    store(sums + i, fma(input, load(weights + i), load(sums + i)));
    if (stored) store(stored + i, input);
  }
}

// `x` begins at the chunk's first token, and `index` is one of the chunk's.
template <class Stored>
void convolve_token(float* out, Rows x, int start, int index, const Recurrent& layer,
                    StatePages<Stored> pages) {
  const int width = pages.cache.shape.conv_width, num_channels = pages.cache.shape.num_channels();
  const int position = start + index;
  std::fill_n(out, num_channels, 0.f);
  for (int tap = 0; tap < width; ++tap) {
    const int source = position - (width - 1 - tap);
    // A page's first token also stores the inputs before it.
    const bool stores = pages.has(position) && (source == position || position % kStrip == 0);
    Stored* stored = stores ? pages.input(position, source) : nullptr;
    const float* weights = layer.taps + tap * num_channels;
    if (source >= start) {
      add_tap(out, x[source - start], weights, stored, num_channels);
    } else if (start > 0) {
      add_tap(out, pages.input(start - 1, source), weights, stored, num_channels);
    } else if (stored) {
      std::fill_n(stored, num_channels, 0);
    }
  }
  for (int i = 0; i < num_channels; i += kLanes) store(out + i, silu(load(out + i)));
}

using StripVectors = StridedVectors<float, kStripVecs>;

// out = kept * before + x @ strip, for rows of kStrip columns. `before` may be `out`, or null.
void multiply_strip(Rows out, const float* before, float kept, Rows x, int num_rows,
                    StripVectors strip) {
  const int num_tiles = ceil_div(num_rows, kStripRows);
  for (int tile = 0; tile < num_tiles; ++tile) {
    const int first = num_rows * tile / num_tiles, end = num_rows * (tile + 1) / num_tiles;
    with_constant<kStripRows>(end - first, [&](auto rows) {
      Vec sums[rows.value][kStripVecs];
      clear_tile(sums);
      if (before) {
        load_tile(sums, before + first * out.stride, out.stride);
        UNROLL
        for (int r = 0; r < rows.value; ++r) {
          UNROLL
          for (int v = 0; v < kStripVecs; ++v) sums[r][v] *= kept;
        }
      }
      accumulate(sums, x[first], x.stride, x.width, strip);
      store_tile(out[first], out.stride, sums);
    });
  }
}

// e^x of a log decay. What has decayed this far is dropped, before it can become subnormal.
INLINE Vec decay_of(Vec x) { return x < -30.f ? Vec{} : exp(x); }

INLINE float softplus(float x) {
  if (x > 20) return x;
  // Dividing by what the sum has kept of `small` takes out that sum's rounding.
  const float small = exp(splat(x))[0], sum = 1 + small;
  return sum == 1 ? small : log(splat(sum))[0] * small / (sum - 1);
}

INLINE float inverse_length(const float* values, int size) {
  return 1.f / std::sqrt(sum_of_squares(values, size) + 1e-6f);
}

// One value head, on its way through one chunk.
template <class Stored>
class DeltaRule {
 public:
  // The rows begin at the chunk's first token. `mixed` has the convolution's outputs.
  DeltaRule(Rows out, Rows x, Rows mixed, const Recurrent& layer, StatePages<Stored> pages,
            int head)
      : out_(out),
        x_(x),
        mixed_(mixed),
        layer_(layer),
        pages_(pages),
        shape_(pages.cache.shape),
        head_(head) {}

  void run(int start, int count) {
    if (start > 0) load_log(start - 1);
    for (int position = start, end = start + count; position < end;) {
      const int slot = position % kStrip, num_new = std::min(end - position, kStrip - slot);
      if (slot == 0) begin_page(position);
      advance(position - start, slot, num_new);
      if (pages_.has(position)) store_log(position, slot, num_new);
      position += num_new;
    }
  }

 private:
  void load_log(int last) {
    const auto page = pages_.head(last, head_);
    state_ = page.state;
    convert(log_decays_, page.log_decays, kStrip);
    convert(keys_, page.keys, shape_.key_size * kStrip);
    convert(updates_, page.updates, (last % kStrip + 1) * shape_.value_size);
  }

  void store_log(int position, int slot, int count) {
    const auto page = pages_.head(position, head_);
    const int size = shape_.value_size;
    convert(page.log_decays, log_decays_, kStrip);
    convert(page.keys, keys_, shape_.key_size * kStrip);
    convert(page.updates + slot * size, updates_ + slot * size, count * size);
  }

  // Folds the full log of the page before into the state.
  void begin_page(int position) {
    const int depth = shape_.key_size, size = shape_.value_size;
    float* next = pages_.has(position) ? pages_.head(position, head_).state : own_state_;
    if (position == 0) {
      std::fill_n(next, depth * size, 0.f);
      std::fill_n(keys_, depth * kStrip, 0.f);
    } else {
      const float last = log_decays_[kStrip - 1];
      for (int i = 0; i < kStrip; i += kLanes) {
        const Vec decays = decay_of(last - load(log_decays_ + i));
        for (int k = 0; k < depth; ++k) {
          store(keys_ + k * kStrip + i, load(keys_ + k * kStrip + i) * decays);
        }
      }
      for (int column = 0; column < size; column += kStrip) {
        multiply_strip({next + column * depth, kStrip, kStrip}, state_ + column * depth,
                       decay_of(splat(last))[0], {keys_, kStrip, kStrip}, depth,
                       {updates_ + column, size});
      }
    }
    state_ = next;
  }

  // Computes `count` tokens of one page, from the chunk's `first` and the page's `slot` on.
  void advance(int first, int slot, int count) {
    const int depth = shape_.key_size, size = shape_.value_size;
    // Each token has two rows, for its key and its query. They are multiplied by the state, and
    // in the last strip by the page's keys.
    alignas(64) float probes[2 * kStrip * kMaxStateSize], found[2 * kStrip * kFoundWidth];
    for (int i = 0; i < count; ++i) prepare(probes + 2 * i * depth, first + i, slot + i);
    for (int column = 0; column <= size; column += kStrip) {
      const float* strip = column < size ? state_ + column * depth : keys_;
      multiply_strip({found + column, kStrip, kFoundWidth}, nullptr, 0, {probes, depth, depth},
                     2 * count, {strip, kStrip});
    }
    for (int i = 0; i < count; ++i) finish(found + 2 * i * kFoundWidth, first + i, slot + i);
  }

  // Writes a token's key and query, at their lengths, and logs the key and the decay.
  void prepare(float* probes, int token, int slot) {
    const int depth = shape_.key_size;
    const int key_head = head_ / (shape_.num_value_heads / shape_.num_key_heads);
    const float *query = mixed_[token] + key_head * depth, *key = query + shape_.key_width();
    const float key_scale = inverse_length(key, depth);
    const float query_scale = inverse_length(query, depth) / std::sqrt(static_cast<float>(depth));
    for (int i = 0; i < depth; i += kLanes) {
      store(probes + i, as_stored<Stored>(load(key + i) * key_scale));
      store(probes + depth + i, load(query + i) * query_scale);
    }
    for (int k = 0; k < depth; ++k) keys_[k * kStrip + slot] = probes[k];
    const float input = x_[token][x_.width - shape_.num_value_heads + head_];
    const float log_decay =
        -layer_.decay_rates[head_] * softplus(input + layer_.decay_biases[head_]);
    log_decays_[slot] = (slot ? log_decays_[slot - 1] : 0.f) + log_decay;
  }

  // Adds what the page's earlier tokens have taught the state to a token's two rows of `found`.
  // That gives its update, and then its output.
  void finish(float* found, int token, int slot) {
    const int size = shape_.value_size;
    float *by_key = found, *by_query = found + kFoundWidth;
    for (int i = 0; i < kStrip; i += kLanes) {
      const Vec since = log_decays_[slot] - load(log_decays_ + i);
      const Vec decays = decay_of(lane_numbers() + i <= slot ? since : Vec{});
      store(by_key + size + i, load(by_key + size + i) * decays);
      store(by_query + size + i, load(by_query + size + i) * decays);
    }
    const float kept = decay_of(splat(log_decays_[slot]))[0];
    const float input = x_[token][x_.width - 2 * shape_.num_value_heads + head_];
    const Vec strength = times_logistic(splat(1.f), splat(input));
    const Vec own_weight = splat(by_query[size + slot]);
    const float* value = mixed_[token] + 2 * shape_.key_width() + head_ * size;
    for (int column = 0; column < size; column += kStrip) {
      Vec sums[2][kStripVecs];
      UNROLL
      for (int v = 0; v < kStripVecs; ++v) {
        sums[0][v] = load(by_key + column + v * kLanes) * kept;
        sums[1][v] = load(by_query + column + v * kLanes) * kept;
      }
      accumulate(sums, found + size, kFoundWidth, slot, StripVectors{updates_ + column, size});
      UNROLL
      for (int v = 0; v < kStripVecs; ++v) {
        const int i = column + v * kLanes;
        const Vec update = as_stored<Stored>(strength * (load(value + i) - sums[0][v]));
        store(updates_ + slot * size + i, update);
        store(by_query + i, fma(own_weight, update, sums[1][v]));
      }
    }
    float* out = out_[token] + head_ * size;
    const float* gates = x_[token] + shape_.num_channels() + head_ * size;
    normalize(out, by_query, size, layer_.norm, layer_.epsilon);
    for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) * silu(load(gates + i)));
  }

  static constexpr int kFoundWidth = kMaxStateSize + kStrip;

  const Rows out_, x_, mixed_;
  const Recurrent& layer_;
  const StatePages<Stored> pages_;
  const RecurrentShape shape_;
  const int head_;

  const float* state_ = nullptr;                                // at the start of the current page
  alignas(64) float own_state_[kMaxStateSize * kMaxStateSize];  // for a page that isn't stored
  // The page's log. Its decays are summed from the page's start.
  alignas(64) float log_decays_[kStrip] = {};
  alignas(64) float keys_[kMaxStateSize * kStrip], updates_[kStrip * kMaxStateSize];
};

template <class Stored>
void run_recurrent_as(Member& team, const Step& step, Rows out, Rows x, Rows mixed,
                      const Recurrent& layer, const StateCache& cache) {
  const auto from = [&](Rows rows, int chunk) {
    return Rows{rows[step.first_tokens[chunk]], rows.width, rows.stride};
  };
  const auto pages_of = [&](int chunk) {
    return StatePages<Stored>{cache, cache.page_table[step.chunks[chunk].row]};
  };
  team.for_each(step.num_tokens(), [&](int token) {
    const int chunk = step.batch[token].chunk;
    convolve_token(mixed[token], from(x, chunk), step.chunks[chunk].start,
                   token - step.first_tokens[chunk], layer, pages_of(chunk));
  });
  // Head by head, so that each thread's share has its part of a long chunk.
  const int num_chunks = static_cast<int>(step.chunks.size());
  team.for_each(cache.shape.num_value_heads * num_chunks, [&](int task) {
    const int chunk = task % num_chunks;
    DeltaRule<Stored> rule(from(out, chunk), from(x, chunk), from(mixed, chunk), layer,
                           pages_of(chunk), task / num_chunks);
    rule.run(step.chunks[chunk].start, step.chunks[chunk].count);
  });
}

void run_recurrent(Member& team, const Step& step, Rows out, Rows x, Rows mixed,
                   const Recurrent& layer, const StateCache& cache) {
  const auto run =
      cache.format == Format::kFloat32 ? run_recurrent_as<float> : run_recurrent_as<uint16_t>;
  run(team, step, out, x, mixed, layer, cache);
}
