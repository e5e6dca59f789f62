// The ops that change each token's row in place. row_ops.py declares them, under the same names.
// Each has a function that changes one row, and one that says if its arguments fit the rows.

void norm_parts(float* row, int, int, const RowArguments& given) {
  const float epsilon = given.numbers[0];
  float* part = row + static_cast<int>(given.numbers[1]);
  for (int i = 0; i < given.table_height; ++i, part += given.table.width) {
    normalize(part, part, given.table.width, given.table[i], epsilon);
  }
}

bool norm_parts_fits(int width, int, const RowArguments& given) {
  const int first = static_cast<int>(given.numbers[1]);
  return given.table.width % kMaxLanes == 0 && first >= 0 &&
         first + given.table_height * given.table.width <= width;
}

void softcap(float* row, int width, int, const RowArguments& given) {
  cap_scores(row, width, given.numbers[0]);
}

bool softcap_fits(int, int, const RowArguments& given) { return given.numbers[0] > 0; }

void scale_by_position(float* row, int, int position, const RowArguments& given) {
  const float factor = *given.table[position];
  for (int i = 0; i < static_cast<int>(given.numbers[0]); ++i) row[i] *= factor;
}

bool scale_by_position_fits(int width, int num_positions, const RowArguments& given) {
  return given.numbers[0] <= static_cast<float>(width) && given.table.width == 1 &&
         given.table_height >= num_positions;
}

void scale(float* row, int width, int, const RowArguments& given) {
  for (int i = 0; i < width; i += kLanes) store(row + i, load(row + i) * given.numbers[0]);
}

bool scale_fits(int, int, const RowArguments&) { return true; }

constexpr RowOp kRowOps[] = {
    {"norm_parts", 2, norm_parts, norm_parts_fits},
    {"softcap", 1, softcap, softcap_fits},
    {"scale_by_position", 1, scale_by_position, scale_by_position_fits},
    {"scale", 1, scale, scale_fits},
};

void apply(Member& team, const Step& step, int num_rows, Rows x, const RowOp& op,
           const RowArguments& given) {
  for_each_row(team, num_rows,
               [&](int row) { op.run(x[row], x.width, step.batch[row].position, given); });
}
