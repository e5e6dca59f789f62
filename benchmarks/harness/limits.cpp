// Prints what all cores together can do in a second: bytes read from memory, products of int16, and
// products of bytes. For x86-64 with AVX2 or better, built with -march=native.
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512VNNI__)
#define REGISTER "zmm"
using Vector = __m512i;
#else
#define REGISTER "ymm"
using Vector = __m256i;
#endif

// Twelve independent sums hide the instructions' latency.
#define FOR_EACH_SUM(instructions) \
  asm volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr" ::)
#define OPERANDS(target) " %%" REGISTER "14, %%" REGISTER "15, %%" REGISTER target "\n"
#define ADD(op) op " %%" REGISTER "13, %%" REGISTER "\\sum, %%" REGISTER "\\sum"
#if defined(__AVX512VNNI__)
#define SHORTS "vpdpwssd" OPERANDS("\\sum")
#define BYTES "vpdpbusd" OPERANDS("\\sum")
#elif defined(__AVXVNNI__)
#define SHORTS "%{vex%} vpdpwssd" OPERANDS("\\sum")
#define BYTES "%{vex%} vpdpbusd" OPERANDS("\\sum")
#else
#define SHORTS "vpmaddwd" OPERANDS("13") ADD("vpaddd")
#define BYTES "vpmaddubsw" OPERANDS("13") ADD("vpaddw")
#endif

constexpr size_t kBytesPerThread = 1 << 29, kLookahead = 3072;
constexpr int kRounds = 10'000'000, kSums = 12;

// The best of five, for all threads together.
template <class Work>
double per_second(int num_threads, double amount, const Work& work) {
  std::vector<double> seconds;
  for (int run = 0; run < 5; ++run) {
    const auto started = std::chrono::steady_clock::now();
    std::vector<std::jthread> threads;
    for (int index = 0; index < num_threads; ++index) threads.emplace_back(work, index);
    threads.clear();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
    seconds.push_back(elapsed.count());
  }
  return num_threads * amount / std::ranges::min(seconds);
}

template <int kLocality>
double bytes_per_second(int num_threads, const char* memory) {
  return per_second(num_threads, kBytesPerThread, [=](int index) {
    const char* own = memory + index * kBytesPerThread;
    for (const char* line = own; line < own + kBytesPerThread; line += 64) {
      __builtin_prefetch(line + kLookahead, 0, kLocality);
      asm volatile("" ::"r"(*line));
    }
  });
}

int main(int, char** arguments) {
  const int count = std::atoi(arguments[1]);
  const size_t size = count * kBytesPerThread + (2 << 20);
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, size));
  madvise(memory, size, MADV_HUGEPAGE);
  std::memset(memory, 1, size);
  const double num_bytes = 1.0 * kRounds * kSums * sizeof(Vector);
  const double shorts = per_second(count, num_bytes / 2, [](int) {
    for (int round = 0; round < kRounds; ++round) FOR_EACH_SUM(SHORTS);
  });
  const double bytes = per_second(count, num_bytes, [](int) {
    for (int round = 0; round < kRounds; ++round) FOR_EACH_SUM(BYTES);
  });
  const double read =
      std::max(bytes_per_second<0>(count, memory), bytes_per_second<2>(count, memory));
  std::printf("%g %g %g\n", read, shorts, bytes);
}
