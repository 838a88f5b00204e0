#include "runtime/thread_pool.h"

#include <unistd.h>

#include <chrono>
#include <thread>

namespace draftwood {
namespace {

// Long enough to cover the Python code between two passes of a round.
constexpr std::chrono::microseconds kSpinTime{1000};

// Returns whether `ready` came true within a few microseconds.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 256; i++) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

}  // namespace

ThreadPool& ThreadPool::shared(int threads) {
  // Never destroyed: workers may still be asleep on it when the process exits. Callers hold the GIL.
  static ThreadPool* pool = nullptr;
  static pid_t owner = 0;
  if (owner != getpid()) {
    pool = new ThreadPool(threads);
    owner = getpid();
  }
  return *pool;
}

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  for (int thread = 1; thread < threads; thread++) std::thread(&ThreadPool::work, this, thread).detach();
}

void ThreadPool::run(int count, Call call, const void* context) {
  if (count <= 1 || threads() == 1) {
    for (int index = 0; index < count; index++) call(context, index, 0);
    return;
  }
  call_ = call;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); thread++) {
    const uint64_t first = first_task(thread, count), end = first_task(thread + 1, count);
    runs_[thread].bounds.store(first | end << 32, std::memory_order_release);
  }
  job_number_++;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(sleep_mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) std::this_thread::yield();
}

int ThreadPool::claim(int run, bool from_front) {
  std::atomic<uint64_t>& bounds = runs_[run].bounds;
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return int(from_front ? uint32_t(seen) : rest >> 32);
    }
  }
  return -1;
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < threads(); offset++) {
    for (int index; (index = claim((thread + offset) % threads(), offset == 0)) >= 0; finished++) {
      call_(context_, index, thread);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  uint64_t last_job = 0;
  auto posted = [&] { return job_number_ != last_job; };
  for (;;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(posted)) {
      if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
        continue;
      }
      std::unique_lock<std::mutex> lock(sleep_mutex_);
      sleepers_++;
      wake_.wait(lock, posted);
      sleepers_--;
    }
    last_job = job_number_;
    drain(thread);
  }
}

}  // namespace draftwood
