// Causal attention over the paged cache, for any mix of prompt chunks and decoded tokens.
//
// Keys are read in blocks at fixed positions. Each block's attention is computed by itself, and the
// blocks are merged in order, so the result is the same whether one thread takes them or several. A
// query never multiplies by a later position, and by one before its window only with a weight of
// zero. So it doesn't matter what shares its tile or what a free slot holds.
//
// Requests that share a prefix go through its blocks together, and each then goes on from there.

constexpr int kQueriesPerTask = 8 * kAttentionRows;
constexpr int kTaskFloats = kQueriesPerTask * PartialAttention::row_width(kMaxHeadSize);
constexpr int kRunBytes = 16 << 10;  // of each page, that a task reads if it can
constexpr int kLeastTasks = 4;       // for each thread, for neighbouring heads to share a task

// Some of a chunk's queries, for each of some neighbouring cache heads. One head's queries are
// numbered token by token, then by the query heads that share it.
struct AttentionTask {
  const Chunk* chunk;
  int first_token;  // the chunk's, in the batch
  int first_query, num_queries, first_head, num_heads;
  int group, window;  // the query heads for each cache head, and as in AttentionOptions
  // The prefix that the chunk shares, if any. A task that `is_of_prefix` takes only its keys, for
  // the queries of all that share it. The chunk's own tasks take the keys after it.
  const SharedPrefix* prefix = nullptr;
  bool is_of_prefix = false;

  int num_visible(int query) const {
    return is_of_prefix ? prefix->length : chunk->start + (first_query + query) / group + 1;
  }
  int first_seen(int query) const { return window ? std::max(0, num_visible(query) - window) : 0; }
  int num_keys() const { return num_visible(num_queries - 1); }
  int first_block() const {
    return prefix && !is_of_prefix ? prefix->length : first_seen(0) / kBlockKeys * kBlockKeys;
  }
  int token(int query) const {
    const int index = (first_query + query) / group;
    return is_of_prefix ? prefix->tokens[index] : first_token + index;
  }
  int num_blocks() const { return ceil_div(num_keys() - first_block(), kBlockKeys); }
  int num_floats(int head_size) const {
    return num_heads * num_queries * PartialAttention::row_width(head_size);
  }
  // Calls `body(index, token, query_head)`.
  INLINE void for_each_query(const auto& body) const {
    for (int head = first_head, index = 0; head < first_head + num_heads; ++head) {
      for (int query = 0; query < num_queries; ++query, ++index) {
        body(index, token(query), head * group + (first_query + query) % group);
      }
    }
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
                     const float* queries, PartialAttention partial, CacheFetcher& ahead) {
  const KeyBlock<Stored> block(cache, start, task.num_keys());
  const int size = block.head_size;
  alignas(64) float scores[kAttentionRows * kBlockKeys], tile[kAttentionRows * kMaxHeadSize];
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
      Softmax softmaxes[kRows];
      for (int i = 0; i < kRows * size; i += kLanes) store(tile + i, Vec{});
      block.template score<kRows>(scores, queries + query * size, ends[kRows - 1], ahead);
      for (int r = 0; r < kRows; ++r) {
        float* own = scores + r * kBlockKeys;
        block.scale(own, firsts[r], ends[r], 0);
        if (softcap) cap_scores(own, ends[r], softcap);
        softmaxes[r] = Softmax::of_block(own, firsts[r], ends[r]);
        block.scale(own, firsts[r], ends[r], cache.cache.page_size);
      }
      // Pages before the window may belong to another request by now, and hold NaN. Their scores
      // have been replaced, and their values must not be multiplied, even by zero.
      block.template mix<kRows>(tile, scores, firsts[0], ends[0], ahead);
      for (int r = 1; r < kRows; ++r) {
        if (ends[r] > ends[0])
          block.template mix<1>(tile + r * size, scores + r * kBlockKeys, ends[0], ends[r], ahead);
      }
      for (int r = 0; r < kRows; ++r) partial.merge(query + r, softmaxes[r], tile + r * size);
    });
  }
}

// Takes a task's queries through the keys from `start` to `end`. Each block is fetched during the
// one before. During the last, `afterwards` goes on.
void attend_to_keys(const AttentionTask& task, int start, int end, PartialAttention partial,
                    Rows qkv, const Cache& cache, float softcap, CacheFetcher afterwards) {
  const int size = cache.head_size;
  const float scale = 1.f / std::sqrt(static_cast<float>(size));
  alignas(64) float queries[kQueriesPerTask * kMaxHeadSize];
  task.for_each_query([&](int index, int token, int head) {
    for (int i = 0; i < size; i += kLanes) {
      store(queries + index * size + i, load(qkv[token] + head * size + i) * scale);
    }
  });
  for (; start < end; start += kBlockKeys) {
    const int next = start + kBlockKeys;
    CacheFetcher ahead = next < end ? task.fetcher(cache, next) : afterwards;
    for (int head = 0; head < task.num_heads; ++head) {
      const int first = head * task.num_queries;
      with_head_cache(cache, cache.page_table[task.chunk->row], task.first_head + head,
                      [&](auto own) {
                        attend_to_block(task, own, start, softcap, queries + first * size,
                                        partial.from(first), ahead);
                      });
    }
    ahead.finish();
  }
}

