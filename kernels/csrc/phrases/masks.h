// Finds the tokens that would complete a phrase, without reading most of them.
#pragma once

#include <numeric>
#include <unordered_map>

#include "automaton.h"

namespace tokenlift {

// The tokens by their bytes. A node's descendants follow it, and so do their tokens.
struct TokenTree {
  struct Node {
    uint8_t byte;
    int32_t end = 0;  // the node after its last descendant
    int32_t first_token = 0;
  };

  std::vector<Node> nodes;
  std::vector<int32_t> tokens;

  explicit TokenTree(const std::vector<std::string>& bytes_of) : tokens(bytes_of.size()) {
    std::iota(tokens.begin(), tokens.end(), 0);
    std::sort(tokens.begin(), tokens.end(),
              [&](int a, int b) { return bytes_of[a] < bytes_of[b]; });
    std::vector<int32_t> path;
    const auto open = [&](uint8_t byte, size_t first_token) {
      path.push_back(static_cast<int32_t>(nodes.size()));
      nodes.push_back({byte, 0, static_cast<int32_t>(first_token)});
    };
    const auto close = [&](size_t num_kept) {
      for (; path.size() > num_kept; path.pop_back())
        nodes[path.back()].end = static_cast<int32_t>(nodes.size());
    };
    open(0, 0);
    std::string_view last;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const std::string_view bytes = bytes_of[tokens[i]];
      const size_t num_shared = std::ranges::mismatch(last, bytes).in1 - last.begin();
      close(1 + num_shared);
      for (const uint8_t byte : bytes.substr(num_shared)) open(byte, i);
      last = bytes;
    }
    close(0);
    open(0, tokens.size());  // it ends the last node's tokens
  }
};

// What comes before a token soon stops mattering: a reading falls into step with one that has less
// context. From there down the tree, the answer is the one that was worked out for that reading.
class Masker {
 public:
  using Mask = std::vector<uint32_t>;

  Masker(const Phrases& phrases, const TokenTree& tree) : phrases_(phrases), tree_(tree) {
    for (const bool decodes_escapes : {false, true}) {
      Mask& mask = without_context_[decodes_escapes];
      mask.assign((tree.tokens.size() + 31) / 32, ~0u);
      walk(mask, 0, Reading{decodes_escapes}, nullptr);
    }
  }

  bool is_for(const Cursor& cursor) const { return cursor.phrases == &phrases_; }

  Mask mask(const Cursor& cursor) {
    Mask all(without_context_[0].size(), ~0u);
    forget_beyond(kKeptBytes / (all.size() * sizeof(uint32_t)));
    for (const Reading& reading : cursor.readings) {
      const Mask own = mask_of(reading);
      for (size_t i = 0; i < all.size(); ++i) all[i] &= own[i];
    }
    return all;
  }

 private:
  static constexpr size_t kKeptBytes = 32 << 20;

  // Forks stay longest: where many phrases go on, the walk is long, and many replies pass by.
  void forget_beyond(size_t count) {
    if (known_.size() <= count) return;
    std::erase_if(known_, [&](const auto& entry) {
      return !phrases_.is_a_fork(static_cast<int32_t>(entry.first / 4));
    });
    if (known_.size() > count * 3 / 4) known_.clear();
  }

  Mask mask_of(const Reading& reading) {
    const Reading fresh{reading.decodes_escapes};
    if (reading == fresh) return without_context_[reading.decodes_escapes];
    Reading plain = fresh;
    plain.is_in_word = reading.is_in_word;
    plain.node = reading.node;
    const bool is_kept = reading == plain;
    const int64_t key = 4 * int64_t{plain.node} + 2 * plain.is_in_word + plain.decodes_escapes;
    if (const auto found = known_.find(key); is_kept && found != known_.end()) return found->second;

    Reading simpler = reading.is_at_prompt_end ? plain : fresh;
    if (is_kept && reading.node != 0) {
      simpler = plain;
      simpler.node = phrases_.simpler_than(reading.node);
    }
    Mask mask = mask_of(simpler);
    walk(mask, 0, reading, &simpler);
    if (is_kept) known_[key] = mask;
    return mask;
  }

  // `mask` comes with the answers for `simpler`, which is null where that has matched.
  void walk(Mask& mask, int32_t parent, const Reading& reading, const Reading* simpler) const {
    const auto& nodes = tree_.nodes;
    for (int32_t child = parent + 1; child < nodes[parent].end; child = nodes[child].end) {
      Reading ours = reading, theirs = simpler ? *simpler : Reading{};
      const bool has_theirs = simpler && !phrases_.read(theirs, nodes[child].byte);
      if (phrases_.read(ours, nodes[child].byte)) {
        set(mask, child, nodes[child].end, false);
      } else if (!has_theirs || ours != theirs) {
        if (!has_theirs) set(mask, child, child + 1, true);
        walk(mask, child, ours, has_theirs ? &theirs : nullptr);
      }
    }
  }

  void set(Mask& mask, int32_t first_node, int32_t end_node, bool is_allowed) const {
    for (int i = tree_.nodes[first_node].first_token; i < tree_.nodes[end_node].first_token; ++i) {
      const uint32_t token = tree_.tokens[i], bit = 1u << token % 32;
      mask[token / 32] = is_allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
    }
  }

  const Phrases& phrases_;
  const TokenTree& tree_;
  std::array<Mask, 2> without_context_;
  std::unordered_map<int64_t, Mask> known_;
};

}  // namespace tokenlift
