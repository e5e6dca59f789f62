// The weights and caches that Python holds: numpy's memory, checked once and described for the
// kernels. Each keeps its arrays alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>
#include <tuple>

#include "kernels.h"

namespace tokenlift {

namespace nb = nanobind;

template <class T, int kDims>
using Dense = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Activations = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Pages = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;

inline void require(bool holds, const char* what) {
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

inline const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

struct Processor {
  static constexpr int kScratchFloats = 1 << 18;  // for each thread

  const Kernels& kernels;
  ThreadPool pool;
  std::vector<float> scratch;  // that of every Step, since one program runs at a time

  Processor(const std::string& instruction_set, int num_threads)
      : kernels(kernels_named(instruction_set)),
        pool(std::max(num_threads, 1)),
        scratch(std::max(num_threads, 1) * kScratchFloats) {}

  int padded(int width) const { return ceil_div(width, kernels.panel_width) * kernels.panel_width; }
};

struct PackedMatrix {
  Dense<const uint8_t, 1> memory;
  Dense<const float, 1> bias;
  Matrix matrix;

  // With a coding, `weights` has a byte for each code, and `planes` the bytes of its planes.
  // `given` is the format of `weights`. It differs from `format` only if that is int16.
  PackedMatrix(Processor& processor, Dense<uint8_t, 1> into, Dense<const uint8_t, 2> weights,
               Format given, Format format, int num_inputs, bool gated, bool gelu,
               Dense<const float, 1> padded_bias, const Coding& coding,
               std::array<Dense<const uint8_t, 2>, kNumPlanes> planes)
      : memory(into),
        bias(padded_bias),
        matrix{into.data(), format, num_inputs, extent(weights, 0) / (gated ? 2 : 1), gated, gelu,
               bias.data(), {},     coding} {
    const bool rounds = is_int16(format);
    require(rounds ? bytes_of(given) == 2 : given == format, "the weights can't take that format");
    const int width = rounds               ? 2 * num_inputs
                      : matrix.has_codes() ? num_inputs
                                           : matrix.column_bytes();
    require(num_inputs > 0 && extent(weights, 1) == width,
            "a column has the wrong size for its format");
    require(format != Format::kBFloat16Pairs || processor.kernels.takes_pairs,
            "this instruction set doesn't multiply pairs");
    require(!rounds || processor.kernels.takes_int16,
            "this instruction set doesn't multiply int16");
    require(format != Format::kCompactInt16 ||
                (processor.kernels.takes_compact_int16 && given == Format::kBFloat16),
            "compact int16 needs bf16 weights, and an instruction set that multiplies it");
    check_sizes(processor);
    CodedWeights coded{table_of(weights), {}};
    if (matrix.has_codes()) check_planes(planes);
    for (int i = 0; i < kNumPlanes; ++i) coded.planes[i] = table_of(planes[i]);
    nb::gil_scoped_release released;
    processor.pool.run([&](Member& team) {
      if (matrix.has_codes()) return processor.kernels.pack_codes(team, matrix, coded);
      if (!rounds) return processor.kernels.pack(team, matrix, weights.data());
      processor.kernels.pack_int16(team, matrix, given,
                                   reinterpret_cast<const uint16_t*>(weights.data()));
    });
  }

  // Takes panels that were packed before, with the `layout()` that this build gave for them.
  PackedMatrix(Processor& processor, Dense<const uint8_t, 1> panels, const nb::bytes& layout,
               Dense<const float, 1> padded_bias)
      : memory(panels), bias(padded_bias) {
    require(layout.size() == sizeof matrix, "the layout is not a matrix's");
    std::memcpy(&matrix, layout.data(), sizeof matrix);
    matrix.panels = const_cast<uint8_t*>(panels.data());  // only packing writes to them
    matrix.bias = bias.data();
    check_sizes(processor);
  }

  // All that describes the matrix, but for its addresses.
  nb::bytes layout() const {
    Matrix own = matrix;
    own.panels = nullptr;
    own.bias = nullptr;
    return nb::bytes(&own, sizeof own);
  }

 private:
  void check_sizes(const Processor& processor) const {
    const int num_columns = processor.padded(matrix.num_columns());
    require(!bias.is_valid() || extent(bias, 0) == num_columns, "a bias is padded to whole panels");
    require(memory.size() == size_t(num_columns) * matrix.column_bytes(),
            "the memory must fit the padded weights exactly");
  }

  void check_planes(const std::array<Dense<const uint8_t, 2>, kNumPlanes>& arrays) const {
    const auto& [code, zero, planes] = matrix.coding;
    require((code == Code::kFloat8) == (matrix.format == Format::kFloatCodes),
            "the format doesn't fit the codes");
    require(planes[0].exists() && (planes[2].exists() || !planes[3].exists()),
            "steps need something to multiply");
    require(code != Code::kFloat8 || (zero == 0 && !planes[2].exists()), "floats have no offsets");
    for (int i = 0; i < kNumPlanes; ++i) {
      const Plane& plane = planes[i];
      require(plane.inputs >= group_inputs(code) && kSpanInputs % plane.inputs == 0,
              "the kernels have no groups of that size");
      const int width = bytes_of(plane.type) * ceil_div(matrix.num_inputs, plane.inputs);
      require(!plane.exists() ||
                  (extent(arrays[i], 0) == matrix.num_columns() && extent(arrays[i], 1) == width),
              "a plane has the wrong size");
    }
  }
};

struct PackedExperts {
  PackedMatrix router;
  std::vector<PackedMatrix> matrices;
  Dense<const float, 1> choice_bias, scales;
  Experts experts;

  // `routing` has the fields of Routing in shapes.py.
  PackedExperts(PackedMatrix scorer, std::vector<PackedMatrix> up, std::vector<PackedMatrix> down,
                std::tuple<int, int, bool, bool, int, int> routing, std::array<float, 2> clamp,
                Dense<const float, 1> biases, Dense<const float, 1> factors)
      : router(scorer), choice_bias(biases), scales(factors) {
    const auto [count, num_chosen, is_logistic, normalizes, num_groups, num_kept] = routing;
    require(count > 0 && count <= kMaxExperts && router.matrix.num_outputs == count &&
                std::ssize(up) == count && std::ssize(down) == count &&
                extent(biases, 0) == count && extent(factors, 0) == count,
            "there must be a score, two matrices, a bias and a scale for each expert");
    require(num_chosen > 0 && num_chosen <= count && num_groups > 0 && count % num_groups == 0 &&
                (num_kept >= num_groups || count / num_groups >= 2),
            "the routing doesn't fit the experts");
    require(!has_quantized_inputs(router.matrix.format), "a router multiplies floats");
    experts.routing = {num_chosen, is_logistic,   normalizes,    num_groups,
                       num_kept,   biases.data(), factors.data()};
    for (int i = 0; i < count; ++i) {
      const Matrix &in = up[i].matrix, &out = down[i].matrix, &first = up[0].matrix;
      require(in.gated && !out.gated && in.rounds_inputs_like(first) &&
                  out.rounds_inputs_like(down[0].matrix) && in.num_inputs == first.num_inputs &&
                  out.num_outputs == first.num_inputs && in.num_outputs == first.num_outputs &&
                  out.num_inputs == first.num_outputs,
              "all experts must have one shape and one type of weights");
      experts.up.push_back(in);
      experts.up.back().clamp = {clamp[0], clamp[1]};
      experts.down.push_back(out);
      matrices.insert(matrices.end(), {up[i], down[i]});
    }
  }
};

struct PagedMemory {
  Pages memory;

  void copy_page(int source, int target) {
    require(std::min(source, target) >= 0 && std::max(source, target) < extent(memory, 0),
            "a page is outside the cache");
    std::memmove(table_of(memory)[target], table_of(memory)[source], memory.shape(1));
  }
};

struct LayerCache : PagedMemory {
  Cache cache;

  LayerCache(Pages pages, Format format, int num_heads, int head_size, int page_size)
      : PagedMemory{pages}, cache{table_of(pages), format, num_heads, head_size, page_size, {}} {
    require(format == Format::kFloat16 || format == Format::kFloat32 || format == Format::kInt8,
            "the cache is fp16, fp32 or int8");
    require(num_heads > 0 && head_size > 0 && head_size <= kMaxHeadSize && page_size > 0 &&
                head_size % kMaxLanes == 0 && page_size % kMaxLanes == 0,
            "head size and page size must be multiples of 16, and head size at most 512");
    require(pages.stride(1) == 1 && extent(pages, 1) == num_heads * cache.head_bytes(),
            "a page has the wrong size");
  }
};

struct LayerStates : PagedMemory {
  StateCache cache;

  // `sizes` has the fields of RecurrentShape.
  LayerStates(Pages pages, Format format, std::array<int, 5> sizes)
      : PagedMemory{pages},
        cache{table_of(pages), format, std::bit_cast<RecurrentShape>(sizes), {}} {
    const RecurrentShape& shape = cache.shape;
    require(format == Format::kFloat16 || format == Format::kFloat32, "the cache is fp16 or fp32");
    require(std::ranges::min(sizes) > 0 && shape.num_value_heads % shape.num_key_heads == 0 &&
                shape.key_size % kMaxLanes == 0 && shape.value_size % kMaxLanes == 0 &&
                std::max(shape.key_size, shape.value_size) <= kMaxStateSize,
            "a state's sides must be multiples of 16 up to 128, and its heads form whole groups");
    require(pages.stride(1) == 1 && extent(pages, 1) == cache.page_bytes(),
            "a page has the wrong size");
  }
};

}  // namespace tokenlift
