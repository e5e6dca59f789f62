// Finds banned phrases in bytes: UTF-8, then JSON's escapes, then folded letters, then
// Aho-Corasick.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tokenlift {

// What Python's Unicode tables say of each character. Those past the end are only themselves.
struct Alphabet {
  using Fold = std::array<char32_t, 3>;  // padded with zeros; all whitespace folds to a space

  std::vector<Fold> folds;
  std::vector<bool> are_in_words;
};

// One way to read a text, as far as it has come.
struct Reading {
  bool decodes_escapes = false;
  bool is_in_word = false;
  bool is_at_prompt_end = false;  // a whole word that ends here is the prompt's own
  int8_t num_missing_bytes = 0, num_bytes = 0;
  int8_t escape_length = 0;  // so far, with its backslash
  char16_t unit = 0, high_surrogate = 0;
  char32_t character = 0;
  int32_t node = 0;

  bool operator==(const Reading&) const = default;
  bool is_settled() const {
    return node == 0 && num_missing_bytes == 0 && escape_length == 0 && high_surrogate == 0;
  }
};

class Phrases {
 public:
  Phrases(const Alphabet& alphabet, const std::vector<std::string>& phrases, bool whole_words)
      : alphabet_(alphabet), whole_words_(whole_words) {
    std::vector<std::u32string> spellings;
    for (const std::string& phrase : phrases) {
      std::u32string symbols;
      Reading reading;
      for (const uint8_t byte : phrase) {
        read_byte(reading, byte, [&](char32_t symbol, bool) {
          if (symbol != ' ' || !(symbols.empty() || symbols.back() == ' ')) symbols += symbol;
        });
      }
      if (reading.is_in_word) symbols += kWordEnd;
      if (symbols.ends_with(' ')) symbols.pop_back();
      if (!symbols.empty()) spellings.push_back(std::move(symbols));
    }
    std::sort(spellings.begin(), spellings.end());
    build(spellings);
  }

  // Says whether the byte completes a phrase.
  bool read(Reading& reading, uint8_t byte) const {
    bool is_match = false;
    read_byte(reading, byte, [&](char32_t symbol, bool counts) {
      if (symbol != ' ' || nodes_[reading.node].symbol != ' ')
        reading.node = follow(reading.node, symbol);
      is_match |= counts && nodes_[reading.node].is_match;
    });
    return is_match;
  }

  bool is_a_fork(int32_t node) const { return node == 0 || nodes_[node].num_children > 1; }

  // A node for a shorter end of the same text.
  int32_t simpler_than(int32_t node) const {
    constexpr int kMaxChain = 6;  // a phrase like "aaaa" makes a long one, and each link is a walk
    int32_t end = node;
    for (int i = 0; i < kMaxChain; ++i) end = nodes_[end].fallback;
    return end == 0 ? nodes_[node].fallback : 0;
  }

 private:
  // For whole words, both the phrases and the text get these around each word.
  static constexpr char32_t kWordStart = 0x110000, kWordEnd = 0x110020, kInvalid = 0xFFFD;

  struct Node {
    char32_t symbol;
    bool is_match = false;
    int32_t fallback = 0, first_child = 0, num_children = 0;
    uint64_t child_hashes = 0;  // most lookups fail, and this says so at once
  };

  // Breadth first, so that a node's children lie together, and its fallback is complete.
  void build(const std::vector<std::u32string>& sorted) {
    struct Span {
      size_t begin, end, depth;
    };
    std::vector<Span> spans{{0, sorted.size(), 0}};
    nodes_.push_back({0});
    for (size_t parent = 0; parent < nodes_.size(); ++parent) {
      auto [begin, end, depth] = spans[parent];
      while (begin < end && sorted[begin].size() == depth) ++begin;
      nodes_[parent].first_child = static_cast<int32_t>(nodes_.size());
      for (size_t next = begin; begin < end; begin = next) {
        Node child{sorted[begin][depth]};
        while (next < end && sorted[next][depth] == child.symbol) ++next;
        if (parent > 0) child.fallback = follow(nodes_[parent].fallback, child.symbol);
        child.is_match = sorted[begin].size() == depth + 1 || nodes_[child.fallback].is_match;
        nodes_.push_back(child);
        spans.push_back({begin, next, depth + 1});
        nodes_[parent].num_children += 1;
        nodes_[parent].child_hashes |= uint64_t{1} << child.symbol % 64;
      }
    }
  }

