// The row-wise ops between the matmuls.

INLINE void normalize(float* to, const float* from, int size, const float* weight, float epsilon) {
  const float scale =
      1.f / std::sqrt(sum_of_squares(from, size) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; i += kLanes) store(to + i, load(from + i) * scale * load(weight + i));
}

void rms_norm(Member& team, int num_rows, Rows out, Rows x, const float* weight, float epsilon) {
  for_each_row(team, num_rows,
               [&](int row) { normalize(out[row], x[row], x.width, weight, epsilon); });
}

void layer_norm(Member& team, int num_rows, Rows out, Rows x, const float* weight,
                const float* bias, float epsilon) {
  for_each_row(team, num_rows, [&](int row) {
    float* to = out[row];
    Vec sums = {};
    for (int i = 0; i < x.width; i += kLanes) sums += load(x[row] + i);
    const float mean = sum_of(sums) / static_cast<float>(x.width);
    for (int i = 0; i < x.width; i += kLanes) store(to + i, load(x[row] + i) - mean);
    normalize(to, to, x.width, weight, epsilon);
    for (int i = 0; i < x.width; i += kLanes) store(to + i, load(to + i) + load(bias + i));
  });
}

void add(Member& team, int num_rows, Rows out, Rows x) {
  for_each_row(team, num_rows, [&](int row) {
    for (int i = 0; i < x.width; i += kLanes) {
      store(out[row] + i, load(out[row] + i) + load(x[row] + i));
    }
  });
}

void multiply(Member& team, int num_rows, Rows out, Rows factors, bool is_logistic) {
  for_each_row(team, num_rows, [&](int row) {
    for (int i = 0; i < out.width; i += kLanes) {
      const Vec own = load(out[row] + i);
      const Vec by = factors.width == 1 ? splat(*factors[row]) : load(factors[row] + i);
      store(out[row] + i, is_logistic ? times_logistic(own, by) : own * by);
    }
  });
}
