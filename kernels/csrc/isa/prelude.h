// What an instruction set's file includes before it turns that set on. The standard library's
// inline code is shared by all of them at link time, so it must be compiled for the baseline.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "../kernels.h"

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// A register tile is spilled unless every loop over it is unrolled and every call inlined.
#define UNROLL PRAGMA(GCC unroll 16)
#define INLINE inline __attribute__((always_inline))
