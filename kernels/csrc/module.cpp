// The Python face of the kernels: records a pass as a list of ops, and replays it in one call.
// Shapes and indices are checked here, so that a caller's mistake is an exception, not a crash.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace nb = nanobind;

namespace tokenlift {
namespace {

template <class T, int kDims>
using Dense = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Activations = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Pages = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <class Array>
int extent(const Array& array, int dim) {
  return static_cast<int>(array.shape(dim));
}

template <class Array>
auto table_of(const Array& array) {
  using T = std::remove_pointer_t<decltype(array.data())>;
  return Table<T>{array.data(), extent(array, 1), static_cast<std::ptrdiff_t>(array.stride(0))};
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

struct Processor {
  const Kernels& kernels;
  ThreadPool pool;

  Processor(const std::string& instruction_set, int num_threads)
      : kernels(kernels_named(instruction_set)), pool(std::max(num_threads, 1)) {}

  int padded(int width) const { return ceil_div(width, kernels.panel_width) * kernels.panel_width; }
};

struct PackedMatrix {
  Dense<uint8_t, 1> memory;
  Dense<const float, 1> bias;
  Matrix matrix;

  PackedMatrix(Processor& processor, Dense<uint8_t, 1> into, Dense<const uint8_t, 2> weights,
               Format format, int num_inputs, bool gated, bool gelu,
               Dense<const float, 1> padded_bias)
      : memory(into),
        bias(padded_bias),
        matrix{into.data(), format, num_inputs, extent(weights, 0) / (gated ? 2 : 1),
               gated,       gelu,   bias.data()} {
    require(num_inputs > 0 && extent(weights, 1) == matrix.num_lines() * bytes_of(format),
            "a column has the wrong size for its format");
    require(format != Format::kBFloat16Pairs || processor.kernels.takes_pairs,
            "this instruction set doesn't multiply pairs");
    require(format != Format::kInt16 || processor.kernels.takes_int16,
            "this instruction set doesn't multiply int16");
    require(!bias.is_valid() || (!gated && extent(bias, 0) == processor.padded(matrix.num_outputs)),
            "a bias is padded to whole panels, and a gated matrix has none");
    require(into.size() == processor.padded(matrix.num_columns()) * weights.shape(1),
            "the memory must fit the padded weights exactly");
    nb::gil_scoped_release released;
    processor.pool.run([&](Member& team) { processor.kernels.pack(team, matrix, weights.data()); });
  }
};

struct LayerCache {
  Pages memory;
  Cache cache;

  LayerCache(Pages pages, Format format, int num_heads, int head_size, int page_size)
      : memory(pages), cache{table_of(pages), format, num_heads, head_size, page_size, {}} {
    require(format == Format::kFloat16 || format == Format::kFloat32, "the cache is fp16 or fp32");
    require(num_heads > 0 && head_size > 0 && head_size <= kMaxHeadSize && page_size > 0 &&
                head_size % kMaxLanes == 0 && page_size % kMaxLanes == 0,
            "head size and page size must be multiples of 16, and head size at most 256");
    require(pages.stride(1) == 1 &&
                extent(pages, 1) == 2 * num_heads * head_size * page_size * bytes_of(format),
            "a page has the wrong size");
  }

  void copy_page(int source, int target) {
    require(std::min(source, target) >= 0 && std::max(source, target) < extent(memory, 0),
            "a page is outside the cache");
    std::memmove(cache.pages[target], cache.pages[source], cache.pages.width);
  }
};

// Each op keeps its arrays alive by capturing them.
class Program {
 public:
  Program(Processor& processor, Dense<int32_t, 2> tokens, Dense<const uint8_t, 2> sampling)
      : processor_(processor),
        kernels_(processor.kernels),
        tokens_(tokens),
        sampling_(sampling),
        step_{table_of(tokens), reinterpret_cast<const SamplingRow*>(sampling.data())},
        max_length_(extent(tokens, 1) - 1) {
    require(sampling.shape(1) == sizeof(SamplingRow), "SAMPLING_ROW differs from SamplingRow");
    require(sampling.shape(0) == tokens.shape(0), "the state's tables must have the same rows");
  }

  void embed(Activations out, PackedMatrix table, float scale) {
    vocab_size_ = std::min(vocab_size_, table.matrix.num_outputs);
    const Rows to = rows(out, table.matrix.num_inputs);
    ops_.push_back([this, out, to, table, scale](Member& team) {
      kernels_.embed(team, step_, to, table.matrix, scale);
    });
  }

  void add_positions(Activations out, PackedMatrix table) {
    max_length_ = std::min(max_length_, table.matrix.num_outputs);
    const Rows to = rows(out, table.matrix.num_inputs);
    ops_.push_back([this, out, to, table](Member& team) {
      kernels_.add_positions(team, step_, to, table.matrix);
    });
  }

  void rms_norm(Activations out, Activations x, Dense<const float, 1> weight, float epsilon) {
    require(weight.size() % kMaxLanes == 0, "the hidden size must be a multiple of 16");
    const Rows to = rows(out, extent(weight, 0)), from = rows(x, extent(weight, 0));
    ops_.push_back([this, out, x, to, from, weight, epsilon, selected = selected_](Member& team) {
      kernels_.rms_norm(team, num_rows(selected), to, from, weight.data(), epsilon);
    });
  }

  void layer_norm(Activations out, Activations x, Dense<const float, 1> weight,
                  Dense<const float, 1> bias, float epsilon) {
    require(weight.size() % kMaxLanes == 0 && bias.size() == weight.size(),
            "the hidden size must be a multiple of 16, with a bias for each weight");
    const Rows to = rows(out, extent(weight, 0)), from = rows(x, extent(weight, 0));
    ops_.push_back([this, out, x, to, from, weight, bias, epsilon,
                    selected = selected_](Member& team) {
      kernels_.layer_norm(team, num_rows(selected), to, from, weight.data(), bias.data(), epsilon);
    });
  }

  void apply(const std::string& name, Activations x, Dense<const float, 2> table,
             std::vector<float> numbers) {
    const auto op = std::ranges::find(kernels_.row_ops, name, &RowOp::name);
    require(op != kernels_.row_ops.end(), "row_ops.h has no op of that name");
    RowArguments given{{}, 0, numbers};
    if (table.is_valid()) given = {table_of(table), extent(table, 0), numbers};
    const Rows own = rows(x, extent(x, 1));
    require(numbers.size() == op->num_numbers && op->fits(own.width, max_length_, given),
            "the op's arguments don't fit its rows");
    ops_.push_back([this, x, own, table, op, given, selected = selected_](Member& team) {
      kernels_.apply(team, step_, num_rows(selected), own, *op, given);
    });
  }

  void add(Activations out, Activations x) {
    const Rows to = rows(out, extent(x, 1)), from = rows(x, extent(x, 1));
    ops_.push_back([this, out, x, to, from, selected = selected_](Member& team) {
      kernels_.add(team, num_rows(selected), to, from);
    });
  }

  void linear(Activations out, Activations x, Activations scratch, PackedMatrix weights,
              bool add_to_out) {
    const Matrix& matrix = weights.matrix;
    require(!(add_to_out && matrix.gated), "a gated layer can't add to its output");
    require(scratch.is_valid() == has_quantized_inputs(matrix.format),
            "quantized activations need scratch rows, and no others do");
    const Rows to = rows(out, matrix.num_outputs), from = rows(x, matrix.num_inputs);
    const Rows room = scratch.is_valid() ? rows(scratch, matrix.scratch_width()) : Rows{};
    ops_.push_back([this, out, x, scratch, to, from, room, weights, add_to_out,
                    selected = selected_](Member& team) {
      kernels_.linear(team, num_rows(selected), to, from, room, weights.matrix, add_to_out);
    });
  }

  void attention(Activations out, Activations qkv, Dense<const float, 2> cos_sin, LayerCache layer,
                 Dense<const int32_t, 2> page_table, int window, float softcap) {
    require(window >= 0 && softcap >= 0, "a window and a cap can't be negative");
    require(page_table.shape(0) == tokens_.shape(0), "a page table has a row for each request");
    Cache& cache = layer.cache;
    cache.page_table = table_of(page_table);
    const int kv_width = cache.num_heads * cache.head_size, width = extent(out, 1);
    require(width > 0 && width % kv_width == 0, "query heads must be a multiple of cache heads");
    require(extent(cos_sin, 1) == cache.head_size, "the rotations must match the head size");
    require(page_size_ == 0 || page_size_ == cache.page_size, "layers must share a page size");
    page_size_ = cache.page_size;
    auto& group = groups_.try_emplace(page_table.data(), page_table, kUnlimited).first->second;
    group.num_pages = std::min(group.num_pages, extent(layer.memory, 0));
    max_length_ = std::min({max_length_, extent(cos_sin, 0), cache.page_table.width * page_size_});
    const Rows to = rows(out, width), from = rows(qkv, width + 2 * kv_width);
    ops_.push_back([this, out, qkv, to, from, cos_sin, layer, window, softcap](Member& team) {
      kernels_.rope_and_store(team, step_, from, table_of(cos_sin), layer.cache);
      kernels_.attend(team, step_, to, from, layer.cache, {window, softcap});
    });
  }

  // The ops after this one see only the rows whose logits are wanted.
  void select_logit_rows(Activations out, Activations x) {
    const Rows to = rows(out, extent(x, 1)), from = rows(x, extent(x, 1));
    ops_.push_back([this, out, x, to, from](Member& team) {
      team.for_each(step_.num_logits(),
                    [&](int i) { std::copy_n(from[step_.logit_rows[i]], from.width, to[i]); });
    });
    selected_ = true;
  }

  void sample(Dense<uint8_t, 2> out, Activations logits) {
    require(out.shape(1) == sizeof(Sample), "SAMPLE differs from Sample");
    max_tokens_ = std::min(max_tokens_, extent(out, 0));
    vocab_size_ = std::min(vocab_size_, extent(logits, 1));
    const Rows from = rows(logits, vocab_size_);
    ops_.push_back([this, out, logits, from](Member& team) {
      kernels_.sample(team, step_, reinterpret_cast<Sample*>(out.data()), from);
    });
  }

  // Returns the number of rows that reached the sampler.
  int run(Dense<const int32_t, 2> chunks, Dense<const bool, 1> abandon,
          Dense<const uint32_t, 2> masks) {
    require(abandon.size() == 1, "there is one flag to abandon a pass");
    require(chunks.shape(1) * sizeof(int32_t) == sizeof(Chunk), "a chunk has four fields");
    const auto* first = reinterpret_cast<const Chunk*>(chunks.data());
    const auto* last = first + chunks.shape(0);
    std::for_each(first, last, [this](const Chunk& chunk) { check(chunk); });
    step_.assign(first, last);
    require(step_.num_tokens() <= max_tokens_, "the step has more tokens than its buffers");
    require(!masks.is_valid() || (extent(masks, 0) == step_.num_logits() &&
                                  extent(masks, 1) >= ceil_div(vocab_size_, 32)),
            "there must be a mask for each row of logits, with a bit for each token");
    step_.masks = masks.is_valid() ? table_of(masks) : Table<const uint32_t>{};
    nb::gil_scoped_release released;
    const auto all_ops = [this](Member& team) {
      for (const auto& op : ops_) op(team);
    };
    processor_.pool.run(all_ops, abandon.data());
    return step_.num_logits();
  }

 private:
  int num_rows(bool selected) const { return selected ? step_.num_logits() : step_.num_tokens(); }

  Rows rows(const Activations& array, int width) {
    require(extent(array, 1) == width, "the activations have the wrong width");
    require(array.stride(1) == 1 && array.stride(0) >= processor_.padded(width),
            "rows of activations must be padded to whole panels");
    max_tokens_ = std::min(max_tokens_, extent(array, 0));
    return table_of(array);
  }

  static bool all_below(const int32_t* values, int count, int limit) {
    return std::all_of(values, values + count, [=](int32_t x) { return x >= 0 && x < limit; });
  }

  void check(const Chunk& chunk) const {
    require(chunk.row >= 0 && chunk.row < extent(tokens_, 0), "a chunk's row is out of range");
    require(chunk.start >= 0 && chunk.count > 0 && chunk.count <= max_length_ - chunk.start &&
                chunk.num_logits >= 0 && chunk.num_logits <= chunk.count,
            "a chunk's positions are out of range");
    const int end = chunk.start + chunk.count;
    require(all_below(step_.tokens[chunk.row] + chunk.start, chunk.count, vocab_size_),
            "a token is outside the vocabulary");
    for (const auto& [address, group] : groups_) {
      const int32_t* pages = table_of(group.page_table)[chunk.row];
      require(all_below(pages, ceil_div(end, page_size_), group.num_pages),
              "a page is outside the cache");
    }
  }

  struct CacheGroup {
    Dense<const int32_t, 2> page_table;
    int num_pages;

    CacheGroup(Dense<const int32_t, 2> table, int count) : page_table(table), num_pages(count) {}
  };

  static constexpr int kUnlimited = std::numeric_limits<int>::max();

  Processor& processor_;
  const Kernels& kernels_;
  Dense<int32_t, 2> tokens_;
  std::map<const int32_t*, CacheGroup> groups_;  // by the address of their page tables
  Dense<const uint8_t, 2> sampling_;
  Step step_;
  std::vector<ThreadPool::Program> ops_;
  bool selected_ = false;
  int page_size_ = 0;
  int max_length_, max_tokens_ = kUnlimited, vocab_size_ = kUnlimited;
};

}  // namespace

void bind_phrases(nb::module_& module);

NB_MODULE(_native, module) {
  // An engine's thread may still hold its program when the process exits.
  nb::set_leak_warnings(false);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBFloat16)
      .value("bfloat16_pairs", Format::kBFloat16Pairs)
      .value("int8", Format::kInt8)
      .value("int16", Format::kInt16);
  module.attr("MAX_WEIGHT_NORM") = kMaxWeightNorm;
  module.attr("BLOCK_INPUTS") = kBlockInputs;
  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("takes_pairs", [](const Processor& self) { return self.kernels.takes_pairs; })
      .def_prop_ro("takes_int16", [](const Processor& self) { return self.kernels.takes_int16; })
      .def("padded", &Processor::padded);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Processor&, Dense<uint8_t, 1>, Dense<const uint8_t, 2>, Format, int, bool, bool,
                    Dense<const float, 1>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def_prop_ro("scratch_width",
                   [](const PackedMatrix& self) { return self.matrix.scratch_width(); })
      .def_prop_ro("num_inputs", [](const PackedMatrix& self) { return self.matrix.num_inputs; })
      .def_prop_ro("num_outputs", [](const PackedMatrix& self) { return self.matrix.num_outputs; });
  nb::class_<LayerCache>(module, "Cache")
      .def(nb::init<Pages, Format, int, int, int>())
      .def("copy_page", &LayerCache::copy_page)
      .def_prop_ro("width", [](const LayerCache& self) {
        return self.cache.num_heads * self.cache.head_size;
      });
  nb::class_<Program>(module, "Program")
      .def(nb::init<Processor&, Dense<int32_t, 2>, Dense<const uint8_t, 2>>(),
           nb::keep_alive<1, 2>())
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("layer_norm", &Program::layer_norm)
      .def("apply", &Program::apply, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("add", &Program::add)
      .def("add_positions", &Program::add_positions)
      .def("linear", &Program::linear, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("attention", &Program::attention)
      .def("select_logit_rows", &Program::select_logit_rows)
      .def("sample", &Program::sample)
      .def("run", &Program::run, nb::arg(), nb::arg(), nb::arg().none());
  bind_phrases(module);
}

}  // namespace tokenlift
