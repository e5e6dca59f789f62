// Reads embeddings out of a packed matrix, so that a tied output layer needs no copy.

template <class Take>
INLINE void read_row(const Matrix& table, int row, const Take& take) {
  if (table.has_codes()) return read_coded_column(table, row, take);
  with_format(table.format, [&](auto format) {
    auto panel = Panel<format.value>::of(table, row / kPanelWidth);
    panel.upcoming = reinterpret_cast<uintptr_t>(panel.weights);
    const auto word = [&](int line) {
      Vec w[kMatmulVecs];
      panel.get(line, w);
      return ((Bits)w[row % kPanelWidth / kLanes])[row % kLanes];
    };
    for (int k = 0; k < table.num_inputs; ++k) {
      if constexpr (format.value == Format::kInt8) {
        const int group = k / kGroupInputs;
        const float scale = std::bit_cast<float>(word(group * (kGroupInputs / 4 + 1)));
        take(k, scale * (static_cast<float>(word(group + 1 + k / 4) >> k % 4 * 8 & 0xff) - 128));
      } else if constexpr (format.value == Format::kInt16) {
        const auto level = static_cast<int16_t>(word(1 + k / 2) >> k % 2 * 16);
        take(k, std::bit_cast<float>(word(0)) * level);
      } else if constexpr (format.value == Format::kCompactInt16) {
        take(k, std::bit_cast<float>(word(0)) *
                    compact_level([&](int line) { return word(1 + line); }, k));
      } else if constexpr (format.value == Format::kBFloat16Pairs) {
        take(k, std::bit_cast<float>(word(k / 2) >> k % 2 * 16 << 16));
      } else {
        take(k, std::bit_cast<float>(word(k)));
      }
    }
  });
}

void embed(Member& team, const Step& step, Rows out, const Matrix& table, float scale) {
  for_each_row(team, step.num_tokens(), [&](int i) {
    const int token = step.tokens[step.batch[i].row][step.batch[i].position];
    read_row(table, token, [&](int k, float value) { out[i][k] = scale * value; });
  });
}

void add_positions(Member& team, const Step& step, Rows out, const Matrix& table) {
  for_each_row(team, step.num_tokens(), [&](int i) {
    read_row(table, step.batch[i].position, [&](int k, float value) { out[i][k] += value; });
  });
}
