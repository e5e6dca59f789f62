// Quantized weights in panels: packing their codes and scales, and reading them back.
//
// A panel is a run of spans of kSpanInputs inputs. A span has its entries of each plane, as
// [entry][column], and then its blocks of 32 codes. A block is lines of one word for each column,
// and a word unpacks to the codes of four inputs, a byte each.

constexpr int kBlockLines = kBlockInputs / 4;  // once unpacked

// Codes of under 8 bits start with four lines of low nibbles, two unpacked lines in each. Any
// higher bits follow, with those of several unpacked lines in each byte.
template <Code kCode>
struct CodeBlocks {
  static constexpr int kBits = bits_of(kCode), kBytes = kBits * kLineBytes;
  static constexpr int kHighBits = kBits - 4;

  const uint8_t* start;

  static INLINE void pack(uint32_t (&words)[kBits], const uint8_t* codes) {
    uint32_t lines[kBlockLines];
    std::memcpy(lines, codes, sizeof lines);
    std::fill_n(words, kBits, 0);
    UNROLL
    for (int line = 0; line < kBlockLines; ++line) {
      if constexpr (kBits == 8) {
        words[line] = lines[line];
      } else {
        words[line / 2] |= (lines[line] & 0x0f0f0f0fu) << line % 2 * 4;
        if constexpr (kHighBits > 0) {
          const uint32_t high = lines[line] >> 4 & 0x01010101u * ((1 << kHighBits) - 1);
          words[4 + line * kHighBits / 8] |= high << line * kHighBits % 8;
        }
      }
    }
  }

  // A 4-bit float comes as twice its value, plus 12.
  INLINE Bits get(int block, int line, int vec) const {
    const auto stored = [&](int index) {
      return load_bytes<Bits>(start + block * kBytes + index * kLineBytes + vec * sizeof(Bits));
    };
    if constexpr (kBits == 8) {
      return stored(line);
    } else {
      const Bits low = stored(line / 2) >> line % 2 * 4 & 0x0f0f0f0fu;
      if constexpr (kCode == Code::kFloat4) {
        static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                12, 11, 10, 9,  8,  6,  4,  0};
        return (Bits)look_up(kLevels, (Ints)low);
      } else if constexpr (kHighBits > 0) {
        const Bits high = stored(4 + line * kHighBits / 8);
        const int shift = line * kHighBits % 8;
        const Bits moved = shift > 4 ? high >> (shift - 4) : high << (4 - shift);
        return low | (moved & 0x10101010u * ((1 << kHighBits) - 1));
      } else {
        return low;
      }
    }
  }
};

// What `get` gives for a weight of zero.
INLINE int stored_zero(const Coding& coding) {
  constexpr int kFloat4Zero = 12;
  return coding.code == Code::kFloat4 ? kFloat4Zero : coding.zero;
}

// One byte of each word, as an 8-bit float. Its bits, moved into a float's fields, are its value
// over kFloat8Factor.
INLINE Vec widen_float8(Bits words, int byte) {
  return (Vec)((Bits)((Ints)(words << (24 - 8 * byte)) >> 4) & 0x87f00000u);
}
constexpr float kFloat8Factor = 0x1p120f;

template <class Body>
INLINE void with_code(Code code, const Body& body) {
  with_constant<kNumCodes>(static_cast<int>(code) + 1, [&](auto number) {
    body(std::integral_constant<Code, static_cast<Code>(number.value - 1)>{});
  });
}

INLINE Vec load_numbers(Number type, const uint8_t* from) {
  switch (type) {
    case Number::kFloat16:
      return load(reinterpret_cast<const uint16_t*>(from));
    case Number::kInt8:
      return load(reinterpret_cast<const int8_t*>(from));
    case Number::kBFloat16:
      return (Vec)(__builtin_convertvector(load_bytes<Halves>(from), Bits) << 16);
    case Number::kPowerOfTwo:
      return (Vec)(((Bits)load_signed(reinterpret_cast<const int8_t*>(from)) & 0xff) << 23);
    default:
      return load_bytes(from);
  }
}

// Walks a panel's spans. For each group of a span's inputs it gives two floats for each column,
// with which a weight is `scale * code - offset`.
class Spans {
 public:
  alignas(64) float scales[kSpanInputs / 16][kPanelWidth], offsets[kSpanInputs / 16][kPanelWidth];
  const uint8_t* codes = nullptr;
  int first_block = 0, num_blocks = 0;

  // `zero` is the code that the offsets take off.
  Spans(const Matrix& matrix, std::ptrdiff_t panel, int zero = 0)
      : coding_(matrix.coding),
        end_(static_cast<const uint8_t*>(matrix.panels) +
             panel * kPanelWidth * matrix.column_bytes()),
        total_blocks_(matrix.num_blocks()),
        zero_(static_cast<float>(zero)) {}

  const uint8_t* end() const { return end_; }

  template <Code kCode>
  INLINE bool next() {
    first_block += num_blocks;
    num_blocks = std::min(kSpanInputs / kBlockInputs, total_blocks_ - first_block);
    if (num_blocks == 0) return false;
    constexpr int kGroup = group_inputs(kCode);
    const int num_groups = num_blocks * kBlockInputs / kGroup;
    const auto& [scale, step, minimum, minimum_step] = coding_.planes;
    constexpr float kFactor = kCode == Code::kFloat4 ? 0.5f : 1.f;
    const Vec zero = splat(zero_);
    read<kGroup>(scale, step, num_groups, kFactor, [&](int group, int i, Vec own) {
      store(scales[group] + i, own);
      store(offsets[group] + i, own * zero);
    });
    if (minimum.exists()) {
      read<kGroup>(minimum, minimum_step, num_groups, 1.f, [&](int group, int i, Vec own) {
        store(offsets[group] + i, load(offsets[group] + i) + own);
      });
    }
    codes = end_;
    end_ += num_blocks * CodeBlocks<kCode>::kBytes;
    return true;
  }

