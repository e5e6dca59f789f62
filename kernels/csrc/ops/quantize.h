// Rounds activations to what a dot-product instruction takes: bytes, int16, or pairs of bf16.

constexpr float kRoundsToInteger = 0x1.8p23f;  // adding it leaves an integer in the low bits

// A run of one row's inputs, as bytes with a scale of their own. A few inputs are hundreds of times
// larger than the rest, so one scale for a whole row would lose the others.
struct ByteBlock {
  int32_t words[kBlockInputs / 4];
  float scale;     // NaN if an input isn't finite
  int32_t offset;  // takes out what the 128 in each stored weight adds to a sum
};
static_assert(sizeof(ByteBlock) == 4 * kBlockWords);

// The same for integer codes, whose groups have offsets. Those multiply sums of the rounded inputs.
struct SummedBlock {
  int32_t words[kBlockInputs / 4];
  float scale;
  float minus_sum, minus_sums[2];  // of the block, and of each half
};
static_assert(sizeof(SummedBlock) == 4 * kSummedBlockWords);

template <class Block>
INLINE void round_to_bytes(float* to, const float* from) {
  Vec peaks = splat(1e-30f), zeros = {}, sums[2] = {};
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    peaks = max((Vec)((Bits)load(from + i) & 0x7fffffffu), peaks);
    zeros += load(from + i) * 0.f;
  }
  const float peak = max_of(peaks), factor = 127 / peak;
  uint32_t levels[kBlockInputs];
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec scaled = load(from + i) * factor;
    const Vec shifted = (scaled == scaled ? scaled : Vec{}) + kRoundsToInteger;
    std::memcpy(levels + i, &shifted, sizeof shifted);
    sums[2 * i / kBlockInputs] += shifted - kRoundsToInteger;
  }
  // GCC vectorizes this loop, and not a conversion of vectors.
  for (int i = 0; i < kBlockInputs; ++i) reinterpret_cast<unsigned char*>(to)[i] = levels[i];
  const float scale = to[offsetof(Block, scale) / 4] = peak / 127 + sum_of(zeros);
  if constexpr (std::is_same_v<Block, ByteBlock>) {
    const int32_t offset = -128 * static_cast<int32_t>(sum_of(sums[0] + sums[1]));
    std::memcpy(to + offsetof(Block, offset) / 4, &offset, sizeof offset);
  } else {
    const float first = sum_of(sums[0]), second = sum_of(sums[1]);
    const float all[] = {-scale * (first + second), -scale * first, -scale * second};
    std::memcpy(to + offsetof(Block, minus_sum) / 4, all, sizeof all);
  }
}

INLINE void round_to_pairs(float* to, const float* from) {
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec values = load(from + i);
    const Bits bits = (Bits)values, nearest = bits + 0x7fff + (bits >> 16 & 1);
    const Halves halves =
        __builtin_convertvector((values == values ? nearest : bits) >> 16, Halves);
    std::memcpy(to + i / 2, &halves, sizeof halves);
  }
}

// Writes a scale, which isn't finite if an input isn't, and then `count` inputs as int16.
INLINE void round_to_shorts(float* to, const float* from, int count) {
  to[0] = std::sqrt(sum_of_squares(from, count, 1e-30f)) / kMaxInputNorm;
  const Vec factor = splat(1 / to[0]);
  for (int i = 0; i < count; i += kLanes) {
    const Vec shifted = fma(load(from + i), factor, splat(kRoundsToInteger));
    const Halves levels = __builtin_convertvector((Bits)shifted, Halves);
    std::memcpy(to + 1 + i / 2, &levels, sizeof levels);
  }
}

void quantize_row(float* to, const float* x, int width, Format format) {
  const int size = format == Format::kInt16 ? kGroupInputs : kBlockInputs;
  for (int first = 0; first < width; first += size) {
    const float* from = x + first;
    const int count = std::min(size, width - first);
    const int whole = ceil_div(count, kBlockInputs) * kBlockInputs;
    float padded[kGroupInputs];
    if (count < whole) {
      std::fill(std::copy(from, from + count, padded), padded + whole, 0.f);
      from = padded;
    }
    if (format == Format::kInt8) {
      round_to_bytes<ByteBlock>(to + first / kBlockInputs * kBlockWords, from);
    } else if (format == Format::kIntegerCodes) {
      round_to_bytes<SummedBlock>(to + first / kBlockInputs * kSummedBlockWords, from);
    } else if (format == Format::kInt16) {
      round_to_shorts(to + first / 2 + first / kGroupInputs, from, whole);
    } else {
      round_to_pairs(to + first / 2, from);
    }
  }
}

// Follows a row of SummedBlocks with another, which has what they have lost of `x`. Most of that is
// lost in the few blocks with outliers. The others get a scale of zero, and are never multiplied.
void quantize_remainder(float* row, const float* x, int width) {
  constexpr int kScale = offsetof(SummedBlock, scale) / 4;
  const int num_blocks = ceil_div(width, kBlockInputs);
  float total = 0;
  for (int index = 0; index < num_blocks; ++index) total += row[index * kSummedBlockWords + kScale];
  for (int index = 0; index < num_blocks; ++index) {
    const auto block = load_bytes<SummedBlock>(row + index * kSummedBlockWords);
    float* to = row + (num_blocks + index) * kSummedBlockWords;
    to[kScale] = 0;
    if (!(block.scale > 1.5f * total / num_blocks)) continue;
    const auto* levels = reinterpret_cast<const int8_t*>(block.words);
    float rest[kBlockInputs] = {};
    for (int i = 0, first = index * kBlockInputs; i < std::min(kBlockInputs, width - first); ++i) {
      rest[i] = x[first + i] - block.scale * levels[i];
    }
    round_to_bytes<SummedBlock>(to, rest);
  }
}

// Each thread rounds a few rows for itself, which is quicker than waiting for another to do it.
Rows quantize_rows(Member& team, int num_rows, Rows out, Rows x, const Matrix& matrix) {
  const auto quantize = [&](int row) {
    quantize_row(out[row], x[row], x.width, matrix.format);
    if (matrix.has_fine_inputs) quantize_remainder(out[row], x[row], x.width);
  };
  if (num_rows > kRowsPerTask) {
    for_each_row(team, num_rows, quantize);
    return out;
  }
  static thread_local std::vector<float> own;
  own.resize(std::max<size_t>(own.size(), num_rows * out.stride));
  out.data = own.data();
  for (int row = 0; row < num_rows; ++row) quantize(row);
  return out;
}
