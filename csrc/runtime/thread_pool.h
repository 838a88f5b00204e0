// The process's one set of worker threads.
//
// Each thread starts on its own run of tasks, which keeps its memory reads in one stream, and then steals
// from the far end of the others' runs. The caller waits for the tasks and not for the threads, so a thread
// that the system has not scheduled delays nothing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace draftwood {

class ThreadPool {
 public:
  // The first call decides the size. A forked child gets a new pool.
  static ThreadPool& shared(int threads);

  int threads() const { return int(runs_.size()); }

  // Where a thread's own run starts, in a job of `count` tasks.
  int first_task(int thread, int count) const { return int((int64_t(thread) * count + threads() - 1) / threads()); }

  // Hold this around any use of the pool: engines take turns, one whole forward pass at a time.
  std::mutex turn;

  // Calls task(index, thread) for each index in [0, count). Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(
        count, [](const void* context, int index, int thread) { (*static_cast<const Task*>(context))(index, thread); },
        &task);
  }

 private:
  using Call = void (*)(const void* context, int index, int thread);
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // next task in the low half, end in the high half
  };

  explicit ThreadPool(int threads);
  void run(int count, Call call, const void* context);
  int claim(int run, bool from_front);
  void drain(int thread);
  void work(int thread);

  std::vector<Run> runs_;
  alignas(128) std::atomic<uint64_t> job_number_{0};
  Call call_ = nullptr;  // safe to read after claiming a task, because the job cannot end before that task
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace draftwood
