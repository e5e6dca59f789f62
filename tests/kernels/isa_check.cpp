// Runs one small layer on each instruction set, and compares it with the portable kernels, which
// the Python tests compare with torch. It needs no Python, so it runs under an emulator.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "kernels.h"

using namespace tokenlift;

namespace {

constexpr int kLength = 300, kVocab = 203, kHidden = 96, kHeadSize = 48, kStride = 272;

struct Result {
  std::vector<float> logits;
  std::vector<int> tokens;
};

struct Weights {
  std::vector<char> memory;
  Matrix matrix;

  Weights(const Kernels& kernels, ThreadPool& pool, Format format, int outputs, bool gated)
      : matrix{nullptr, format, kHidden, outputs, gated} {
    std::mt19937 random(outputs);
    std::vector<float> floats;
    std::vector<uint16_t> halves;
    for (int i = 0; i < matrix.num_columns() * matrix.num_lines(); ++i) {
      floats.push_back(static_cast<float>(random() % 2001) / 4000 - 0.25f);
      const uint32_t bits = std::bit_cast<uint32_t>(floats.back());
      halves.push_back(format == Format::kBFloat16 ? bits >> 16 : (random() & 0x83ff) | 0x2c00);
      if (format != Format::kInt8) continue;
      uint32_t bytes = 0;
      for (int j = 0; j < 4; ++j) bytes = bytes << 8 | (1 + random() % 255);
      const bool is_scale = i % matrix.num_lines() % (kGroupBlocks * kBlockInputs / 4 + 1) == 0;
      const uint32_t word = !is_scale ? bytes : std::bit_cast<uint32_t>(0.002f);
      std::memcpy(&floats.back(), &word, sizeof word);
    }
    memory.resize((matrix.num_columns() + kernels.panel_width) * kHidden * bytes_of(format));
    matrix.panels = memory.data();
    const bool is_wide = bytes_of(format) == 4;
    const void* source = is_wide ? static_cast<void*>(floats.data()) : halves.data();
    pool.run([&](Member& team) { kernels.pack(team, matrix, source); });
  }
};

Result run(const Kernels& kernels, Format format, Format stored, int chunk_size, int num_threads,
           AttentionOptions options) {
  ThreadPool pool(num_threads);
  const Weights table(kernels, pool, format, kVocab, false);
  const Weights to_qkv(kernels, pool, format, kHidden + 2 * kHeadSize, false);
  const Weights mlp(kernels, pool, format, kHidden, true);
  std::vector<int32_t> tokens(kLength + 1), pages;
  for (int page = ceil_div(kLength, 16); page-- > 0;) pages.push_back(page);
  std::vector<float> memory(pages.size() * 2 * 16 * kHeadSize), cos_sin, ones(kHidden, 1);
  for (int i = 0; i < kLength * kHeadSize; ++i) cos_sin.push_back(std::sin(static_cast<float>(i)));
  const Table<uint8_t> layer{reinterpret_cast<uint8_t*>(memory.data()), 0, 2 * 16 * kHeadSize * 4};
  const Cache cache{layer, stored, 1, kHeadSize, 16, {pages.data(), 0, 0}};
  SamplingRow rules{};
  rules.temperature = rules.repetition_penalty = 1;
  rules.top_p = 0.9f;
  rules.top_k = 50;
  std::vector<float> scratch(1 << 16);
  Step step{{tokens.data(), kLength + 1, 0}, &rules, scratch};

  std::vector<float> buffers(3 * kLength * kStride);
  const auto rows = [&](int index, int width) {
    return Rows{buffers.data() + index * kLength * kStride, width, kStride};
  };
  const RowArguments head_norms{{ones.data(), kHeadSize, 0}, 2, {1e-5f, 0}};
  Result result;
  for (int start = 0; start < kLength; start += chunk_size) {
    const int count = std::min(chunk_size, kLength - start);
    for (int i = start; i < start + count; ++i) tokens[i] = i * 7 % kVocab;
    const Chunk chunk{0, start, count, count};
    step.assign(&chunk, &chunk + 1);
    const Rows a = rows(0, kHidden), b = rows(1, kHidden);
    const Rows qkv = rows(2, to_qkv.matrix.num_outputs), logits = rows(2, kVocab);
    std::vector<Sample> samples(count);
    pool.run([&](Member& team) {
      kernels.embed(team, step, a, table.matrix, 2.f);
      kernels.layer_norm(team, count, b, a, ones.data(), ones.data(), 1e-5f);
      kernels.add(team, count, a, b);
      kernels.rms_norm(team, count, b, a, ones.data(), 1e-5f);
      kernels.linear(team, count, qkv, b, {}, to_qkv.matrix, false);
      kernels.apply(team, step, count, qkv, kernels.row_ops[0], head_norms);
      kernels.rope_and_store(team, step, qkv, {cos_sin.data(), kHeadSize, kHeadSize}, cache, true);
      kernels.attend(team, step, a, qkv, cache, options);
      kernels.linear(team, count, b, a, {}, mlp.matrix, false);
      kernels.linear(team, count, logits, b, {}, table.matrix, false);
      kernels.sample(team, step, samples.data(), logits);
    });
    for (int i = 0; i < count; ++i) {
      result.logits.insert(result.logits.end(), logits[i], logits[i] + kVocab);
      result.tokens.push_back(samples[i].token);
    }
  }
  return result;
}

// Integer sums are exact, so a lone layer leaves room for no more than the last bits of a float.
std::vector<float> run_int8(const Kernels& kernels, int chunk_size) {
  ThreadPool pool(2);
  const Weights weights(kernels, pool, Format::kInt8, kVocab, false);
  std::vector<float> x(kLength * kStride), narrow(x.size()), out(x.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  for (int start = 0; start < kLength; start += chunk_size) {
    const int count = std::min(chunk_size, kLength - start), first = start * kStride;
    const Rows bytes{&narrow[first], weights.matrix.scratch_width(), kStride};
    pool.run([&](Member& team) {
      kernels.linear(team, count, {&out[first], kVocab, kStride}, {&x[first], kHidden, kStride},
                     bytes, weights.matrix, false);
    });
  }
  return out;
}

// The same for codes, with every plane that each kind can have.
std::vector<float> run_codes(const Kernels& kernels, Code code, int chunk_size) {
  constexpr int kInputs = 288, kRows = 30, kWide = 320;
  const bool is_float = code == Code::kFloat8;
  const Plane none, steps{Number::kInt8, group_inputs(code)};
  Matrix matrix{nullptr, is_float ? Format::kFloatCodes : Format::kIntegerCodes, kInputs, kVocab,
                false};
  matrix.coding = {code,
                   0,
                   {{Number::kFloat16, 256},
                    steps,
                    is_float ? none : Plane{Number::kPowerOfTwo, 64},
                    is_float ? none : steps}};
  std::mt19937 random(1);
  std::vector<uint8_t> codes(kVocab * kInputs), small(codes.size()), powers(codes.size(), 120);
  for (uint8_t& one : codes) one = random() % (1 << bits_of(code)) & (is_float ? 0xdf : 0xff);
  for (uint8_t& one : small) one = random() % 9 - 4;
  const std::vector<uint8_t> halves(codes.size(), 0x14);
  const auto table = [](const std::vector<uint8_t>& all) {
    return Table<const uint8_t>{all.data(), 0, kInputs};
  };
  const CodedWeights given{table(codes),
                           {table(halves), table(small), table(powers), table(small)}};
  std::vector<char> memory((kVocab + kernels.panel_width) * matrix.column_bytes());
  matrix.panels = memory.data();
  ThreadPool pool(2);
  pool.run([&](Member& team) { kernels.pack_codes(team, matrix, given); });

  std::vector<float> x(kRows * kWide), narrow(x.size()), out(x.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  for (int start = 0; start < kRows; start += chunk_size) {
    const int first = start * kWide;
    pool.run([&](Member& team) {
      kernels.linear(team, chunk_size, {&out[first], kVocab, kWide}, {&x[first], kInputs, kWide},
                     {&narrow[first], matrix.scratch_width(), kWide}, matrix, false);
    });
  }
  return out;
}

// A recurrent layer and then three experts, two of them for each token.
std::vector<float> run_hybrid(const Kernels& kernels, int chunk_size) {
  ThreadPool pool(2);
  constexpr RecurrentShape kShape{1, 2, 32, 48, 4};
  constexpr int kWide = 320;  // a stride that holds the layer's input
  std::vector<float> x(kLength * kWide), out(x.size()), numbers(4 * kShape.num_channels());
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i * i % 1013));
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = 0.1f + 0.1f * static_cast<float>(i % 7);
  const float* some = numbers.data();

  std::vector<int32_t> pages(ceil_div(kLength, kStatePageSize));
  std::iota(pages.rbegin(), pages.rend(), 0);
  StateCache cache{{}, Format::kFloat32, kShape, {pages.data(), 0, 0}};
  std::vector<float> memory(pages.size() * cache.page_bytes() / 4);
  cache.pages = {reinterpret_cast<uint8_t*>(memory.data()), 0, cache.page_bytes()};

  const Weights up(kernels, pool, Format::kBFloat16, kHidden, true);
  const Weights down(kernels, pool, Format::kBFloat16, kHidden, false);
  Experts experts{{2, true, true, 1, 1, some, some}, {3, up.matrix}, {3, down.matrix}};
  experts.up[1].gelu = true;
  experts.up[2].bias = some;
  experts.up[2].clamp = {0.5f, 1.702f};
  Assignment assignment(2 * kLength);

  std::vector<float> buffers(7 * 2 * kLength * kWide);
  const auto rows = [&](int index, int width) {
    return Rows{&buffers[index * 2 * kLength * kWide], width, kWide};
  };
  const ExpertRows room{rows(0, kHidden), rows(1, kHidden), rows(2, kHidden), rows(3, kHidden)};
  Step step{{}, nullptr};
  for (int start = 0; start < kLength; start += chunk_size) {
    const Chunk chunk{0, start, std::min(chunk_size, kLength - start), 0};
    step.assign(&chunk, &chunk + 1);
    const Rows own{&x[start * kWide], kShape.input_width(), kWide}, heads = rows(4, kHidden);
    for (int i = 0; i < chunk.count; ++i) std::copy_n(own[i], 3, rows(6, 3)[i]);
    pool.run([&](Member& team) {
      kernels.recurrent(team, step, heads, own, rows(5, kShape.num_channels()),
                        {some, some, some, some, 1e-3f}, cache);
      kernels.experts(team, chunk.count, {&out[start * kWide], kHidden, kWide}, heads, rows(6, 3),
                      experts, room, assignment);
    });
  }
  return out;
}

}  // namespace

