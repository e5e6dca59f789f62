// The Python face of the search for banned phrases.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "masks.h"

namespace nb = nanobind;

namespace tokenlift {
namespace {

using Folds = nb::ndarray<const uint32_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using Flags = nb::ndarray<const bool, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::string_view view_of(const nb::bytes& text) { return {text.c_str(), text.size()}; }

// Each cursor holds the phrases themselves: holding the one before it would keep every one alive.
struct HeldCursor {
  nb::object phrases;
  Cursor cursor;

  // None if the text completes a phrase.
  std::optional<HeldCursor> after(const nb::bytes& text) const {
    HeldCursor next = *this;
    for (const uint8_t byte : view_of(text)) {
      if (next.cursor.read(byte)) return std::nullopt;
    }
    return next;
  }

  // The most leading bytes after which no phrase is under way.
  size_t num_settled(const nb::bytes& text) const {
    Cursor next = cursor;
    size_t count = 0;
    for (size_t i = 0; i < text.size() && !next.read(text.c_str()[i]); ++i) {
      if (std::ranges::all_of(next.readings, &Reading::is_settled)) count = i + 1;
    }
    return count;
  }
};

void make_alphabet(Alphabet* self, Folds folds, Flags are_in_words) {
  const size_t size = are_in_words.size();
  if (folds.shape(0) != size) throw std::invalid_argument("the tables differ in length");
  new (self) Alphabet{std::vector<Alphabet::Fold>(size),
                      std::vector<bool>(are_in_words.data(), are_in_words.data() + size)};
  std::memcpy(self->folds.data(), folds.data(), folds.nbytes());
}

void make_cursor(HeldCursor* self, const Phrases& phrases, const nb::bytes& prompt) {
  nb::object owner = nb::find(phrases);
  const std::string_view text = view_of(prompt);
  nb::gil_scoped_release released;
  new (self) HeldCursor{std::move(owner), Cursor(phrases, text)};
}

void make_tree(TokenTree* self, const std::vector<nb::bytes>& bytes_of) {
  std::vector<std::string> texts;
  for (const nb::bytes& bytes : bytes_of) texts.emplace_back(view_of(bytes));
  new (self) TokenTree(texts);
}

nb::bytes mask_of(Masker& masker, const HeldCursor& held) {
  if (!masker.is_for(held.cursor)) throw std::invalid_argument("the cursor has other phrases");
  const Masker::Mask mask = masker.mask(held.cursor);
  return nb::bytes(mask.data(), mask.size() * sizeof(uint32_t));
}

}  // namespace

void bind_phrases(nb::module_& module) {
  nb::class_<Alphabet>(module, "Alphabet").def("__init__", &make_alphabet);
  nb::class_<Phrases>(module, "Phrases")
      .def(nb::init<const Alphabet&, const std::vector<std::string>&, bool>(),
           nb::keep_alive<1, 2>(), Unlocked());
  nb::class_<HeldCursor>(module, "Cursor")
      .def("__init__", &make_cursor)
      .def("after", &HeldCursor::after)
      .def("num_settled", &HeldCursor::num_settled);
  nb::class_<TokenTree>(module, "TokenTree").def("__init__", &make_tree);
  nb::class_<Masker>(module, "Masker")
      .def(nb::init<const Phrases&, const TokenTree&>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>(), Unlocked())
      .def("mask", &mask_of);
}

}  // namespace tokenlift
