// Places memory and threads on a machine with several NUMA nodes.
#pragma once

#include <cstddef>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenlift {

// Has a mapping's pages come from each of `nodes` in turn. Returns false if they won't: where the
// system refuses, as most containers do, or where the process has a policy already, from numactl.
inline bool interleave([[maybe_unused]] void* start, [[maybe_unused]] std::size_t num_bytes,
                       [[maybe_unused]] const std::vector<unsigned>& nodes) {
#if defined(__linux__)
  constexpr std::size_t kMaxNodes = 1024, kWordBits = 8 * sizeof(unsigned long);
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) || policy != MPOL_DEFAULT) {
    return false;
  }
  std::vector<unsigned long> mask(kMaxNodes / kWordBits);
  for (unsigned node : nodes) mask.at(node / kWordBits) |= 1ul << node % kWordBits;
  // The kernel reads one bit fewer than it is told to.
  return syscall(SYS_mbind, start, num_bytes, long{MPOL_INTERLEAVE}, mask.data(), kMaxNodes + 1,
                 0ul) == 0;
#else
  return false;
#endif
}

// Keeps a thread on these CPUs. Returns false if the system refuses.
inline bool confine([[maybe_unused]] std::thread& thread,
                    [[maybe_unused]] const std::vector<unsigned>& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (unsigned cpu : cpus) CPU_SET(cpu, &set);
  return pthread_setaffinity_np(thread.native_handle(), sizeof set, &set) == 0;
#else
  return false;
#endif
}

}  // namespace tokenlift