// The one argument names the instruction set that must be chosen.
int main(int argc, char** argv) {
  const std::vector<const Kernels*> all = supported_kernels();
  const Kernels& chosen = *all.front();
  bool passed = argc == 2 && std::string(argv[1]) == chosen.name;
  // Weights, then cache. In an fp16 cache a last-bit difference can round the other way.
  const Format cases[][2] = {{Format::kFloat32, Format::kFloat32},
                             {Format::kFloat16, Format::kFloat32},
                             {Format::kBFloat16, Format::kFloat32},
                             {Format::kBFloat16, Format::kFloat16}};
  for (const auto& [format, stored] : cases) {
    const AttentionOptions options =
        format == Format::kFloat16 ? AttentionOptions{40, 3.f} : AttentionOptions{};
    const Result expected = run(*all.back(), format, stored, kLength, 1, options);
    const Result whole = run(chosen, format, stored, kLength, 3, options),
                 parts = run(chosen, format, stored, 7, 2, options);
    int num_far = 0, num_other_tokens = 0;
    for (size_t i = 0; i < whole.logits.size(); ++i) {
      const float error = std::fabs(whole.logits[i] - expected.logits[i]);
      num_far += !(error < (stored == Format::kFloat32 ? 1e-3f : 2e-2f));
    }
    for (int i = 0; i < kLength; ++i) num_other_tokens += whole.tokens[i] != expected.tokens[i];
    const bool is_invariant = whole.logits == parts.logits && whole.tokens == parts.tokens;
    std::printf(
        "%s, formats %d and %d: %d logits and %d tokens differ from portable; chunking %s\n",
        chosen.name, static_cast<int>(format), static_cast<int>(stored), num_far, num_other_tokens,
        is_invariant ? "changes nothing" : "CHANGES THE RESULT");
    passed = passed && num_far == 0 && num_other_tokens == 0 && is_invariant;
  }
  const std::vector<float> expected = run_int8(*all.back(), kLength);
  for (const Kernels* kernels : all) {
    const std::vector<float> whole = run_int8(*kernels, kLength);
    const auto is_near = [](float a, float b) { return std::fabs(a - b) < 1e-5f; };
    const bool is_right = std::ranges::equal(whole, expected, is_near) && whole[0] != 0 &&
                          whole == run_int8(*kernels, 7);
    std::printf("%s, int8: %s\n", kernels->name, is_right ? "as portable" : "DIFFERS");
    passed = passed && is_right;
  }
  for (int number = 0; number < kNumCodes; ++number) {
    const auto code = static_cast<Code>(number);
    const std::vector<float> whole = run_codes(chosen, code, 30);
    const auto is_near = [](float a, float b) { return std::fabs(a - b) < 1e-4f; };
    const bool is_right = std::ranges::equal(whole, run_codes(*all.back(), code, 30), is_near) &&
                          whole[0] != 0 && whole == run_codes(chosen, code, 3);
    std::printf("%s, code %d: %s\n", chosen.name, number, is_right ? "as portable" : "DIFFERS");
    passed = passed && is_right;
  }
  const std::vector<float> hybrid = run_hybrid(chosen, kLength);
  const auto is_close = [](float a, float b) { return std::fabs(a - b) < 1e-4f; };
  const bool is_right = std::ranges::equal(hybrid, run_hybrid(*all.back(), kLength), is_close) &&
                        hybrid[0] != 0 && hybrid == run_hybrid(chosen, 7);
  std::printf("%s, delta rule and experts: %s\n", chosen.name, is_right ? "as portable" : "DIFFER");
  return passed && is_right ? 0 : 1;
}