 private:
  // Calls `take(group, column, vector)` with the products of a plane, its steps and `factor`.
  template <int kGroup, class Take>
  INLINE void read(Plane plane, Plane steps, int num_groups, float factor, const Take& take) {
    const auto shift_of = [](Plane one) { return std::countr_zero(unsigned(one.inputs / kGroup)); };
    const int shift = shift_of(plane), step_shift = shift_of(steps), last = num_groups - 1;
    const uint8_t* numbers = end_;
    end_ += ((last >> shift) + 1) * kPanelWidth * bytes_of(plane.type);
    const auto* bytes = reinterpret_cast<const int8_t*>(end_);
    if (steps.exists()) end_ += ((last >> step_shift) + 1) * kPanelWidth;
    // ggml's K types have one half for the span, and a step for each group.
    if (plane.type == Number::kFloat16 && plane.inputs == kSpanInputs && steps.exists() &&
        step_shift == 0 && num_groups == kSpanInputs / kGroup) {
      UNROLL
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        const Vec own = load_numbers(Number::kFloat16, numbers + 2 * i) * factor;
        UNROLL
        for (int group = 0; group < kSpanInputs / kGroup; ++group) {
          take(group, i, own * load(bytes + group * kPanelWidth + i));
        }
      }
      return;
    }
    with_constant<kNumNumbers>(static_cast<int>(plane.type), [&](auto number) {
      constexpr auto kType = static_cast<Number>(number.value);
      for (int group = 0; group < num_groups; ++group) {
        const uint8_t* entry = numbers + (group >> shift) * kPanelWidth * bytes_of(kType);
        UNROLL
        for (int i = 0; i < kPanelWidth; i += kLanes) {
          const Vec own = load_numbers(kType, entry + i * bytes_of(kType)) * factor;
          take(group, i,
               steps.exists() ? own * load(bytes + (group >> step_shift) * kPanelWidth + i) : own);
        }
      }
    });
  }

  const Coding coding_;
  const uint8_t* end_;
  const int total_blocks_;
  const float zero_;
};

template <Code kCode>
void pack_coded_panel(const Matrix& out, const CodedWeights& from, int panel) {
  using Blocks = CodeBlocks<kCode>;
  const std::ptrdiff_t panel_bytes = kPanelWidth * out.column_bytes();
  uint8_t* const start = static_cast<uint8_t*>(out.panels) + panel * panel_bytes;
  std::memset(start, 0, panel_bytes);
  for (int column = 0; column < kPanelWidth; ++column) {
    const int source = source_of(out, panel * kPanelWidth + column);
    if (source < 0) continue;
    uint8_t* to = start;
    for (int first = 0; first < out.num_inputs; first += kSpanInputs) {
      const int end = std::min(out.num_inputs, first + kSpanInputs);
      for (int index = 0; index < kNumPlanes; ++index) {
        const Plane& plane = out.coding.planes[index];
        const int size = bytes_of(plane.type);
        const int padded_end = ceil_div(end, kBlockInputs) * kBlockInputs;
        for (int k = first; size && k < padded_end; k += plane.inputs, to += size * kPanelWidth) {
          if (k >= end) continue;
          const uint8_t* number = from.planes[index][source] + k / plane.inputs * size;
          std::copy_n(number, size, to + column * size);
        }
      }
      for (int k = first; k < end; k += kBlockInputs, to += Blocks::kBytes) {
        uint8_t last[kBlockInputs] = {};
        const uint8_t* codes = from.codes[source] + k;
        if (end - k < kBlockInputs) codes = std::copy_n(codes, end - k, last) - (end - k);
        uint32_t words[Blocks::kBits];
        Blocks::pack(words, codes);
        for (int line = 0; line < Blocks::kBits; ++line) {
          std::memcpy(to + line * kLineBytes + 4 * column, words + line, 4);
        }
      }
    }
  }
}

void pack_codes(Member& team, const Matrix& out, const CodedWeights& from) {
  team.for_each(ceil_div(out.num_columns(), kPanelWidth), [&](int panel) {
    with_code(out.coding.code, [&](auto code) { pack_coded_panel<code.value>(out, from, panel); });
  });
}

// Calls `take(input, weight)` for each of one column's weights.
template <class Take>
void read_coded_column(const Matrix& matrix, int index, const Take& take) {
  const int column = index % kPanelWidth;
  with_code(matrix.coding.code, [&](auto code) {
    for (Spans spans(matrix, index / kPanelWidth, stored_zero(matrix.coding));
         spans.next<code.value>();) {
      const CodeBlocks<code.value> blocks{spans.codes};
      const int first = spans.first_block * kBlockInputs;
      for (int k = 0; k < std::min(kSpanInputs, matrix.num_inputs - first); ++k) {
        const Bits words = blocks.get(k / kBlockInputs, k % kBlockInputs / 4, column / kLanes);
        const float level = code.value == Code::kFloat8
                                ? widen_float8(words, k % 4)[column % kLanes] * kFloat8Factor
                                : words[column % kLanes] >> k % 4 * 8 & 0xff;
        const int group = k / group_inputs(code.value);
        take(first + k, spans.scales[group][column] * level - spans.offsets[group][column]);
      }
    }
  });
}
