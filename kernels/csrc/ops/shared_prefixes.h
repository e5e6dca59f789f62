// Finds the chunks of a step whose requests begin with the same pages, so that attention can read
// those keys once for all of them.

struct SharedPrefix {
  const Chunk* chunk;       // any of those that share it
  int length;               // whole blocks of keys, all before each sharer's first token
  std::vector<int> tokens;  // the sharers', in the batch
};

// It follows from the step and the page table alone, so every thread finds the same.
class SharedPrefixes {
 public:
  // `num_heads` counts query heads. Only chunks of up to `most_tokens` take part.
  SharedPrefixes(const Step& step, const Cache& cache, int num_heads, int most_tokens,
                 int num_threads)
      : step_(step), cache_(cache), num_heads_(num_heads), num_threads_(num_threads) {
    std::vector<int> chunks;
    for (int index = 0; index < std::ssize(step.chunks); ++index) {
      const Chunk& chunk = step.chunks[index];
      if (chunk.start >= kBlockKeys && chunk.count <= most_tokens) chunks.push_back(index);
    }
    // In the order of their pages, the chunks that share a prefix are neighbours.
    std::ranges::sort(chunks, [&](int a, int b) {
      return std::ranges::lexicographical_compare(pages(a), pages(b));
    });
    std::vector<int> lengths;  // of what each has in common with the next
    for (size_t i = 1; i < chunks.size(); ++i) {
      lengths.push_back(common_length(chunks[i - 1], chunks[i]));
    }
    for (const Group& group : best_groups(chunks, lengths)) add(group);
  }

  std::span<const SharedPrefix> all() const { return prefixes_; }
  const SharedPrefix* of_chunk(int index) const {
    return sharers_.empty() || sharers_[index].prefix < 0 ? nullptr
                                                          : &prefixes_[sharers_[index].prefix];
  }
  // Room for one query's attention over its prefix.
  PartialAttention result(int token, int head) const {
    const int chunk = step_.batch[token].chunk;
    const int row = sharers_[chunk].first_result + token - step_.first_tokens[chunk];
    return PartialAttention{step_.scratch.data(), cache_.head_size}.from(row * num_heads_ + head);
  }
  std::span<float> free_scratch() const { return step_.scratch.subspan(num_floats(num_results_)); }

 private:
  struct Group {
    std::span<const int> chunks;
    int length;

    int64_t num_keys_saved() const { return (std::ssize(chunks) - 1) * length; }
  };
  struct Sharer {
    int prefix = -1, first_result = 0;
  };

  std::span<const int32_t> pages(int chunk) const {
    const Chunk& own = step_.chunks[chunk];
    return {cache_.page_table[own.row], static_cast<size_t>(own.start / cache_.page_size)};
  }
  int common_length(int a, int b) const {
    const auto num_pages = std::ranges::mismatch(pages(a), pages(b)).in1 - pages(a).begin();
    return static_cast<int>(num_pages) * cache_.page_size / kBlockKeys * kBlockKeys;
  }
  size_t num_floats(size_t num_tokens) const {
    return num_tokens * num_heads_ * PartialAttention::row_width(cache_.head_size);
  }

  // A chunk is in one group at most. So these are either one group with what they all share, such
  // as a system prompt, or several that share more, such as a document: whichever reads less.
  static std::vector<Group> best_groups(std::span<const int> chunks, std::span<const int> lengths) {
    if (lengths.empty()) return {};
    const Group whole{chunks, std::ranges::min(lengths)};
    std::vector<Group> parts;
    int64_t num_saved = 0;
    for (size_t first = 0, last = 0; last < chunks.size(); ++last) {
      if (last < lengths.size() && lengths[last] > whole.length) continue;
      for (const Group& part : best_groups(chunks.subspan(first, last + 1 - first),
                                           lengths.subspan(first, last - first))) {
        parts.push_back(part);
        num_saved += part.num_keys_saved();
      }
      first = last + 1;
    }
    return whole.num_keys_saved() > num_saved ? std::vector{whole} : parts;
  }

  // Chunks whose results find no room in the scratch read the prefix by themselves.
  void add(const Group& group) {
    SharedPrefix prefix{&step_.chunks[group.chunks[0]], group.length, {}};
    size_t num_chunks = 0;
    for (; num_chunks < group.chunks.size(); ++num_chunks) {
      const int index = group.chunks[num_chunks], count = step_.chunks[index].count;
      if (num_floats(num_results_ + prefix.tokens.size() + count) > step_.scratch.size()) break;
      for (int i = 0; i < count; ++i) prefix.tokens.push_back(step_.first_tokens[index] + i);
    }
    // A prefix's keys aren't split between threads, so it needs a tile of queries for each thread.
    const int num_queries = static_cast<int>(prefix.tokens.size()) * num_heads_ / cache_.num_heads;
    if (num_chunks < 2 || cache_.num_heads * ceil_div(num_queries, kAttentionRows) < num_threads_) {
      return;
    }
    sharers_.resize(step_.chunks.size());
    for (int index : group.chunks.first(num_chunks)) {
      sharers_[index] = {static_cast<int>(prefixes_.size()), num_results_};
      num_results_ += step_.chunks[index].count;
    }
    prefixes_.push_back(std::move(prefix));
  }

  const Step& step_;
  const Cache& cache_;
  const int num_heads_, num_threads_;
  std::vector<SharedPrefix> prefixes_;
  std::vector<Sharer> sharers_;  // for each chunk, once there is a prefix
  int num_results_ = 0;          // the tokens that have room in the scratch
};
