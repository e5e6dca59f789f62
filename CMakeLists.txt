cmake_minimum_required(VERSION 3.18...3.31)
project(tokenlift LANGUAGES CXX)

option(TOKENLIFT_WERROR "Treat warnings as errors" OFF)
option(TOKENLIFT_SANITIZE "Build with ASan and UBSan" OFF)
option(TOKENLIFT_ISA_CHECK "Build the stand-alone kernel check instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(kernels STATIC
  kernels/csrc/dispatch.cpp
  kernels/csrc/thread_pool.cpp
  kernels/csrc/isa/portable.cpp
  kernels/csrc/isa/avx2.cpp
  kernels/csrc/isa/avx512.cpp
  kernels/csrc/isa/neon.cpp)
target_include_directories(kernels PUBLIC kernels/csrc)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Only the fused multiply-adds that the source spells out: the compiler's own would differ between
# tiles, and a row's result with them.
target_compile_options(kernels PUBLIC -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(TOKENLIFT_WERROR)
  target_compile_options(kernels PUBLIC -Werror)
endif()
if(TOKENLIFT_SANITIZE)
  target_compile_options(kernels PUBLIC -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(kernels PUBLIC -fsanitize=address,undefined)
endif()

if(TOKENLIFT_ISA_CHECK)
  add_executable(isa_check tests/kernels/isa_check.cpp)
  target_link_libraries(isa_check PRIVATE kernels)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
    kernels/csrc/module.cpp
    kernels/csrc/phrases/bindings.cpp)
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION tokenlift_kernels)
endif()
