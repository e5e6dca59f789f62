// Causal attention over the paged cache, for any mix of prompt chunks and decoded tokens.
//
// Keys are read in blocks at fixed positions, and the blocks' softmaxes merged in order. A query
// never multiplies by a later position, and by one before its window only with a weight of zero. So
// it doesn't matter what shares its tile or what a free slot holds.

constexpr int kBlockKeys = 256, kBlockGroups = kBlockKeys / kGroupSize;
constexpr int kTileWidth = kAttentionVecs * kLanes;
constexpr int kQueriesPerTask = 8 * kAttentionRows;
constexpr int kRunBytes = 16 << 10;  // of each page, that a task reads if it can
constexpr int kLeastTasks = 4;       // for each thread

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

  // The keys from `start`, of a request that has `num_keys`.
  KeyBlock(HeadCache<Stored> cache, int start, int num_keys)
      : head_size(cache.cache.head_size), values_offset(cache.values_offset()) {
    for (int group = 0; group < kBlockGroups; ++group) {
      const int position = start + group * kGroupSize;
      groups[group] = position < num_keys ? cache.keys(position) : groups[0];
      if (std::is_same_v<Stored, int8_t> && position < num_keys)
        scales[group] = cache.scales(position);
    }
  }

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

  // Scores the first `count` keys, rounded up to a tile. This and `mix` fetch as much as they read.
  template <int kRows>
  void score(float* scores, const float* queries, int count, CacheFetcher& ahead) const {
    for (int first = 0; first < count; first += kTileWidth) {
      KeyVectors<Stored> keys;
      UNROLL
      for (int v = 0; v < kAttentionVecs; ++v) {
        const int key = first + v * kLanes;
        keys.starts[v] = groups[key / kGroupSize] + key % kGroupSize;
      }
      Vec sums[kRows][kAttentionVecs];
      clear_tile(sums);
      for (int dim = 0; dim < head_size; dim += kMaxLanes) {
        ahead.step(kMaxLanes * kTileWidth * sizeof(Stored));
        accumulate(sums, queries + dim, head_size, kMaxLanes, keys);
        UNROLL
        for (const Stored*& start : keys.starts) start += kMaxLanes * kGroupSize;
      }
      store_tile(scores + first, kBlockKeys, sums);
    }
  }

  // Adds the values of keys [first, end), weighted, to each row of `out`.
  template <int kRows>
  void mix(float* out, const float* weights, int first, int end, CacheFetcher& ahead) const {
    int dim = 0;
    for (; dim + kTileWidth <= head_size; dim += kTileWidth) {
      mix_dims<kRows, kAttentionVecs>(out, weights, first, end, dim, ahead);
    }
    for (; dim < head_size; dim += kLanes) mix_dims<kRows, 1>(out, weights, first, end, dim, ahead);
  }

 private:
  template <int kRows, int kVecs>
  void mix_dims(float* out, const float* weights, int first, int end, int dim,
                CacheFetcher& ahead) const {
    Vec sums[kRows][kVecs];
    load_tile(sums, out + dim, head_size);
    for (int key = first; key < end;) {
      const int slot = key % kGroupSize, count = std::min(end - key, kGroupSize - slot);
      const Stored* start = groups[key / kGroupSize] + values_offset + slot * head_size + dim;
      ahead.step(kGroupSize * kVecs * kLanes * sizeof(Stored));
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

// Some of a chunk's queries, for each of some neighbouring cache heads. One head's queries are
// numbered token by token, then by the query heads that share it.
struct AttentionTask {
  const Chunk* chunk;
  int first_token;  // the chunk's, in the batch
  int first_query, num_queries, first_head, num_heads;
  int group, window;  // the query heads for each cache head, and as in AttentionOptions

  int num_visible(int query) const { return chunk->start + (first_query + query) / group + 1; }
  int first_seen(int query) const { return window ? std::max(0, num_visible(query) - window) : 0; }
  int num_keys() const { return num_visible(num_queries - 1); }
  int first_block() const { return first_seen(0) / kBlockKeys * kBlockKeys; }
  int token(int query) const { return first_token + (first_query + query) / group; }
  int query_head(int head, int query) const {
    return (first_head + head) * group + (first_query + query) % group;
  }
  CacheFetcher fetcher(const Cache& cache, int start) const {
    const int first = std::max(start, first_seen(0)),
              end = std::min(start + kBlockKeys, num_keys());
    return {cache, chunk->row, first_head, num_heads, first, end};
  }
};

// Takes one head's queries through the block of keys from `start`.
template <class Stored>
void attend_to_block(const AttentionTask& task, HeadCache<Stored> cache, int start, float softcap,
                     const float* queries, float* sums, Softmax* softmaxes, CacheFetcher& ahead) {
  const KeyBlock<Stored> block(cache, start, task.num_keys());
  const int size = block.head_size;
  alignas(64) float scores[kAttentionRows * kBlockKeys];
  int query = 0;
  while (task.num_visible(query) <= start) ++query;
  for (; query < task.num_queries; query += kAttentionRows) {
    if (task.first_seen(query) >= start + kBlockKeys) break;
    const int num_rows = std::min(kAttentionRows, task.num_queries - query);
    with_constant<kAttentionRows>(num_rows, [&](auto rows) {
      constexpr int kRows = rows.value;
      int firsts[kRows], ends[kRows];  // of the block's keys that each row sees
      for (int r = 0; r < kRows; ++r) {
        firsts[r] = std::max(0, task.first_seen(query + r) - start);
        ends[r] = std::min(kBlockKeys, task.num_visible(query + r) - start);
      }
      float* tile = sums + query * size;
      block.template score<kRows>(scores, queries + query * size, ends[kRows - 1], ahead);
      for (int r = 0; r < kRows; ++r) {
        float* own = scores + r * kBlockKeys;
        block.scale(own, firsts[r], ends[r], 0);
        if (softcap) cap_scores(own, ends[r], softcap);
        softmaxes[query + r].merge(own, firsts[r], ends[r], tile + r * size, size);
        block.scale(own, firsts[r], ends[r], cache.cache.page_size);
      }
      // Pages before the window may belong to another request by now, and hold NaN. Their scores
      // have been replaced, and their values must not be multiplied, even by zero.
      block.template mix<kRows>(tile, scores, firsts[0], ends[0], ahead);
      for (int r = 1; r < kRows; ++r) {
        if (ends[r] > ends[0])
          block.template mix<1>(tile + r * size, scores + r * kBlockKeys, ends[0], ends[r], ahead);
      }
    });
  }
}

// Each block is fetched during the one before. During the last, `afterwards` goes on.
void run_task(const AttentionTask& task, Rows out, Rows qkv, const Cache& cache,
              AttentionOptions options, CacheFetcher afterwards, Commit& commit) {
  const int size = cache.head_size;
  alignas(64) float queries[kQueriesPerTask * kMaxHeadSize], sums[kQueriesPerTask * kMaxHeadSize];
  Softmax softmaxes[kQueriesPerTask];
  const auto for_each_query = [&](const auto& body) {
    for (int head = 0, index = 0; head < task.num_heads; ++head) {
      for (int query = 0; query < task.num_queries; ++query, ++index) {
        body(index, task.token(query), task.query_head(head, query));
      }
    }
  };

  const float scale = 1.f / std::sqrt(static_cast<float>(size));
  for_each_query([&](int index, int token, int head) {
    if (options.sinks) softmaxes[index] = {options.sinks[head], 1};
    for (int i = 0; i < size; i += kLanes) {
      store(queries + index * size + i, load(qkv[token] + head * size + i) * scale);
      store(sums + index * size + i, Vec{});
    }
  });

  for (int start = task.first_block(), end = task.num_keys(); start < end; start += kBlockKeys) {
    const int next = start + kBlockKeys;
    CacheFetcher ahead = next < end ? task.fetcher(cache, next) : afterwards;
    for (int head = 0; head < task.num_heads; ++head) {
      const int first = head * task.num_queries;
      with_head_cache(cache, cache.page_table[task.chunk->row], task.first_head + head,
                      [&](auto own) {
                        attend_to_block(task, own, start, options.softcap, queries + first * size,
                                        sums + first * size, softmaxes + first, ahead);
                      });
    }
    ahead.finish();
  }

  if (!commit()) return;
  for_each_query([&](int index, int token, int head) {
    const float share = 1.f / softmaxes[index].total;
    for (int i = 0; i < size; i += kLanes) {
      store(out[token] + head * size + i, load(sums + index * size + i) * share);
    }
  });
}

// A task takes several heads if it has room for their queries, and every thread still gets a few
// tasks. They go head by head, so that a prefix which requests share is still cached when the next
// request reads it.
std::vector<AttentionTask> attention_tasks(const Step& step, const Cache& cache, int group,
                                           int window, int num_threads) {
  const int num_chunks = static_cast<int>(step.chunks.size());
  const int most = std::min(kRunBytes / cache.head_bytes(),
                            num_chunks * cache.num_heads / (kLeastTasks * num_threads));
  const int run = ceil_div(cache.num_heads, ceil_div(cache.num_heads, std::max(most, 1)));
  std::vector<AttentionTask> tasks;
  for (int first_head = 0; first_head < cache.num_heads; first_head += run) {
    const int end = std::min(cache.num_heads, first_head + run);
    for (int index = 0; index < num_chunks; ++index) {
      const int num_queries = step.chunks[index].count * group;
      const int num_heads = std::max(1, kQueriesPerTask / num_queries);
      for (int head = first_head; head < end; head += num_heads) {
        for (int first = 0; first < num_queries; first += kQueriesPerTask) {
          tasks.push_back({&step.chunks[index], step.first_tokens[index], first,
                           std::min(kQueriesPerTask, num_queries - first), head,
                           std::min(num_heads, end - head), group, window});
        }
      }
    }
  }
  return tasks;
}

void attend(Member& team, const Step& step, Rows out, Rows qkv, const Cache& cache,
            AttentionOptions options) {
  const int group = out.width / cache.head_size / cache.num_heads;
  const auto tasks = attention_tasks(step, cache, group, options.window, team.team_size());
  const int num_tasks = static_cast<int>(tasks.size());
  const auto first_block_of = [&](int index) {
    return index < num_tasks ? tasks[index].fetcher(cache, tasks[index].first_block())
                             : CacheFetcher{};
  };
  int fetched = -1;  // the task whose first block this thread has fetched
  team.for_each_repeatable(num_tasks, [&](int index, Commit& commit) {
    if (index != fetched) first_block_of(index).finish();
    fetched = index + 1;
    run_task(tasks[index], out, qkv, cache, options, first_block_of(fetched), commit);
  });
}
