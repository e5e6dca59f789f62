// The kernels, written once. Each file in isa/ includes this inside its own namespace, after
// defining Vec, Ints, splat, fma, the fp16 load and store, load_signed, look_up, and the sizes of
// its register tiles.

// clang-format off
#include "vec.h"
#include "panels.h"
#include "compact.h"
#include "int16.h"
#include "codes.h"
#include "embed.h"
#include "quantize.h"
#include "tiles.h"
#include "code_matmul.h"
#include "int8_matmul.h"
#include "int16_matmul.h"
#include "matmul.h"
#include "experts.h"
#include "norm.h"
#include "cache.h"
#include "key_blocks.h"
#include "shared_prefixes.h"
#include "attention.h"
#include "recurrent.h"
#include "row_ops.h"
#include "logits.h"
#include "sampling.h"
// clang-format on

// `Dots` has the dot products, which differ between processors of one instruction set:
// - `bytes(sums, weights, inputs)` adds four products to each lane. Each weight is stored with 128
//   added, which goes into the products too if `kKeepsBias`.
// - `byte_pairs(sums, codes, inputs, starts)`, if it is faster, does so for a tile's row in 16-bit
//   lanes, with no bias. `sum_pairs` then adds those in twos.
// - `pairs(a, b, sums)`, if it is there, adds two products of bf16 to each lane.
// - `shorts(a, b, sums)`, if it is faster than floats, adds two products of int16 to each lane. Its
//   vectors hold the bits of integers. `row_of_shorts(a, b, sums)` may take its place, for a tile's
//   row.
template <class Dots>
constexpr Kernels kernels_with(const char* name) {
  return {name,
          kPanelWidth,
          kHasPairs<Dots>,
          kHasShorts<Dots>,
          kMultiplies<Dots, Format::kCompactInt16>,
          kRowOps,
          pack,
          pack_int16,
          pack_codes,
          embed,
          add_positions,
          rms_norm,
          layer_norm,
          apply,
          add,
          multiply,
          linear<Dots>,
          run_experts<Dots>,
          rope_and_store,
          attend,
          run_recurrent,
          sample};
}
