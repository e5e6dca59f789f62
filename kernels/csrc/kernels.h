// The arguments of every kernel, and the table through which one instruction set offers them.
// Nothing here owns memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "thread_pool.h"

namespace tokenlift {

// Hidden sizes, head sizes and page sizes are multiples of the widest vector.
constexpr int kMaxLanes = 16;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxExperts = 1024;
constexpr int kMaxStateSize = 128, kStatePageSize = 16;
constexpr int kMaxTopLogprobs = 20;
constexpr int kMaxBiases = 1024;
constexpr int kMaxStopTokens = 256;
constexpr int kNotFinite = -1, kNoneAllowed = -2;  // in place of a sample's token

// Pairs, int8 and int16 hold several of a column's weights in each 32-bit word, for instructions
// that multiply them all at once. A column is padded with zeros to whole blocks of inputs. In int8
// each weight has 128 added, and each group of blocks starts with a word that holds its scale. In
// int16 the column starts with its one scale, and no group's norm is above kMaxWeightNorm.
// Compact int16 holds the same numbers, if they came from bf16, as ops/compact.h describes.
// The two formats of codes have a Coding, and the layout that ops/codes.h describes.
enum class Format {
  kFloat32,
  kFloat16,
  kBFloat16,
  kBFloat16Pairs,
  kInt8,
  kInt16,
  kCompactInt16,
  kIntegerCodes,
  kFloatCodes
};
constexpr int kNumFormats = 7;  // without those of codes
constexpr int kBlockInputs = 32, kGroupBlocks = 4, kGroupInputs = kGroupBlocks * kBlockInputs;
// A dot product is at most the product of two norms, so a group's sum of int16 products fits in 32
// bits. Rounding adds less than 6 to either norm.
constexpr int kMaxWeightNorm = 65000, kMaxInputNorm = 32700;
static_assert(int64_t{kMaxWeightNorm + 6} * (kMaxInputNorm + 6) <= INT32_MAX);
constexpr int kBlockWords = kBlockInputs / 4 + 3;  // of activations that are rounded to bytes
constexpr int kSpanInputs = 256;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int bytes_of(Format format) {
  return format == Format::kFloat16 || format == Format::kBFloat16 ? 2 : 4;
}
constexpr bool is_int16(Format format) {
  return format == Format::kInt16 || format == Format::kCompactInt16;
}
constexpr bool has_quantized_inputs(Format format) {
  return format >= Format::kBFloat16Pairs && format != Format::kFloatCodes;
}

// As weight_types.py describes them.
enum class Code { kInt4, kInt5, kInt6, kInt8, kFloat4, kFloat8 };
constexpr int kNumCodes = 6;
constexpr int bits_of(Code code) {
  constexpr int kBits[kNumCodes] = {4, 5, 6, 8, 4, 8};
  return kBits[static_cast<int>(code)];
}
// The fewest inputs that may share a scale.
constexpr int group_inputs(Code code) { return code == Code::kInt6 ? 16 : kBlockInputs; }

enum class Number { kNone, kFloat32, kFloat16, kBFloat16, kPowerOfTwo, kInt8 };
constexpr int kNumNumbers = 5;  // without the first
constexpr int bytes_of(Number type) {
  constexpr int kBytes[] = {0, 4, 2, 2, 1, 1};
  return kBytes[static_cast<int>(type)];
}

// A number for each run of a column's inputs. The length of a run divides kSpanInputs.
struct Plane {
  Number type = Number::kNone;
  int inputs = kSpanInputs;

  bool exists() const { return type != Number::kNone; }
};

// A weight is `scale * step * (code - zero) - minimum * minimum_step`, as in weights.py.
constexpr int kNumPlanes = 4;
struct Coding {
  Code code = Code::kInt8;
  int zero = 0;
  Plane planes[kNumPlanes] = {};  // in the formula's order

  bool has_minimums() const { return planes[2].exists(); }
};

template <class T>
struct Table {
  T* data;
  int width;
  std::ptrdiff_t stride;

  T* operator[](std::ptrdiff_t row) const { return data + row * stride; }
};

// Activations, one row a token. Kernels may write up to a panel past `width`, within `stride`.
using Rows = Table<float>;

// A row for each column of a matrix: a byte for each code, and the bytes of each plane's numbers.
struct CodedWeights {
  Table<const uint8_t> codes, planes[kNumPlanes];
};

// gpt-oss's activation, as shapes.py describes it. A limit of zero turns it off.
struct Clamp {
  float limit = 0, slope = 0;
};

// Weights in panels: [panel][line][column of the panel], with a line for each input or word of
// inputs. A panel's columns come in pairs of vectors; in a gated matrix the first of a pair holds
// gates and the second their values.
struct Matrix {
  void* panels;
  Format format;
  int num_inputs;
  int num_outputs;
  bool gated;
  bool gelu = false;            // of the gates in place of SiLU or, without gates, of each output
  const float* bias = nullptr;  // for the gates, then the values; padded to whole panels
  Clamp clamp = {};             // with gates only
  Coding coding = {};
  // For integer codes: inputs with outliers are rounded again, to keep what their bytes have lost.
  bool has_fine_inputs = false;