// A sink is a score that has no value.
void reset(const AttentionTask& task, PartialAttention partial, const float* sinks) {
  task.for_each_query([&](int index, int, int head) {
    partial.reset(index, sinks ? Softmax{sinks[head], 1} : Softmax{});
  });
}

// Starts a task from the attention over its shared prefix or, without one, from nothing.
void begin(const AttentionTask& task, PartialAttention partial, const SharedPrefixes& shared,
           const float* sinks) {
  if (!task.prefix || task.is_of_prefix) return reset(task, partial, sinks);
  task.for_each_query(
      [&](int index, int token, int head) { partial.copy(index, shared.result(token, head)); });
}

void write_output(const AttentionTask& task, Rows out, PartialAttention whole) {
  const int size = whole.head_size;
  task.for_each_query([&](int index, int token, int head) {
    const float share = 1.f / whole.softmax(index).total;
    for (int i = 0; i < size; i += kLanes) {
      store(out[token] + head * size + i, load(whole.sums(index) + i) * share);
    }
  });
}

// A task takes several heads if it has room for their queries, and every thread still gets a few
// tasks. They go head by head, so that keys which two requests read are still cached for the
// second.
std::vector<AttentionTask> attention_tasks(const Step& step, const Cache& cache, int group,
                                           AttentionOptions options, const SharedPrefixes& shared,
                                           int num_threads) {
  const int num_chunks = static_cast<int>(step.chunks.size());
  const int most = std::min(kRunBytes / cache.head_bytes(),
                            num_chunks * cache.num_heads / (kLeastTasks * num_threads));
  const int run = ceil_div(cache.num_heads, ceil_div(cache.num_heads, std::max(most, 1)));
  std::vector<AttentionTask> tasks;
  for (int first_head = 0; first_head < cache.num_heads; first_head += run) {
    const int end = std::min(cache.num_heads, first_head + run);
    for (int index = 0; index < num_chunks; ++index) {
      const Chunk& chunk = step.chunks[index];
      const int last = chunk.count * group;
      const int num_queries = options.is_for_logits ? chunk.num_logits * group : last;
      if (num_queries == 0) continue;
      const int num_heads = std::max(1, kQueriesPerTask / num_queries);
      for (int head = first_head; head < end; head += num_heads) {
        for (int first = last - num_queries; first < last; first += kQueriesPerTask) {
          tasks.push_back({&chunk, step.first_tokens[index], first,
                           std::min(kQueriesPerTask, last - first), head,
                           std::min(num_heads, end - head), group, options.window,
                           shared.of_chunk(index)});
        }
      }
    }
  }
  return tasks;
}

// A task takes one head, and as many of the sharers' queries as leave every thread some tasks.
std::vector<AttentionTask> prefix_tasks(const SharedPrefixes& shared, const Cache& cache, int group,
                                        int num_threads) {
  std::vector<AttentionTask> tasks;
  for (const SharedPrefix& prefix : shared.all()) {
    const int num_queries = static_cast<int>(prefix.tokens.size()) * group;
    const int num_parts = num_threads / std::gcd(num_threads, cache.num_heads);
    const int num_tiles = ceil_div(num_queries, kAttentionRows * num_parts);
    const int most = std::min(kQueriesPerTask, num_tiles * kAttentionRows);
    for (int head = 0; head < cache.num_heads; ++head) {
      for (int first = 0; first < num_queries; first += most) {
        tasks.push_back({prefix.chunk, 0, first, std::min(most, num_queries - first), head, 1,
                         group, 0, &prefix, true});
      }
    }
  }
  return tasks;
}

// Calls `body(index, afterwards, commit)`. `fetcher_of(index)` fetches the first block that a task
// reads, and `afterwards` is the next task's.
void for_each_fetched(Member& team, int count, const auto& fetcher_of, const auto& body) {
  int fetched = -1;  // the task whose first block this thread has fetched
  team.for_each_repeatable(count, [&](int index, Commit& commit) {
    if (index != fetched) fetcher_of(index).finish();
    fetched = index + 1;
    body(index, fetched < count ? fetcher_of(fetched) : CacheFetcher{}, commit);
  });
}

