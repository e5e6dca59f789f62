// Addressing the paged cache, and writing a step's keys and values to it.

constexpr int kGroupSize = kMaxLanes;  // positions whose keys are stored side by side

// One request's keys and values for one head. `Stored` is float, or uint16_t for fp16.
template <class Stored>
struct HeadCache {
  const Cache& cache;
  const int32_t* pages;
  int head;

  // The group that holds `position`, as [dim][position in the group].
  Stored* keys(int position) const {
    auto* page = reinterpret_cast<Stored*>(cache.pages[pages[position / cache.page_size]]);
    const int slot = position % cache.page_size / kGroupSize * kGroupSize;
    return page + (head * 2 * cache.page_size + slot) * cache.head_size;
  }
  // From a group's keys to its values, which are [position in the group][dim].
  int values_offset() const { return cache.page_size * cache.head_size; }
};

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
      if (cache.format == Format::kFloat32) {
        store_position<float>({cache, pages, head}, position, key, value);
      } else {
        store_position<uint16_t>({cache, pages, head}, position, key, value);
      }
    }
  });
}