  bool has_codes() const { return format >= Format::kIntegerCodes; }
  int num_columns() const { return gated ? 2 * num_outputs : num_outputs; }
  int num_blocks() const { return ceil_div(num_inputs, kBlockInputs); }
  int num_groups() const { return ceil_div(num_inputs, kGroupInputs); }
  int num_pairs() const { return num_blocks() * kBlockInputs / 2; }
  int num_lines() const {
    if (format == Format::kInt8) return num_pairs() / 2 + num_groups();
    if (format == Format::kInt16) return 1 + num_pairs();
    if (format == Format::kCompactInt16) return 1 + num_pairs() / 4 * 3;
    return format == Format::kBFloat16Pairs ? num_pairs() : num_inputs;
  }
  int column_bytes() const {
    if (!has_codes()) return num_lines() * bytes_of(format);
    int total = 4 * bits_of(coding.code) * num_blocks();
    for (const Plane& plane : coding.planes) {
      total += bytes_of(plane.type) * ceil_div(num_blocks() * kBlockInputs, plane.inputs);
    }
    return total;
  }
  // The words that one row of quantized activations takes.
  int scratch_width() const {
    if (format == Format::kInt8 || format == Format::kIntegerCodes)
      return (1 + has_fine_inputs) * num_blocks() * kBlockWords;
    if (is_int16(format)) return num_pairs() + num_groups();
    return format == Format::kBFloat16Pairs ? num_pairs() : 0;
  }
  bool rounds_inputs_like(const Matrix& other) const {
    return format == other.format && coding.code == other.coding.code &&
           coding.zero == other.coding.zero && coding.has_minimums() == other.coding.has_minimums();
  }
  // The words of a row of activations, in the form in which it is multiplied.
  int input_width() const { return has_quantized_inputs(format) ? scratch_width() : num_inputs; }
};

// As shapes.py and experts.py describe it. The vectors have a number for each expert.
struct Routing {
  int num_chosen;
  bool is_logistic, normalizes;
  int num_groups, num_kept_groups;
  const float *choice_bias, *scales;
};

// All experts' matrices have one shape and format.
struct Experts {
  Routing routing;
  std::vector<Matrix> up, down;

  int size() const { return static_cast<int>(up.size()); }
};

// One token's choice of one expert, and its row in ExpertRows.
struct Choice {
  int expert, row;
  float weight;
};

// Room for a row for each choice of a step, in the order of the experts.
struct ExpertRows {
  Rows inputs, units, scratch, outputs;
};

// Which rows go to which expert. The number of tasks follows from it, and a late thread must find
// the same number as the others. So each layer has its own, which lasts to the end of the pass.
struct Assignment {
  struct Block {
    int expert, first, end;
  };

  explicit Assignment(int max_choices) : choices(max_choices), blocks(max_choices) {}

  std::vector<Choice> choices;
  std::vector<Block> blocks;
  int num_blocks = 0;
};

// One layer's cache: [page][head][keys, values], with other layers' data between its pages. Keys
// are [slot / 16][dim][slot % 16], so that a vector holds one dimension of many keys. Values are
// [slot][dim]. In int8, a head's values are followed by a float for each key and then for each
// value, which is its scale.
struct Cache {
  Table<uint8_t> pages;
  Format format;
  int num_heads;
  int head_size;
  int page_size;
  Table<const int32_t> page_table;  // of the layer's cache group, a row for each request

  int head_bytes() const {
    return 2 * page_size * (format == Format::kInt8 ? head_size + 4 : head_size * bytes_of(format));
  }
};

// Zero turns each of these off.
struct AttentionOptions {
  int window = 0;                // a query sees this many keys, its own included
  float softcap = 0;             // scores become softcap * tanh(score / softcap)
  const float* sinks = nullptr;  // for each head, the score of one more key, whose value is zero
  bool is_for_logits = false;    // the rows whose logits aren't wanted are left as they were
};

// As in shapes.py.
struct RecurrentShape {
  int num_key_heads, num_value_heads, key_size, value_size, conv_width;

  int key_width() const { return num_key_heads * key_size; }
  int value_width() const { return num_value_heads * value_size; }
  int num_channels() const { return 2 * key_width() + value_width(); }
  int input_width() const { return num_channels() + value_width() + 2 * num_value_heads; }
};

// As in recurrent.py.
struct Recurrent {
  const float *taps, *decay_rates, *decay_biases, *norm;
  float epsilon;
};

// One recurrent layer's cache. A page has each value head's state, log decays, keys and updates,
// and then the convolution's inputs. States and decays are floats, and the rest has `format`.
struct StateCache {
  Table<uint8_t> pages;
  Format format;
  RecurrentShape shape;
  Table<const int32_t> page_table;  // a negative entry is a page that isn't stored

