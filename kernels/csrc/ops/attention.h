// Causal attention over the paged cache, for any mix of prompt chunks and decoded tokens.
//
// Keys are read in blocks at fixed positions, and the blocks' softmaxes merged in order. A query
// never multiplies by a later position, and by one before its window only with a weight of zero. So
// it doesn't matter what shares its tile or what a free slot holds.

constexpr int kBlockKeys = 256, kBlockGroups = kBlockKeys / kGroupSize;
constexpr int kTileWidth = kAttentionVecs * kLanes;
constexpr int kQueriesPerTask = 8 * kAttentionRows;

template <class Stored>
struct KeyVectors {
  const Stored* starts[kAttentionVecs];

  INLINE void get(int dim, Vec (&w)[kAttentionVecs]) const {
    UNROLL
    for (int v = 0; v < kAttentionVecs; ++v) w[v] = load(starts[v] + dim * kGroupSize);
  }
};

template <class Stored, int kVecs>
struct StridedVectors {
  const Stored* start;
  int stride;

  INLINE void get(int row, Vec (&w)[kVecs]) const {
    UNROLL
    for (int v = 0; v < kVecs; ++v) w[v] = load(start + row * stride + v * kLanes);
  }
};

template <class Stored>
struct KeyBlock {
  const Stored* groups[kBlockGroups];
  const float* scales[kBlockGroups];  // in int8
  int head_size, values_offset;

  // Multiplies the numbers of keys [first, end) by scales: with an offset, by those of the values.
  INLINE void scale(float* numbers, int first, int end, int offset) const {
    if constexpr (std::is_same_v<Stored, int8_t>) {
      for (int key = first / kLanes * kLanes; key < end; key += kLanes) {
        const Vec own = load(numbers + key),
                  factors = load(scales[key / kGroupSize] + offset + key % kGroupSize);
        store(numbers + key, lane_numbers() >= first - key ? own * factors : own);
      }
    }
  }

  // Scores the first `count` keys, rounded up to a tile. A lone reader comes to keys and values
  // cold, and fetches them ahead of their use.
  template <int kRows>
  void score(float* scores, const float* queries, int count, bool cold) const {
    for (int first = 0; first < count; first += kTileWidth) {
      KeyVectors<Stored> keys;
      UNROLL
      for (int v = 0; v < kAttentionVecs; ++v) {
        const int key = first + v * kLanes;
        keys.starts[v] = groups[key / kGroupSize] + key % kGroupSize;
      }
      if (cold) {
        fetch(first + kTileWidth, std::min(count, first + 2 * kTileWidth), 0);
        fetch(first, std::min(count, first + kTileWidth), values_offset);
      }
      Vec sums[kRows][kAttentionVecs];
      clear_tile(sums);
      accumulate(sums, queries, head_size, head_size, keys);
      store_tile(scores + first, kBlockKeys, sums);
    }
  }

  // Adds the values of keys [first, end), weighted, to each row of `out`.
  template <int kRows>
  void mix(float* out, const float* weights, int first, int end) const {
    int dim = 0;
    for (; dim + kTileWidth <= head_size; dim += kTileWidth) {
      mix_dims<kRows, kAttentionVecs>(out, weights, first, end, dim);
    }
    for (; dim < head_size; dim += kLanes) mix_dims<kRows, 1>(out, weights, first, end, dim);
  }

 private:
  INLINE void fetch(int first, int end, int offset) const {
    constexpr int kPerLine = 64 / sizeof(Stored);
    for (int key = first; key < end; key += kGroupSize) {
      const Stored* start = groups[key / kGroupSize] + offset;
      for (int i = 0; i < kGroupSize * head_size; i += kPerLine)
        __builtin_prefetch(start + i, 0, 2);
    }
  }

  template <int kRows, int kVecs>
  void mix_dims(float* out, const float* weights, int first, int end, int dim) const {
    Vec sums[kRows][kVecs];
    load_tile(sums, out + dim, head_size);
    for (int key = first; key < end;) {
      const int slot = key % kGroupSize, count = std::min(end - key, kGroupSize - slot);
      const Stored* start = groups[key / kGroupSize] + values_offset + slot * head_size + dim;
      accumulate(sums, weights + key, kBlockKeys, count,
                 StridedVectors<Stored, kVecs>{start, head_size});
      key += count;
    }
    store_tile(out + dim, head_size, sums);
  }
};

INLINE void cap_scores(float* scores, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    store(scores + i, times_logistic(splat(2 * cap), load(scores + i) * (2 / cap)) - cap);
  }
}

// One query's softmax over the blocks so far.
struct Softmax {
  float peak = -kInfinity, total = 0;

  // Turns a block's scores into weights, and rescales the output so far to the new peak. The keys
  // before `first` are outside the window.
  INLINE void merge(float* scores, int first, int count, float* out, int head_size) {
    if (first >= count) return std::fill(scores, scores + count, 0.f);
    std::fill(scores, scores + first, -kInfinity);
    const int last = (count - 1) / kLanes * kLanes;
    store(scores + last, lane_numbers() < count - last ? load(scores + last) : splat(-kInfinity));
    Vec peaks = splat(peak), sums = {};
    for (int i = 0; i < count; i += kLanes) peaks = max(peaks, load(scores + i));
    const float new_peak = max_of(peaks);
    for (int i = 0; i < count; i += kLanes) {
      const Vec weights = exp(load(scores + i) - new_peak);
      store(scores + i, weights);
      sums += weights;
    }
    const Vec decay = exp(splat(peak - new_peak));
    for (int i = 0; i < head_size; i += kLanes) store(out + i, load(out + i) * decay);
    total = total * decay[0] + sum_of(sums);
    peak = new_peak;
  }
};

