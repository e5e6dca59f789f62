// The kernels, written once. Each file in isa/ includes this inside its own namespace, after
// defining Vec, splat, fma, the fp16 load and store, and the sizes of its register tiles.

// clang-format off
#include "vec.h"
#include "matmul.h"
#include "norm.h"
#include "cache.h"
#include "attention.h"
#include "logits.h"
#include "sampling.h"
// clang-format on

extern const Kernels kKernels;
const Kernels kKernels = {kName,          kPanelWidth, pack,       embed, add_positions,
                          rms_norm,       layer_norm,  norm_parts, add,   linear,
                          rope_and_store, attend,      sample};
