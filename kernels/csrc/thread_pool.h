#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenlift {

class ThreadPool;

// A task's right to write its result. Of the threads that compute one task, one gets it.
class Commit {
 public:
  bool operator()() {
    uint64_t expected = claimed_;
    return won_ = state_.compare_exchange_strong(expected, claimed_ + 1);
  }

 private:
  friend class Member;
  Commit(std::atomic<uint64_t>& state, uint64_t claimed) : state_(state), claimed_(claimed) {}

  std::atomic<uint64_t>& state_;
  const uint64_t claimed_;
  bool won_ = false;
};

// One thread's way through a program that all threads run, sharing the tasks of each loop.
//
// The server's other processes take a core many times a step, so no thread leads and none is
// waited for: a loop is over when its tasks are, and a thread that comes back skips ahead. Each
// thread starts on a contiguous share, which keeps its reads sequential, then takes from the far
// end of the others'. Tasks must not throw, and code outside them must write nothing shared.
class Member {
 public:
  // Calls task(0) to task(count - 1), each on one thread.
  template <class Task>
  void for_each(int count, const Task& task) {
    share(count, false, &task, [](const void* task, int i, Commit& commit) {
      if (commit()) (*static_cast<const Task*>(task))(i);
    });
  }

  // Calls task(i, commit), which computes into memory of its own and writes the result only if
  // commit() returns true. A task whose thread has lost its core is then done again by another.
  // The loser may read inputs that later loops are overwriting, and must not branch on them.
  template <class Task>
  void for_each_repeatable(int count, const Task& task) {
    share(count, true, &task, [](const void* task, int i, Commit& commit) {
      (*static_cast<const Task*>(task))(i, commit);
    });
  }

  int team_size() const;

 private:
  friend class ThreadPool;
  using Call = void (*)(const void*, int, Commit&);

  Member(ThreadPool& pool, int index, uint64_t claimed)
      : pool_(pool), index_(index), claimed_(claimed) {}
  void share(int count, bool repeatable, const void* task, Call call);

  ThreadPool& pool_;
  const int index_;
  // A task's state only grows: to this in the current loop once it is claimed, by one when its
  // result is being written, and by one more when it is done. So nothing is ever reset.
  uint64_t claimed_;
};

class ThreadPool {
 public:
  using Program = std::function<void(Member&)>;

  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  // Runs the program on the calling thread and on every worker that turns up in time. One thread
  // calls this at a time. Once another sets `*abandon`, no further task starts.
  void run(const Program& program, const bool* abandon = nullptr);

  // The thread that starts on that share of each loop. Share 0 is the caller's.
  std::thread& worker(int share) { return workers_.at(share - 1); }

 private:
  friend class Member;

  bool is_abandoned() const { return abandon_ && __atomic_load_n(abandon_, __ATOMIC_RELAXED); }
  void serve(int index);
  template <class Ready>
  void wait_until(const Ready& ready);
  void wake_sleepers();

  const int num_threads_;
  std::vector<std::atomic<uint64_t>> task_states_;
  uint64_t last_claimed_ = 0;
  const bool* abandon_ = nullptr;
  std::atomic<const Program*> program_{nullptr};
  std::atomic<uint64_t> num_runs_{0};
  std::atomic<int> num_workers_inside_{0};
  std::atomic<bool> has_sleepers_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> workers_;
};

}  // namespace tokenlift
