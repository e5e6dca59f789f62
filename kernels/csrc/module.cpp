// The Python face of the kernels: records a pass as a list of ops, and replays it in one call.
// Shapes and indices are checked here, so that a caller's mistake is an exception, not a crash.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <string>

#include "arrays.h"
#include "numa.h"

namespace tokenlift {
namespace {

// Each op keeps its arrays alive by capturing them.
class Program {
 public:
  Program(Processor& processor, Dense<int32_t, 2> tokens, Dense<const uint8_t, 2> sampling)
      : processor_(processor),
        kernels_(processor.kernels),
        tokens_(tokens),
        sampling_(sampling),
        step_{table_of(tokens), reinterpret_cast<const SamplingRow*>(sampling.data()),
              processor.scratch},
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

  void multiply(Activations out, Activations factors, int first_column, bool is_logistic) {
    const Rows to = rows(out, extent(out, 1));
    Rows by = rows(factors, extent(factors, 1));
    require(first_column >= 0 && first_column % kMaxLanes == 0 &&
                first_column + (by.width == 1 ? 1 : to.width) <= by.width,
            "the factors don't fit the rows");
    by.data += first_column;
    ops_.push_back([this, out, factors, to, by, is_logistic, selected = selected_](Member& team) {
      kernels_.multiply(team, num_rows(selected), to, by, is_logistic);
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

  // `room` has the four buffers of ExpertRows.
  void experts(Activations out, Activations x, Activations scores, std::array<Activations, 4> room,
               PackedExperts packed) {
    const Matrix &up = packed.experts.up[0], &down = packed.experts.down[0];
    const int num_chosen = packed.experts.routing.num_chosen;
    const Rows to = rows(out, up.num_inputs), from = rows(x, up.num_inputs);
    const Rows own_scores = rows(scores, packed.experts.size());
    const ExpertRows sorted{
        rows(room[0], up.input_width(), num_chosen), rows(room[1], up.num_outputs, num_chosen),
        rows(room[2], down.input_width(), num_chosen), rows(room[3], up.num_inputs, num_chosen)};
    const auto assignment = std::make_shared<Assignment>(max_tokens_ * num_chosen);
    ops_.push_back([this, out, x, scores, room, to, from, own_scores, sorted, packed, assignment,
                    selected = selected_](Member& team) {
      kernels_.experts(team, num_rows(selected), to, from, own_scores, packed.experts, sorted,
                       *assignment);
    });
  }

  void attention(Activations out, Activations qkv, Dense<const float, 2> cos_sin, LayerCache layer,
                 Dense<const int32_t, 2> page_table, int window, float softcap,
                 Dense<const float, 1> sinks, bool stores) {
    require(window >= 0 && softcap >= 0, "a window and a cap can't be negative");
    Cache& cache = layer.cache;
    cache.page_table = use_pages(page_table, layer.memory, cache.page_size, false);
    const int kv_width = cache.num_heads * cache.head_size, width = extent(out, 1);
    require(width > 0 && width % kv_width == 0, "query heads must be a multiple of cache heads");
    require(extent(cos_sin, 1) == cache.head_size, "the rotations must match the head size");
    require(!sinks.is_valid() || extent(sinks, 0) * cache.head_size == width,
            "there is a sink for each head");
    max_length_ = std::min(max_length_, extent(cos_sin, 0));
    const Rows to = rows(out, width), from = rows(qkv, width + (stores ? 2 * kv_width : 0));
    const auto options =
        std::make_shared<AttentionOptions>(AttentionOptions{window, softcap, sinks.data()});
    last_mixer_ = options;
    ops_.push_back(
        [this, out, qkv, to, from, cos_sin, layer, sinks, options, stores](Member& team) {
          kernels_.rope_and_store(team, step_, from, table_of(cos_sin), layer.cache, stores);
          kernels_.attend(team, step_, to, from, layer.cache, *options);
        });
  }

  // `vectors` has the tensors of Recurrent in recurrent.py, flattened.
  void recurrent(Activations out, Activations x, Activations mixed,
                 std::array<Dense<const float, 1>, 4> vectors, float epsilon, LayerStates layer,
                 Dense<const int32_t, 2> page_table) {
    const RecurrentShape& shape = layer.cache.shape;
    const auto& [taps, rates, biases, norm] = vectors;
    require(extent(taps, 0) == shape.conv_width * shape.num_channels() &&
                extent(rates, 0) == shape.num_value_heads && biases.size() == rates.size() &&
                extent(norm, 0) == shape.value_size,
            "the weights don't fit the states");
    layer.cache.page_table = use_pages(page_table, layer.memory, kStatePageSize, true);
    const Recurrent weights{taps.data(), rates.data(), biases.data(), norm.data(), epsilon};
    const Rows to = rows(out, shape.value_width()), from = rows(x, shape.input_width());
    const Rows room = rows(mixed, shape.num_channels());
    last_mixer_ = nullptr;
    ops_.push_back([this, out, x, mixed, to, from, room, vectors, weights, layer](Member& team) {
      kernels_.recurrent(team, step_, to, from, room, weights, layer.cache);
    });
  }

  // The ops after this one see only the rows whose logits are wanted. Those since the last mixer
  // take each row by itself, so that mixer needn't attend for the other rows.
  void select_logit_rows(Activations out, Activations x) {
    if (last_mixer_) last_mixer_->is_for_logits = true;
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

  Table<const int32_t> use_pages(Dense<const int32_t, 2> page_table, const Pages& pages,
                                 int page_size, bool holds_states) {
    require(page_table.shape(0) == tokens_.shape(0), "a page table has a row for each request");
    require(page_size_ == 0 || page_size_ == page_size, "layers must share a page size");
    page_size_ = page_size;
    const CacheGroup unused{page_table, kUnlimited, holds_states};
    CacheGroup& group = groups_.try_emplace(page_table.data(), unused).first->second;
    require(group.holds_states == holds_states, "a cache group has layers of one kind");
    group.num_pages = std::min(group.num_pages, extent(pages, 0));
    max_length_ = std::min(max_length_, extent(page_table, 1) * page_size);
    return table_of(page_table);
  }

  Rows rows(const Activations& array, int width, int rows_per_token = 1) {
    require(extent(array, 1) == width, "the activations have the wrong width");
    require(array.stride(1) == 1 && array.stride(0) >= processor_.padded(width),
            "rows of activations must be padded to whole panels");
    max_tokens_ = std::min(max_tokens_, extent(array, 0) / rows_per_token);
    return table_of(array);
  }

  static bool all_within(const int32_t* values, int count, int least, int end) {
    return std::all_of(values, values + count, [=](int32_t x) { return x >= least && x < end; });
  }

  void check(const Chunk& chunk) const {
    require(chunk.row >= 0 && chunk.row < extent(tokens_, 0), "a chunk's row is out of range");
    require(chunk.start >= 0 && chunk.count > 0 && chunk.count <= max_length_ - chunk.start &&
                chunk.num_logits >= 0 && chunk.num_logits <= chunk.count,
            "a chunk's positions are out of range");
    const int end = chunk.start + chunk.count;
    require(all_within(step_.tokens[chunk.row] + chunk.start, chunk.count, 0, vocab_size_),
            "a token is outside the vocabulary");
    for (const auto& [address, group] : groups_) {
      const int32_t* pages = table_of(group.page_table)[chunk.row];
      const int least = group.holds_states ? -1 : 0;
      require(all_within(pages, ceil_div(end, page_size_), least, group.num_pages),
              "a page is outside the cache");
      require(chunk.start == 0 || pages[(chunk.start - 1) / page_size_] >= 0,
              "the page with the state before a chunk is missing");
    }
  }

  struct CacheGroup {
    Dense<const int32_t, 2> page_table;
    int num_pages;
    bool holds_states;
  };

  static constexpr int kUnlimited = std::numeric_limits<int>::max();

  Processor& processor_;
  const Kernels& kernels_;
  Dense<int32_t, 2> tokens_;
  std::map<const int32_t*, CacheGroup> groups_;  // by the address of their page tables
  Dense<const uint8_t, 2> sampling_;
  Step step_;
  std::vector<ThreadPool::Program> ops_;
  std::shared_ptr<AttentionOptions> last_mixer_;  // null if it is recurrent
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
  module.def("interleave", [](Dense<uint8_t, 1> mapping, const std::vector<unsigned>& nodes) {
    return interleave(mapping.data(), mapping.size(), nodes);
  });
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBFloat16)
      .value("bfloat16_pairs", Format::kBFloat16Pairs)
      .value("int8", Format::kInt8)
      .value("int16", Format::kInt16)
      .value("compact_int16", Format::kCompactInt16)
      .value("integer_codes", Format::kIntegerCodes)
      .value("float_codes", Format::kFloatCodes);
  nb::enum_<Code>(module, "Code")
      .value("int4", Code::kInt4)
      .value("int5", Code::kInt5)
      .value("int6", Code::kInt6)
      .value("int8", Code::kInt8)
      .value("fp4", Code::kFloat4)
      .value("fp8", Code::kFloat8);
  nb::enum_<Number>(module, "Number")
      .value("none", Number::kNone)
      .value("float32", Number::kFloat32)
      .value("float16", Number::kFloat16)
      .value("bfloat16", Number::kBFloat16)
      .value("float8_e8m0fnu", Number::kPowerOfTwo)
      .value("int8", Number::kInt8);
  nb::class_<Plane>(module, "Plane").def(nb::init<Number, int>());
  nb::class_<Coding>(module, "Coding")
      .def(nb::init<>())
      .def("__init__", [](Coding* self, Code code, int zero, std::array<Plane, kNumPlanes> planes) {
        std::ranges::copy(planes, (new (self) Coding{code, zero})->planes);
      });
  module.def("column_bytes", [](Format format, const Coding& coding, int num_inputs) {
    return Matrix{nullptr, format, num_inputs, 0, false, false, nullptr, {}, coding}.column_bytes();
  });
  module.attr("SPAN_INPUTS") = kSpanInputs;
  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("takes_pairs", [](const Processor& self) { return self.kernels.takes_pairs; })
      .def_prop_ro("takes_int16", [](const Processor& self) { return self.kernels.takes_int16; })
      .def_prop_ro("takes_compact_int16",
                   [](const Processor& self) { return self.kernels.takes_compact_int16; })
      .def("confine",
           [](Processor& self, int share, const std::vector<unsigned>& cpus) {
             return confine(self.pool.worker(share), cpus);
           })
      .def("padded", &Processor::padded);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Processor&, Dense<uint8_t, 1>, Dense<const uint8_t, 2>, Format, Format, int,
                    bool, bool, Dense<const float, 1>, const Coding&,
                    std::array<Dense<const uint8_t, 2>, kNumPlanes>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg())
      .def(nb::init<Processor&, Dense<const uint8_t, 1>, const nb::bytes&, Dense<const float, 1>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_ro("panels", &PackedMatrix::memory)
      .def_ro("bias", &PackedMatrix::bias)
      .def_prop_ro("layout", &PackedMatrix::layout)
      .def_prop_ro("scratch_width",
                   [](const PackedMatrix& self) { return self.matrix.scratch_width(); })
      .def("with_fine_inputs",
           [](PackedMatrix self) {
             self.matrix.has_fine_inputs = self.matrix.format == Format::kIntegerCodes;
             return self;
           })
      .def_prop_ro("num_inputs", [](const PackedMatrix& self) { return self.matrix.num_inputs; })
      .def_prop_ro("num_outputs", [](const PackedMatrix& self) { return self.matrix.num_outputs; });
  nb::class_<PackedExperts>(module, "Experts")
      .def(nb::init<PackedMatrix, std::vector<PackedMatrix>, std::vector<PackedMatrix>,
                    std::tuple<int, int, bool, bool, int, int>, std::array<float, 2>,
                    Dense<const float, 1>, Dense<const float, 1>>())
      .def_ro("router", &PackedExperts::router)
      .def_prop_ro("num_chosen",
                   [](const PackedExperts& self) { return self.experts.routing.num_chosen; })
      .def_prop_ro("room_widths", [](const PackedExperts& self) {
        const Matrix &up = self.experts.up[0], &down = self.experts.down[0];
        return std::array{up.input_width(), up.num_outputs, down.input_width(), up.num_inputs};
      });
  nb::class_<PagedMemory>(module, "PagedMemory").def("copy_page", &PagedMemory::copy_page);
  nb::class_<LayerStates, PagedMemory>(module, "States")
      .def(nb::init<Pages, Format, std::array<int, 5>>());
  nb::class_<LayerCache, PagedMemory>(module, "Cache")
      .def(nb::init<Pages, Format, int, int, int>())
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
      .def("multiply", &Program::multiply)
      .def("experts", &Program::experts)
      .def("attention", &Program::attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("recurrent", &Program::recurrent)
      .def("select_logit_rows", &Program::select_logit_rows)
      .def("sample", &Program::sample)
      .def("run", &Program::run, nb::arg(), nb::arg(), nb::arg().none());
  bind_phrases(module);
}

}  // namespace tokenlift