// Some of a chunk's queries for one cache head, numbered token by token, then head by head.
struct QuerySpan {
  const Chunk* chunk;
  int first_token;  // the chunk's, in the batch
  int first, count;
};

template <class Stored>
void attend_span(const QuerySpan& span, Rows out, Rows qkv, HeadCache<Stored> cache,
                 AttentionOptions options, Commit& commit) {
  const int size = cache.cache.head_size, heads = out.width / size / cache.cache.num_heads;
  const auto locate = [&](Rows rows, int query) {
    const int number = span.first + query;
    return rows[span.first_token + number / heads] + (cache.head * heads + number % heads) * size;
  };
  alignas(64) float queries[kQueriesPerTask * kMaxHeadSize], sums[kQueriesPerTask * kMaxHeadSize];
  alignas(64) float scores[kAttentionRows * kBlockKeys];
  Softmax softmaxes[kQueriesPerTask];
  int num_visible[kQueriesPerTask] = {};

  const float scale = 1.f / std::sqrt(static_cast<float>(size));
  for (int query = 0; query < span.count; ++query) {
    num_visible[query] = span.chunk->start + (span.first + query) / heads + 1;
    if (options.sinks) {
      softmaxes[query] = {options.sinks[cache.head * heads + (span.first + query) % heads], 1};
    }
    const float* from = locate(qkv, query);
    for (int i = 0; i < size; i += kLanes) {
      store(queries + query * size + i, load(from + i) * scale);
      store(sums + query * size + i, Vec{});
    }
  }

  const int num_keys = num_visible[span.count - 1];
  int first_query = 0;  // earlier ones see nothing of this block
  const auto first_seen = [&](int query) {
    return options.window ? std::max(0, num_visible[query] - options.window) : 0;
  };
  for (int start = first_seen(0) / kBlockKeys * kBlockKeys; start < num_keys; start += kBlockKeys) {
    KeyBlock<Stored> block;
    block.head_size = size;
    block.values_offset = cache.values_offset();
    for (int group = 0; group < kBlockGroups; ++group) {
      const int position = start + group * kGroupSize;
      block.groups[group] = position < num_keys ? cache.keys(position) : block.groups[0];
      if (std::is_same_v<Stored, int8_t> && position < num_keys)
        block.scales[group] = cache.scales(position);
    }
    const auto seen_by = [&](int query) {
      return std::min(kBlockKeys, num_visible[query] - start);
    };
    while (seen_by(first_query) <= 0) ++first_query;

    for (int query = first_query; query < span.count; query += kAttentionRows) {
      if (first_seen(query) >= start + kBlockKeys) break;
      with_constant<kAttentionRows>(std::min(kAttentionRows, span.count - query), [&](auto rows) {
        constexpr int kRows = rows.value;
        float* tile = sums + query * size;
        block.template score<kRows>(scores, queries + query * size, seen_by(query + kRows - 1),
                                    query == first_query);
        for (int r = 0; r < kRows; ++r) {
          float* own = scores + r * kBlockKeys;
          const int first = std::max(0, first_seen(query + r) - start), end = seen_by(query + r);
          block.scale(own, first, end, 0);
          if (options.softcap) cap_scores(own, end, options.softcap);
          softmaxes[query + r].merge(own, first, end, tile + r * size, size);
          block.scale(own, first, end, cache.cache.page_size);
        }
        // Pages before the window may belong to another request by now, and hold NaN. Their scores
        // have been replaced, and their values must not be multiplied, even by zero.
        const int common = seen_by(query);
        block.template mix<kRows>(tile, scores, std::max(0, first_seen(query) - start), common);
        for (int r = 1; r < kRows; ++r) {
          const int end = seen_by(query + r);
          if (end > common)
            block.template mix<1>(tile + r * size, scores + r * kBlockKeys, common, end);
        }
      });
    }
  }

  if (!commit()) return;
  for (int query = 0; query < span.count; ++query) {
    float* to = locate(out, query);
    const float share = 1.f / softmaxes[query].total;
    for (int i = 0; i < size; i += kLanes) store(to + i, load(sums + query * size + i) * share);
  }
}

void attend(Member& team, const Step& step, Rows out, Rows qkv, const Cache& cache,
            AttentionOptions options) {
  const int heads = out.width / cache.head_size / cache.num_heads;
  std::vector<QuerySpan> spans;
  for (size_t index = 0; index < step.chunks.size(); ++index) {
    const Chunk& chunk = step.chunks[index];
    for (int first = 0; first < chunk.count * heads; first += kQueriesPerTask) {
      const int count = std::min(kQueriesPerTask, chunk.count * heads - first);
      spans.push_back({&chunk, step.first_tokens[index], first, count});
    }
  }
  // Head by head, so that a prefix which requests share is still cached when the next one reads it.
  const int num_spans = static_cast<int>(spans.size());
  team.for_each_repeatable(cache.num_heads * num_spans, [&](int task, Commit& commit) {
    const QuerySpan& span = spans[task % num_spans];
    const int32_t* pages = cache.page_table[span.chunk->row];
    with_head_cache(cache, pages, task / num_spans,
                    [&](auto own) { attend_span(span, out, qkv, own, options, commit); });
  });
}