  int head_bytes() const {
    const int logged = (shape.key_size + shape.value_size) * bytes_of(format) + 4;
    return 4 * shape.key_size * shape.value_size + kStatePageSize * logged;
  }
  int page_bytes() const {
    const int num_inputs = (shape.conv_width - 1 + kStatePageSize) * shape.num_channels();
    return shape.num_value_heads * head_bytes() + num_inputs * bytes_of(format);
  }
};

// A run of one request's tokens. The last `num_logits` of them reach the sampler.
struct Chunk {
  int32_t row, start, count, num_logits;
};

// Mirrors SAMPLING_ROW in state.py.
struct SamplingRow {
  uint32_t key[2];
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, prompt_length;
  int32_t num_logprobs;  // negative: not even the chosen token's
  int32_t lists_scores;  // the top logprobs are taken after biases, penalties and masks
  int32_t min_length, num_stop_tokens, num_biases;
  int32_t stop_tokens[kMaxStopTokens];
  int32_t bias_tokens[kMaxBiases];
  float biases[kMaxBiases];
};

// Mirrors SAMPLE in state.py.
struct Sample {
  int32_t token;
  float logprob;
  int32_t top_tokens[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
};

// One forward pass: the state that outlives it, a row for each request, and its flat batch.
struct Step {
  struct Token {
    int row, position, chunk;
  };

  Table<int32_t> tokens;
  const SamplingRow* sampling;
  std::span<float> scratch = {};  // for results that one loop of an op passes to the next

  Table<const uint32_t> masks = {};  // if any, a bit a token for each row of logits
  std::vector<Chunk> chunks = {};
  std::vector<Token> batch = {};  // the chunks' tokens, one after another
  // Indices into `batch`.
  std::vector<int> first_tokens = {}, logit_rows = {};

  void assign(const Chunk* first, const Chunk* last) {
    chunks.assign(first, last);
    batch.clear();
    first_tokens.clear();
    logit_rows.clear();
    for (const Chunk& chunk : chunks) {
      const int index = static_cast<int>(first_tokens.size());
      first_tokens.push_back(num_tokens());
      for (int i = 0; i < chunk.count; ++i) {
        if (i >= chunk.count - chunk.num_logits) logit_rows.push_back(num_tokens());
        batch.push_back({chunk.row, chunk.start + i, index});
      }
    }
  }
  int num_tokens() const { return static_cast<int>(batch.size()); }
  int num_logits() const { return static_cast<int>(logit_rows.size()); }
};

// The fields of one of row_ops.py's classes: its tensor, if it has one, and its numbers in order.
struct RowArguments {
  Table<const float> table;
  int table_height;
  std::vector<float> numbers;
};

struct RowOp {
  const char* name;
  size_t num_numbers;
  void (*run)(float* row, int width, int position, const RowArguments&);
  bool (*fits)(int width, int num_positions, const RowArguments&);
};

// Every kernel sums each output in one fixed order, so a row's result has the same bits whatever
// the other rows, the chunking and the number of threads.
struct Kernels {
  const char* name;
  int panel_width;
  bool takes_pairs;  // of bf16
  bool takes_int16, takes_compact_int16;
  std::span<const RowOp> row_ops;

  // `weights` is [column][line]; a gated matrix has all its gates first.
  void (*pack)(Member&, const Matrix& out, const void* weights);
  // Rounds weights of a 16-bit format, [column][input], for a matrix in int16.
  void (*pack_int16)(Member&, const Matrix& out, Format given, const uint16_t* weights);
  void (*pack_codes)(Member&, const Matrix& out, const CodedWeights&);
  void (*embed)(Member&, const Step&, Rows out, const Matrix& table, float scale);
  void (*add_positions)(Member&, const Step&, Rows out, const Matrix& table);
  void (*rms_norm)(Member&, int num_rows, Rows out, Rows x, const float* weight, float epsilon);
  void (*layer_norm)(Member&, int num_rows, Rows out, Rows x, const float* weight,
                     const float* bias, float epsilon);
  void (*apply)(Member&, const Step&, int num_rows, Rows x, const RowOp&, const RowArguments&);
  void (*add)(Member&, int num_rows, Rows out, Rows x);
  // Multiplies by the same columns of `factors`, or by its only one, or by their sigmoids.
  void (*multiply)(Member&, int num_rows, Rows out, Rows factors, bool is_logistic);
  // If the matrix multiplies quantized activations, `scratch` is room for them.
  void (*linear)(Member&, int num_rows, Rows out, Rows x, Rows scratch, const Matrix&,
                 bool add_to_out);
  // `scores` has the router's outputs, and is overwritten.
  void (*experts)(Member&, int num_rows, Rows out, Rows x, Rows scores, const Experts&,
                  const ExpertRows&, Assignment&);
  // Rotates the queries in place. With `stores`, they are followed by keys and values, which go to
  // the cache.
  void (*rope_and_store)(Member&, const Step&, Rows qkv, Table<const float> cos_sin, const Cache&,
                         bool stores);
  void (*attend)(Member&, const Step&, Rows out, Rows qkv, const Cache&, AttentionOptions);
  // `mixed` is room for the convolution's outputs.
  void (*recurrent)(Member&, const Step&, Rows out, Rows x, Rows mixed, const Recurrent&,
                    const StateCache&);
  void (*sample)(Member&, const Step&, Sample* out, Rows logits);
};

// The instruction sets that this processor runs, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace tokenlift