// One request's decode step has only a task for each cache head, which leaves most of a large
// machine idle. So each block of keys becomes a task, and a second loop merges them. Returns false,
// with nothing done, if there is nothing to split or the blocks' results don't fit in the scratch.
bool attend_with_split_keys(Member& team, std::span<const AttentionTask> tasks,
                            const SharedPrefixes& shared, Rows out, Rows qkv, const Cache& cache,
                            AttentionOptions options) {
  const int size = cache.head_size;
  const std::span<float> scratch = shared.free_scratch();
  std::vector<int> first_pieces{0};  // a piece is one block of one task
  std::vector<size_t> offsets{0};    // of each task's results
  for (const AttentionTask& task : tasks) {
    first_pieces.push_back(first_pieces.back() + task.num_blocks());
    offsets.push_back(offsets.back() + size_t{1} * task.num_blocks() * task.num_floats(size));
  }
  const int num_tasks = static_cast<int>(tasks.size()), num_pieces = first_pieces.back();
  if (num_pieces == num_tasks || offsets.back() > scratch.size()) return false;

  struct Piece {
    const AttentionTask& task;
    int start;
    PartialAttention result;
  };
  const auto piece = [&](int index) {
    const auto owner = std::ranges::upper_bound(first_pieces, index) - first_pieces.begin() - 1;
    const AttentionTask& task = tasks[owner];
    const int block = index - first_pieces[owner];
    float* result = &scratch[offsets[owner] + block * task.num_floats(size)];
    return Piece{task, task.first_block() + block * kBlockKeys, {result, size}};
  };
  const auto fetcher_of = [&](int index) {
    const Piece own = piece(index);
    return own.task.fetcher(cache, own.start);
  };
  alignas(64) float floats[kTaskFloats];
  const PartialAttention partial{floats, size};
  for_each_fetched(team, num_pieces, fetcher_of, [&](int index, auto afterwards, Commit& commit) {
    const auto [task, start, result] = piece(index);
    reset(task, partial, nullptr);
    attend_to_keys(task, start, start + 1, partial, qkv, cache, options.softcap, afterwards);
    if (commit()) std::copy_n(floats, task.num_floats(size), result.data);
  });
  team.for_each(num_tasks, [&](int owner) {
    const AttentionTask& task = tasks[owner];
    begin(task, partial, shared, options.sinks);
    for (int index = first_pieces[owner]; index < first_pieces[owner + 1]; ++index) {
      const PartialAttention added = piece(index).result;
      task.for_each_query([&](int query, int, int) {
        partial.merge(query, added.softmax(query), added.sums(query));
      });
    }
    write_output(task, out, partial);
  });
  return true;
}

// Takes each task through all its keys.
void attend_with_whole_keys(Member& team, std::span<const AttentionTask> tasks,
                            const SharedPrefixes& shared, Rows out, Rows qkv, const Cache& cache,
                            AttentionOptions options) {
  const auto fetcher_of = [&](int index) {
    return tasks[index].fetcher(cache, tasks[index].first_block());
  };
  const int num_tasks = static_cast<int>(tasks.size());
  for_each_fetched(team, num_tasks, fetcher_of, [&](int index, auto afterwards, Commit& commit) {
    const AttentionTask& task = tasks[index];
    alignas(64) float floats[kTaskFloats];
    const PartialAttention partial{floats, cache.head_size};
    begin(task, partial, shared, options.sinks);
    attend_to_keys(task, task.first_block(), task.num_keys(), partial, qkv, cache, options.softcap,
                   afterwards);
    if (!commit()) return;
    if (!task.is_of_prefix) return write_output(task, out, partial);
    task.for_each_query([&](int query, int token, int head) {
      shared.result(token, head).copy(0, partial.from(query));
    });
  });
}

void attend(Member& team, const Step& step, Rows out, Rows qkv, const Cache& cache,
            AttentionOptions options) {
  const int num_heads = out.width / cache.head_size, group = num_heads / cache.num_heads;
  const int num_threads = team.team_size();
  // A longer chunk fills its tiles by itself. With a window, no two chunks need see the same keys.
  const int most_tokens = options.window ? 0 : (kQueriesPerTask - 1) / group;
  const SharedPrefixes shared(step, cache, num_heads, most_tokens, num_threads);
  const auto of_prefixes = prefix_tasks(shared, cache, group, num_threads);
  attend_with_whole_keys(team, of_prefixes, shared, out, qkv, cache, options);

  const auto tasks = attention_tasks(step, cache, group, options, shared, num_threads);
  const int num_tasks = static_cast<int>(tasks.size());
  const bool leaves_threads_idle = num_tasks < 2 * num_threads && num_tasks != num_threads;
  if (leaves_threads_idle &&
      attend_with_split_keys(team, tasks, shared, out, qkv, cache, options)) {
    return;
  }
  attend_with_whole_keys(team, tasks, shared, out, qkv, cache, options);
}
