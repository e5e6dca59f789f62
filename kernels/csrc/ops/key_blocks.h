// The arithmetic of attention on one block of keys, and how the blocks' results are merged.

constexpr int kBlockKeys = 256, kBlockGroups = kBlockKeys / kGroupSize;
constexpr int kTileWidth = kAttentionVecs * kLanes;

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

// One query's softmax over some keys: the highest score, and the sum of e^(score - peak).
struct Softmax {
  float peak = -kInfinity, total = 0;

  // Turns a block's scores into weights. The keys before `first` are outside the window.
  INLINE static Softmax of_block(float* scores, int first, int count) {
    if (first >= count) {
      std::fill(scores, scores + count, 0.f);
      return {};
    }
    std::fill(scores, scores + first, -kInfinity);
    const int last = (count - 1) / kLanes * kLanes;
    store(scores + last, lane_numbers() < count - last ? load(scores + last) : splat(-kInfinity));
    Vec peaks = splat(-kInfinity), sums = {};
    for (int i = 0; i < count; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = max_of(peaks);
    for (int i = 0; i < count; i += kLanes) {
      const Vec weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      sums += weights;
    }
    return {peak, sum_of(sums)};
  }
};

// The attention of some queries over the keys so far. A query's row holds its weighted sum of
// values, and then its softmax.
struct PartialAttention {
  float* data;
  int head_size;

  static constexpr int row_width(int head_size) { return head_size + kMaxLanes; }

  float* sums(int query) const { return data + query * row_width(head_size); }
  Softmax softmax(int query) const { return load_bytes<Softmax>(sums(query) + head_size); }
  PartialAttention from(int query) const { return {sums(query), head_size}; }

  INLINE void reset(int query, Softmax start) const {
    for (int i = 0; i < head_size; i += kLanes) store(sums(query) + i, Vec{});
    set(query, start);
  }

  // From the first row of `other`.
  INLINE void copy(int query, PartialAttention other) const {
    for (int i = 0; i < head_size; i += kLanes) store(sums(query) + i, load(other.data + i));
    set(query, other.softmax(0));
  }

  // Takes in the attention over further keys. Merging into an empty row copies that exactly.
  INLINE void merge(int query, Softmax added, const float* added_sums) const {
    if (added.total == 0) return;
    const Softmax own = softmax(query);
    const float peak = std::max(own.peak, added.peak);
    const Vec own_share = exp(splat(own.peak - peak)), added_share = exp(splat(added.peak - peak));
    float* to = sums(query);
    for (int i = 0; i < head_size; i += kLanes) {
      store(to + i, fma(load(to + i), own_share, load(added_sums + i) * added_share));
    }
    set(query, {peak, fma(splat(own.total), own_share, added.total * added_share)[0]});
  }

 private:
  void set(int query, Softmax softmax) const {
    std::memcpy(sums(query) + head_size, &softmax, sizeof softmax);
  }
};
