// Routed experts. A step's rows are grouped by expert, so each expert in use is read once, and the
// others not at all.

// Leaves only the best groups of experts in the running. A group is as good as its best two.
INLINE void drop_groups(float* merits, int num_experts, const Routing& routing) {
  const int size = num_experts / routing.num_groups;
  float totals[kMaxExperts];
  for (int group = 0; group < routing.num_groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float merit : std::span(merits + group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    totals[group] = best + second;
  }
  for (int group = 0; group < routing.num_groups; ++group) {
    int num_better = 0;
    for (int other = 0; other < routing.num_groups; ++other) {
      num_better +=
          totals[other] > totals[group] || (totals[other] == totals[group] && other < group);
    }
    if (num_better >= routing.num_kept_groups) std::fill_n(merits + group * size, size, -kLargest);
  }
}

// It overwrites the scores. Whatever they hold, the chosen experts exist and differ.
void choose_experts(Choice* choices, float* scores, int num_experts, const Routing& routing) {
  const float peak = *std::max_element(scores, scores + num_experts);
  for (int i = 0; i < num_experts; i += kLanes) {
    const Vec own = load(scores + i);
    store(scores + i, routing.is_logistic ? times_logistic(splat(1.f), own) : exp(own - peak));
  }
  float merits[kMaxExperts], total = 0;
  for (int i = 0; i < num_experts; ++i) total += scores[i];
  const float share = routing.is_logistic ? 1.f : 1.f / total;
  for (int i = 0; i < num_experts; ++i) {
    const float merit = (scores[i] *= share) + routing.choice_bias[i];
    merits[i] = merit > -kLargest ? merit : -kLargest;
  }
  if (routing.num_kept_groups < routing.num_groups) drop_groups(merits, num_experts, routing);

  total = 1e-20f;
  for (Choice& choice : std::span(choices, routing.num_chosen)) {
    choice.expert = static_cast<int>(std::max_element(merits, merits + num_experts) - merits);
    merits[choice.expert] = -kInfinity;
    total += scores[choice.expert];
  }
  for (Choice& choice : std::span(choices, routing.num_chosen)) {
    const float weight = scores[choice.expert] / (routing.normalizes ? total : 1.f);
    choice.weight = weight * routing.scales[choice.expert];
  }
}

// A counting sort, which gives each choice its row among those of its expert.
void group_by_expert(Assignment& assignment, int num_choices, const Experts& experts) {
  const std::span choices(assignment.choices.data(), num_choices);
  int next_rows[kMaxExperts] = {};
  for (const Choice& choice : choices) ++next_rows[choice.expert];
  const int width = std::max(experts.up[0].input_width(), experts.down[0].input_width());
  assignment.num_blocks = 0;
  for (int expert = 0, first = 0; expert < experts.size(); ++expert) {
    const int count = std::exchange(next_rows[expert], first);
    const Blocking blocking(count, width);
    for (int block = 0; block < blocking.num_blocks; ++block) {
      assignment.blocks[assignment.num_blocks++] = {expert, first + blocking.first_row(block),
                                                    first + blocking.first_row(block + 1)};
    }
    first += count;
  }
  for (Choice& choice : choices) choice.row = next_rows[choice.expert]++;
}

template <class Dots>
void multiply_by_experts(Member& team, const Assignment& assignment, Rows out, Rows x,
                         std::span<const Matrix> matrices) {
  const int num_panels = ceil_div(matrices[0].num_columns(), kPanelWidth);
  team.for_each_repeatable(assignment.num_blocks * num_panels, [&](int task, Commit& commit) {
    const auto [expert, first, end] = assignment.blocks[task / num_panels];
    multiply_block<Dots>(out, x, first, end, matrices[expert], task % num_panels, false, commit);
  });
}

template <class Dots>
void run_experts(Member& team, int num_rows, Rows out, Rows x, Rows scores, const Experts& experts,
                 const ExpertRows& room, Assignment& assignment) {
  const int num_chosen = experts.routing.num_chosen;
  const Format up = experts.up[0].format, down = experts.down[0].format;
  const auto choices_of = [&](int row) {
    return std::span(&assignment.choices[row * num_chosen], num_chosen);
  };
  for_each_row(team, num_rows, [&](int row) {
    choose_experts(choices_of(row).data(), scores[row], experts.size(), experts.routing);
  });
  team.for_each(1, [&](int) { group_by_expert(assignment, num_rows * num_chosen, experts); });
  for_each_row(team, num_rows, [&](int row) {
    const float* input = x[row];
    if (has_quantized_inputs(up)) {
      input = room.inputs[choices_of(row)[0].row];
      quantize_row<Dots>(room.inputs[choices_of(row)[0].row], x[row], x.width, experts.up[0]);
    }
    for (const Choice& choice : choices_of(row).subspan(has_quantized_inputs(up))) {
      std::copy_n(input, room.inputs.width, room.inputs[choice.row]);
    }
  });

  multiply_by_experts<Dots>(team, assignment, room.units, room.inputs, experts.up);
  const Rows units = has_quantized_inputs(down)
                         ? quantize_rows<Dots>(team, num_rows * num_chosen, room.scratch,
                                               room.units, experts.down[0])
                         : room.units;
  multiply_by_experts<Dots>(team, assignment, room.outputs, units, experts.down);

  for_each_row(team, num_rows, [&](int row) {
    for (int i = 0; i < out.width; i += kLanes) {
      Vec sum = {};
      for (const Choice& choice : choices_of(row)) {
        sum = fma(splat(choice.weight), load(room.outputs[choice.row] + i), sum);
      }
      store(out[row] + i, sum);
    }
  });
}
