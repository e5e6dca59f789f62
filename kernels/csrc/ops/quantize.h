// Rounds activations to what a dot-product instruction takes: bytes, int16, or pairs of bf16.

// A run of one row's inputs, as bytes with a scale of their own. A few inputs are hundreds of times
// larger than the rest, so one scale for a whole row would lose the others.
struct ByteBlock {
  int32_t words[kBlockInputs / 4];
  float scale;  // not finite if an input isn't
  // A weight's code is offset from its value, which adds a multiple of the inputs' sum to a dot
  // product. These take that out, for each group of codes in the block. If the matrix has minimums,
  // they are floats that hold minus the sum. Otherwise they are what the integer products start at.
  int32_t offsets[2];
};
static_assert(sizeof(ByteBlock) == 4 * kBlockWords);
constexpr int kScaleWord = offsetof(ByteBlock, scale) / 4;
constexpr int kOffsetWord = offsetof(ByteBlock, offsets) / 4;

// Some processors sum pairs of products in 16 bits. This many lines of codes fit in those.
template <class Dots>
constexpr int lines_in_16_bits(Code code) {
  if (!requires { &Dots::byte_pairs; } || code == Code::kInt8) return 0;
  return code == Code::kInt4 ? 8 : code == Code::kInt6 ? 2 : 4;
}

// What a weight of zero counts as in this processor's dot products.
template <class Dots>
int zero_of(const Matrix& matrix) {
  const Code code = matrix.coding.code;
  const int stored = !matrix.has_codes() ? 128 : stored_zero(matrix.coding);
  return Dots::kKeepsBias || lines_in_16_bits<Dots>(code) ? stored : stored - 128;
}

INLINE void round_to_bytes(float* to, const float* from, const Coding& coding, int zero) {
  // As integers, the sizes of floats keep their order, and NaN is the largest.
  Ints sizes = (Ints)splat(1e-30f), sums[2] = {};
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    sizes = max((Ints)load(from + i) & 0x7fffffff, sizes);
  }
  const float peak = std::bit_cast<float>(max_of(sizes)), factor = 127 / peak;
  int32_t levels[kBlockInputs];
  UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Ints own = (Ints)((Bits)(load(from + i) * factor + kRoundsToInteger) << 24) >> 24;
    std::memcpy(levels + i, &own, sizeof own);
    sums[2 * i / kBlockInputs] += own;
  }
  // GCC vectorizes this loop, and not a conversion of vectors.
  for (int i = 0; i < kBlockInputs; ++i) reinterpret_cast<int8_t*>(to)[i] = levels[i];
  const float scale = to[kScaleWord] = peak / 127;
  const auto store_offset = [&](int group, int sum) {
    const float offset = coding.has_minimums() ? -scale * static_cast<float>(sum)
                                               : std::bit_cast<float>(-zero * sum);
    std::memcpy(to + kOffsetWord + group, &offset, sizeof offset);
  };
  if (group_inputs(coding.code) == kBlockInputs) return store_offset(0, sum_of(sums[0] + sums[1]));
  store_offset(0, sum_of(sums[0]));
  store_offset(1, sum_of(sums[1]));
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

template <class Dots>
void quantize_row(float* to, const float* x, int width, const Matrix& matrix) {
  const Format format = matrix.format;
  const Coding coding = matrix.coding;
  const int zero = zero_of<Dots>(matrix);
  const int size = is_int16(format) ? kGroupInputs : kBlockInputs;
  for (int first = 0; first < width; first += size) {
    const float* from = x + first;
    const int count = std::min(size, width - first);
    const int whole = ceil_div(count, kBlockInputs) * kBlockInputs;
    float padded[kGroupInputs];
    if (count < whole) {
      std::fill(std::copy(from, from + count, padded), padded + whole, 0.f);
      from = padded;
    }
    if (format == Format::kInt8 || format == Format::kIntegerCodes) {
      round_to_bytes(to + first / kBlockInputs * kBlockWords, from, coding, zero);
    } else if (is_int16(format)) {
      round_to_shorts(to + first / 2 + first / kGroupInputs, from, whole);
    } else {
      round_to_pairs(to + first / 2, from);
    }
  }
}

// Follows a row of ByteBlocks with another, which has what they have lost of `x`. Most of that is
// lost in the few blocks with outliers. The others get a scale of zero, and are never multiplied.
template <class Dots>
void quantize_remainder(float* row, const float* x, int width, const Matrix& matrix) {
  const int num_blocks = ceil_div(width, kBlockInputs);
  float total = 0;
  for (int index = 0; index < num_blocks; ++index) total += row[index * kBlockWords + kScaleWord];
  for (int index = 0; index < num_blocks; ++index) {
    const auto block = load_bytes<ByteBlock>(row + index * kBlockWords);
    float* to = row + (num_blocks + index) * kBlockWords;
    to[kScaleWord] = 0;
    if (!(block.scale > 1.5f * total / num_blocks)) continue;
    const auto* levels = reinterpret_cast<const int8_t*>(block.words);
    float rest[kBlockInputs] = {};
    for (int i = 0, first = index * kBlockInputs; i < std::min(kBlockInputs, width - first); ++i) {
      rest[i] = x[first + i] - block.scale * levels[i];
    }
    round_to_bytes(to, rest, matrix.coding, zero_of<Dots>(matrix));
  }
}

constexpr int kRepeatedRows = 16;  // the most that all threads together round for themselves

// Each thread rounds a few rows for itself, which is quicker than waiting for another to do it.
// The more threads there are, the shorter the matmul is, and the fewer rows are worth repeating.
template <class Dots>
Rows quantize_rows(Member& team, int num_rows, Rows out, Rows x, const Matrix& matrix) {
  const auto quantize = [&](int row) {
    quantize_row<Dots>(out[row], x[row], x.width, matrix);
    if (matrix.has_fine_inputs) quantize_remainder<Dots>(out[row], x[row], x.width, matrix);
  };
  if (num_rows > ceil_div(kRepeatedRows, team.team_size())) {
    for_each_row(team, num_rows, quantize);
    return out;
  }
  static thread_local std::vector<float> own;
  own.resize(std::max<size_t>(own.size(), num_rows * out.stride));
  out.data = own.data();
  for (int row = 0; row < num_rows; ++row) quantize(row);
  return out;
}
