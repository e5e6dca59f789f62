// Addressing the paged cache, and writing a step's keys and values to it.

constexpr int kGroupSize = kMaxLanes;  // positions whose keys are stored side by side

// One request's keys and values for one head. `Stored` is float, uint16_t for fp16, or int8_t.
template <class Stored>
struct HeadCache {
  const Cache& cache;
  const int32_t* pages;
  int head;

  // The group that holds `position`, as [dim][position in the group].
  Stored* keys(int position) const {
    return in_page(position) + first_slot(position) * cache.head_size;
  }
  // In int8, the scales of that group's keys. Those of its values are a page's size further.
  float* scales(int position) const {
    return reinterpret_cast<float*>(in_page(position) + 2 * values_offset()) + first_slot(position);
  }
  // From a group's keys to its values, which are [position in the group][dim].
  int values_offset() const { return cache.page_size * cache.head_size; }

  Stored* in_page(int position) const {
    uint8_t* page = cache.pages[pages[position / cache.page_size]];
    return reinterpret_cast<Stored*>(page + head * cache.head_bytes());
  }
  int first_slot(int position) const {
    return position % cache.page_size / kGroupSize * kGroupSize;
  }
};

// Fetches the keys and values of some neighbouring heads, a little at a time and in the order of
// their addresses. Memory gives long runs much faster than one head's part of each page.
class CacheFetcher {
 public:
  CacheFetcher() = default;
  CacheFetcher(const Cache& cache, int row, int first_head, int num_heads, int first, int end)
      : start_(cache.pages.data + first_head * cache.head_bytes()),
        page_stride_(cache.pages.stride),
        run_bytes_(num_heads * cache.head_bytes()),
        page_(cache.page_table[row] + first / cache.page_size),
        end_(cache.page_table[row] + ceil_div(end, cache.page_size)) {}

  INLINE void step(int num_bytes) {
    if (page_ >= end_) return;
    const auto run = reinterpret_cast<uintptr_t>(start_ + *page_ * page_stride_);
    const int end = std::min(run_bytes_, offset_ + num_bytes);
    for (int byte = offset_; byte < end; byte += 64) fetch_line<false>(run + byte);
    offset_ = end == run_bytes_ ? 0 : end;
    page_ += end == run_bytes_;
  }
  void finish() {
    while (page_ < end_) step(run_bytes_);
  }

 private:
  const uint8_t* start_ = nullptr;
  std::ptrdiff_t page_stride_ = 0;
  int run_bytes_ = 0, offset_ = 0;
  const int32_t *page_ = nullptr, *end_ = nullptr;
};

template <class Body>
INLINE void with_head_cache(const Cache& cache, const int32_t* pages, int head, const Body& body) {
  if (cache.format == Format::kFloat32) {
    body(HeadCache<float>{cache, pages, head});
  } else if (cache.format == Format::kFloat16) {
    body(HeadCache<uint16_t>{cache, pages, head});
  } else {
    body(HeadCache<int8_t>{cache, pages, head});
  }
}

INLINE void rotate(float* head, const float* cos_sin, int head_size) {
  const int half = head_size / 2;
  for (int i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cos = cos_sin[i], sin = cos_sin[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

template <class Stored>
void store_position(HeadCache<Stored> to, int position, const float* key, const float* value) {
  constexpr float kLimit = std::is_same_v<Stored, float> ? kInfinity : kLargestHalf;
  const int size = to.cache.head_size, slot = position % kGroupSize;
  Stored* group = to.keys(position);
  Stored narrowed[kMaxHeadSize];
  for (int i = 0; i < size; i += kLanes) {
    store(narrowed + i, clamp(load(key + i), -kLimit, kLimit));
    store(group + to.values_offset() + slot * size + i, clamp(load(value + i), -kLimit, kLimit));
  }
  for (int i = 0; i < size; ++i) group[i * kGroupSize + slot] = narrowed[i];
}

// Writes every `stride`th byte. Returns the scale, which is NaN if a value isn't finite.
INLINE float round_head(int8_t* to, int stride, const float* from, int size) {
  Vec peaks = splat(1e-30f), zeros = {};
  for (int i = 0; i < size; i += kLanes) {
    peaks = max((Vec)((Bits)load(from + i) & 0x7fffffffu), peaks);
    zeros += load(from + i) * 0.f;
  }
  const float peak = max_of(peaks), factor = 127 / peak;
  for (int i = 0; i < size; ++i) {
    to[i * stride] =
        static_cast<int8_t>(std::bit_cast<uint32_t>(from[i] * factor + kRoundsToInteger));
  }
  return peak / 127 + sum_of(zeros);
}

void store_position(HeadCache<int8_t> to, int position, const float* key, const float* value) {
  const int size = to.cache.head_size, slot = position % kGroupSize;
  int8_t* group = to.keys(position);
  float* scales = to.scales(position) + slot;
  scales[0] = round_head(group + slot, kGroupSize, key, size);
  scales[to.cache.page_size] = round_head(group + to.values_offset() + slot * size, 1, value, size);
}

void rope_and_store(Member& team, const Step& step, Rows qkv, Table<const float> cos_sin,
                    const Cache& cache, bool stores) {
  const int size = cache.head_size, num_stored = stores ? cache.num_heads : 0;
  const int kv_width = num_stored * size;
  for_each_row(team, step.num_tokens(), [&](int i) {
    const int position = step.batch[i].position;
    const int32_t* pages = cache.page_table[step.batch[i].row];
    float* values = qkv[i] + qkv.width - kv_width;
    for (float* head = qkv[i]; head < values; head += size) rotate(head, cos_sin[position], size);
    for (int head = 0; head < num_stored; ++head) {
      const float *value = values + head * size, *key = value - kv_width;
      with_head_cache(cache, pages, head,
                      [&](auto own) { store_position(own, position, key, value); });
    }
  });
}