  int32_t follow(int32_t from, char32_t symbol) const {
    for (;; from = nodes_[from].fallback) {
      if (const Node& node = nodes_[from]; node.child_hashes >> symbol % 64 & 1) {
        const Node *first = nodes_.data() + node.first_child, *last = first + node.num_children;
        const Node* found = std::ranges::lower_bound(first, last, symbol, {}, &Node::symbol);
        if (found != last && found->symbol == symbol)
          return static_cast<int32_t>(found - nodes_.data());
      }
      if (from == 0) return 0;
    }
  }

  template <class Emit>
  void read_byte(Reading& reading, uint8_t byte, Emit emit) const {
    const auto finish = [&](char32_t character) {
      reading.character = reading.num_missing_bytes = reading.num_bytes = 0;
      read_character(reading, character, emit);
    };
    if (reading.num_missing_bytes > 0 && byte >> 6 == 2) {
      const char32_t c = reading.character = reading.character << 6 | (byte & 0x3F);
      if (--reading.num_missing_bytes > 0) return;
      const char32_t least = reading.num_bytes == 2   ? 0x80
                             : reading.num_bytes == 3 ? 0x800
                                                      : 0x10000;
      return finish(c < least || c > 0x10FFFF || c >> 11 == 0x1B ? kInvalid : c);
    }
    if (reading.num_missing_bytes > 0) finish(kInvalid);
    if (byte < 0xC2 || byte > 0xF4) return finish(byte < 0x80 ? byte : kInvalid);
    reading.num_bytes = byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
    reading.num_missing_bytes = reading.num_bytes - 1;
    reading.character = byte & (0x7F >> reading.num_bytes);
  }

  template <class Emit>
  void read_character(Reading& reading, char32_t c, Emit emit) const {
    const auto finish = [&](char32_t letter) {
      const char32_t high = std::exchange(reading.high_surrogate, 0);
      reading.escape_length = reading.unit = 0;
      if (high && letter >> 10 == 0x37)
        return read_letter(reading, 0x10000 + ((high & 0x3FF) << 10 | (letter & 0x3FF)), emit);
      if (high) read_letter(reading, kInvalid, emit);
      if (letter >> 10 == 0x36) reading.high_surrogate = static_cast<char16_t>(letter);
      if (letter >> 10 != 0x36) read_letter(reading, letter, emit);
    };
    constexpr std::u32string_view kNames = U"\"\\/bfnrt", kMeanings = U"\"\\/\b\f\n\r\t";
    constexpr std::u32string_view kDigits = U"0123456789abcdefABCDEF";
    if (reading.escape_length == 1) {
      if (const size_t at = kNames.find(c); at != kNames.npos) return finish(kMeanings[at]);
      if (c == 'u') return void(reading.escape_length = 2);
    } else if (const size_t at = reading.escape_length ? kDigits.find(c) : kDigits.npos;
               at != kDigits.npos) {
      reading.unit = static_cast<char16_t>(reading.unit << 4 | (at < 16 ? at : at - 6));
      if (++reading.escape_length == 6) finish(reading.unit);
      return;
    }
    if (reading.escape_length > 0) finish(kInvalid);
    if (c == '\\' && reading.decodes_escapes) return void(reading.escape_length = 1);
    finish(c);
  }

  template <class Emit>
  void read_letter(Reading& reading, char32_t c, Emit emit) const {
    const bool is_listed = c < alphabet_.folds.size();
    const bool is_in_word = whole_words_ && is_listed && alphabet_.are_in_words[c];
    const bool follows_prompt = std::exchange(reading.is_at_prompt_end, false);
    if (std::exchange(reading.is_in_word, is_in_word) != is_in_word)
      emit(is_in_word ? kWordStart : kWordEnd, !follows_prompt);
    const Alphabet::Fold fold = is_listed ? alphabet_.folds[c] : Alphabet::Fold{c};
    for (int i = 0; i < 3 && (i == 0 || fold[i]); ++i) emit(fold[i], true);
  }

  const Alphabet& alphabet_;
  bool whole_words_;
  std::vector<Node> nodes_;
};

// A reply is read with and without escapes, each both by itself and as the sequel of its prompt.
struct Cursor {
  const Phrases* phrases;
  std::vector<Reading> readings;

  Cursor(const Phrases& of, std::string_view prompt) : phrases(&of) {
    for (const bool decodes_escapes : {false, true}) {
      Reading alone{decodes_escapes}, sequel = alone;
      for (const uint8_t byte : prompt) of.read(sequel, byte);
      sequel.is_at_prompt_end = !prompt.empty();
      readings.insert(readings.end(), {alone, sequel});
    }
  }

  bool read(uint8_t byte) {
    bool is_match = false;
    for (Reading& reading : readings) is_match |= phrases->read(reading, byte);
    readings.erase(std::unique(readings.begin(), readings.end()), readings.end());
    return is_match;
  }
};

}  // namespace tokenlift
