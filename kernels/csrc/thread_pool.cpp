#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace tokenlift {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two ops, shorter than the time another process keeps a core.
constexpr auto kSpinTime = std::chrono::microseconds(100);
// A task is done again once it is this late, on top of the time that one takes.
constexpr auto kPatience = std::chrono::microseconds(5);
constexpr int kMaxTasks = 8192;  // a longer loop runs as several

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready>
bool spin_until(const Ready& ready, Clock::duration limit) {
  if (ready()) return true;
  const auto deadline = Clock::now() + limit;
  do {
    for (int i = 0; i < 16; ++i) {
      relax();
      if (ready()) return true;
    }
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

int Member::team_size() const { return pool_.num_threads_; }

void Member::share(int total, bool repeatable, const void* task, Call call) {
  const int num_threads = pool_.num_threads_;
  std::atomic<uint64_t>* states = pool_.task_states_.data();
  for (int first = 0; first < total; first += kMaxTasks) {
    const int count = std::min(kMaxTasks, total - first);
    claimed_ += 3;
    const uint64_t done = claimed_ + 2;
    const auto started = Clock::now();
    int num_run = 0;

    const auto run = [&](int i) {
      Commit commit(states[i], claimed_);
      if (pool_.is_abandoned()) {
        commit();
      } else {
        call(task, first + i, commit);
      }
      if (!commit.won_) return;
      states[i] = done;
      pool_.wake_sleepers();
    };
    const auto run_if_free = [&](int i) {
      uint64_t seen = states[i].load(std::memory_order_relaxed);
      if (seen >= claimed_ || !states[i].compare_exchange_strong(seen, claimed_)) return;
      run(i);
      ++num_run;
    };

    const int begin = count * index_ / num_threads, end = count * (index_ + 1) / num_threads;
    for (int i = begin; i < end; ++i) run_if_free(i);
    for (int i = begin - 1; i >= 0; --i) run_if_free(i);
    for (int i = count - 1; i >= end; --i) run_if_free(i);

    const auto patience = kPatience + (Clock::now() - started) / std::max(num_run, 1);
    for (int i = 0; i < count; ++i) {
      const auto is_done = [&] { return states[i] >= done; };
      if (repeatable && !spin_until(is_done, patience) && states[i] == claimed_) run(i);
      pool_.wait_until(is_done);
    }
  }
}

ThreadPool::ThreadPool(int num_threads) : num_threads_(num_threads), task_states_(kMaxTasks) {
  for (int index = 1; index < num_threads; ++index) {
    workers_.emplace_back([this, index] { serve(index); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  wake_sleepers();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Program& program, const bool* abandon) {
  Member member(*this, 0, last_claimed_);
  abandon_ = abandon;
  program_ = &program;
  ++num_runs_;
  wake_sleepers();
  program(member);
  program_ = nullptr;
  wait_until([this] { return num_workers_inside_ == 0; });
  last_claimed_ = member.claimed_;
}

void ThreadPool::serve(int index) {
  for (uint64_t seen = 0; !stopping_;) {
    wait_until([&] { return num_runs_ != seen || stopping_; });
    seen = num_runs_;
    // Counted in before looking, so that `run` can't return under a worker that saw its program.
    ++num_workers_inside_;
    if (const Program* program = program_) {
      Member member(*this, index, last_claimed_);
      (*program)(member);
    }
    --num_workers_inside_;
    wake_sleepers();
  }
}

// Spins briefly, then sleeps: an idle core lets the system move a preempted thread onto it.
template <class Ready>
void ThreadPool::wait_until(const Ready& ready) {
  if (spin_until(ready, kSpinTime)) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    has_sleepers_ = true;
    return ready();
  });
}

void ThreadPool::wake_sleepers() {
  if (!has_sleepers_ || !has_sleepers_.exchange(false)) return;
  // A thread that has set the flag holds the mutex until it is asleep.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

}  // namespace tokenlift
