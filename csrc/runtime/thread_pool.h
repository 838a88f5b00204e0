// The process's one set of worker threads.
//
// Each thread starts on its own run of tasks, which keeps its memory reads in one stream, and then steals from the far
// end of the others' runs. So a slower core does less of the work. The caller waits for the tasks and not for the
// threads, so a thread that the system has not scheduled delays nothing, unless it has begun a task.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace draftwood {

// Tasks [0, count), split evenly into a run for each of the first `threads` threads.
struct Job {
  int count, threads;
  bool even = false;  // whether its tasks take equally long, so that a long wait means that a thread was preempted
  int first_task(int thread) const {
    return std::min<int64_t>(count, (int64_t(thread) * count + threads - 1) / threads);
  }
};

class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  // There is one pool of each size. A forked child gets new ones.
  static ThreadPool& shared(int threads);

  int threads() const { return int(workers_.size()); }
  uint64_t barriers() const { return barriers_; }  // how many jobs have used several threads

  // Hold this around any use of the pool: engines take turns, one whole forward pass at a time.
  std::mutex turn;

  // Small jobs should limit their threads, since each one makes the barrier at the end slower.
  Job job(int count, int64_t most_threads = INT32_MAX) const {
    return {count, int(std::max<int64_t>(1, std::min<int64_t>({count, active_, most_threads})))};
  }

  // Calls task(index, thread) for each index, with `thread` below threads(). Tasks must not throw.
  template <class Task>
  void run(Job job, const Task& task) {
    run(
        job, [](const void* context, int index, int thread) { (*static_cast<const Task*>(context))(index, thread); },
        &task);
  }
  template <class Task>
  void run(int count, const Task& task) {
    run(job(count), task);
  }

  // Call this between passes. On a busy machine it takes threads out of use, and later tries them again.
  void adapt_to_load();

 private:
  using Clock = std::chrono::steady_clock;
  using Call = void (*)(const void* context, int index, int thread);
  // A thread waits on its own cache line, so a job disturbs only the threads that it uses.
  struct alignas(128) Worker {
    std::atomic<uint64_t> run{0};  // next task in the low half, end in the high half
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;

    std::pair<int, int> claim(bool from_front);  // the first task and the end
    template <class Ready>
    void wait(Clock::duration spin_time, const Ready& ready);
    void notify();
  };

  explicit ThreadPool(int threads);
  void run(Job job, Call call, const void* context);
  void drain(int thread);
  void work(int thread);

  std::vector<Worker> workers_;  // the caller is the first
  // These two are safe to read after claiming a task, because the job cannot end before that task.
  alignas(128) Call call_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> job_threads_{1};
  alignas(128) std::atomic<int> unfinished_{0};
  // The rest are the caller's.
  alignas(128) int active_;
  uint64_t barriers_ = 0;
  Clock::time_point window_start_ = Clock::now();
  Clock::duration stalled_{};  // in this window, waiting for threads that the system had preempted
  int calm_windows_ = 0;
};

}  // namespace draftwood
