// Choosing tokens. reference.py states the same rules plainly.

template <class T>
INLINE T scramble(T x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// Gumbel noise as a function of the request's key, the position and the token.
struct Noise {
  uint32_t offset, mask;

  Noise(const uint32_t (&key)[2], uint32_t position)
      : offset(scramble(key[0] ^ scramble(key[1] + position))), mask(scramble(key[1] ^ offset)) {}

  INLINE Vec at(Ints tokens) const {
    const Bits bits = scramble(scramble((Bits)tokens + offset) ^ mask);
    const Vec uniform = (__builtin_convertvector((Ints)(bits >> 9), Vec) + 0.5f) * 0x1p-23f;
    return -log(-log(uniform));
  }
};

// The token with the highest noisy score, among those whose logit is at least `floor`.
inline int noisy_argmax(Logits logits, float peak, float sharpness, float floor, Noise noise) {
  Vec best = splat(-kInfinity);
  Ints best_tokens = {};
  for (int i = 0; i < logits.size; i += kLanes) {
    const Ints tokens = lane_numbers() + i;
    const Vec values = load(logits.values + i);
    const Vec noisy = (values - peak) * sharpness + noise.at(tokens);
    const Vec scores = values >= floor ? noisy : splat(-kInfinity);
    best_tokens = scores > best ? tokens : best_tokens;
    best = max(scores, best);
  }
  const float top = max_of(best);
  int token = logits.size;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (best[lane] == top) token = std::min(token, static_cast<int>(best_tokens[lane]));
  }
  return token;
}

// The filters keep the tokens above some logit. So draw without the nucleus, and if the winner is
// outside it, draw again among the likelier tokens with the same noise: the result is the winner
// within the nucleus, and at a top_p of 0.95 nineteen draws in twenty are the last.
inline int draw(Logits logits, float peak, const SamplingRow& row, Noise noise) {
  const float sharpness = 1.f / row.temperature;
  float floor = std::numeric_limits<float>::lowest();
  if (row.top_k > 0 && row.top_k < logits.size) floor = logits.values[logits.top(row.top_k).back()];
  const float nucleus = row.top_p < 1 ? row.top_p * logits.mass(peak, sharpness, floor) : 0;
  if (row.min_p > 0) floor = std::max(floor, peak + row.temperature * std::log(row.min_p));
  for (;;) {
    const int token = noisy_argmax(logits, peak, sharpness, floor, noise);
    if (row.top_p >= 1 || logits.values[token] == peak) return token;
    floor = std::nextafter(logits.values[token], kInfinity);
    if (logits.mass(peak, sharpness, floor) < nucleus) return token;
  }
}

// Penalties are worked out from the request's tokens, so there is no state to rebuild or undo.
inline void penalize(Logits logits, const SamplingRow& row, const int32_t* tokens, int length) {
  static thread_local std::vector<int> counts;  // all -1 between calls
  counts.resize(logits.size, -1);
  const int first = row.repetition_penalty == 1 ? row.prompt_length : 0;
  for (int i = first; i < length; ++i) {
    counts[tokens[i]] = std::max(counts[tokens[i]], 0) + (i >= row.prompt_length);
  }
  for (int i = first; i < length; ++i) {
    const int count = std::exchange(counts[tokens[i]], -1);
    if (count < 0) continue;
    float& logit = logits.values[tokens[i]];
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    if (count > 0)
      logit -= row.presence_penalty + row.frequency_penalty * static_cast<float>(count);
  }
}

// The logits after biases, penalties and bars, for the token that follows `length` of `tokens`.
inline Logits adjust(Logits logits, const SamplingRow& row, const int32_t* tokens, int length,
                     const uint32_t* mask) {
  const bool penalized =
      row.repetition_penalty != 1 || row.presence_penalty != 0 || row.frequency_penalty != 0;
  const int num_barred = length < row.min_length ? row.num_stop_tokens : 0;
  if (!penalized && num_barred == 0 && row.num_biases == 0 && !mask) return logits;
  static thread_local std::vector<float> copy;  // logprobs come from the untouched row
  copy.resize(ceil_div(logits.size, kLanes) * kLanes);
  const Bits lane_bits = (Bits{} + 1) << (Bits)lane_numbers();
  for (int i = 0; i < logits.size; i += kLanes) {
    const Bits bits = (mask ? mask[i / 32] >> i % 32 : ~0u) & lane_bits;
    store(copy.data() + i, bits != 0 ? load(logits.values + i) : splat(-kInfinity));
  }
  logits.values = copy.data();
  for (int i = 0; i < row.num_biases; ++i) copy[row.bias_tokens[i]] += row.biases[i];
  if (penalized) penalize(logits, row, tokens, length);
  for (int i = 0; i < num_barred; ++i) copy[row.stop_tokens[i]] = -kInfinity;
  return logits;
}

inline int choose(Logits scores, const SamplingRow& row, int position) {
  const float peak = scores.peak();
  if (!std::isfinite(peak)) return peak < 0 ? kNoneAllowed : kNotFinite;
  if (row.temperature == 0) return scores.find(peak);
  return draw(scores, peak, row, Noise(row.key, position));
}

inline void report_logprobs(Sample& out, Logits logits, Logits listed, int num_top) {
  const float peak = logits.peak(), log_mass = std::log(logits.mass(peak, 1, -kInfinity));
  out.logprob = logits.values[out.token] - peak - log_mass;
  if (num_top == 0) return;
  int rank = 0;
  for (int token : listed.top(std::min(num_top, listed.size))) {
    out.top_tokens[rank] = token;
    out.top_logprobs[rank++] = listed.values[token] - peak - log_mass;
  }
}

// Inside the prompt the next token is known, and is only scored. Past it, the chosen token is
// written to the request's row, where the next step finds it. That comes last, because it
// replaces a draft that the penalties of later positions read.
void sample(Member& team, const Step& step, Sample* out, Rows rows) {
  team.for_each(step.num_logits(), [&](int i) {
    const Step::Token last = step.batch[step.logit_rows[i]];
    const SamplingRow& row = step.sampling[last.row];
    const int32_t* tokens = step.tokens[last.row];
    const int length = last.position + 1;
    const Logits logits{rows[i], rows.width};
    std::fill(rows[i] + rows.width, rows[i] + ceil_div(rows.width, kLanes) * kLanes, -kInfinity);

    Logits scores = logits;
    if (!logits.are_finite()) {
      out[i].token = kNotFinite;
    } else if (length < row.prompt_length) {
      out[i].token = tokens[length];
    } else {
      scores = adjust(logits, row, tokens, length, step.masks.data ? step.masks[i] : nullptr);
      out[i].token = choose(scores, row, length);
    }
    if (out[i].token >= 0 && row.num_logprobs >= 0)
      report_logprobs(out[i], logits, row.lists_scores ? scores : logits, row.num_logprobs);
  });
  team.for_each(1, [&](int) {
    for (int i = 0; i < step.num_logits(); ++i) {
      const auto [row, position, chunk] = step.batch[step.logit_rows[i]];
      if (position + 1 >= step.sampling[row].prompt_length)
        step.tokens[row][position + 1] = std::max(out[i].token, 0);
    }
  });
}
