#include "runtime/thread_pool.h"

#include <array>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace draftwood {
namespace {

using namespace std::chrono_literals;

constexpr auto kIdleSpin = 2ms;  // long enough to cover the Python code between two passes of a round
// A task that ends this much later than expected was preempted. The caller then sleeps, which frees a core for it.
constexpr auto kStall = 300us;
constexpr auto kLoadWindow = 100ms;
constexpr int kCalmWindows = 10;  // before a thread is tried again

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

// By size. Never destroyed: workers may still be asleep on one when the process exits.
std::array<ThreadPool*, ThreadPool::kMaxThreads + 1> shared_pools{};

}  // namespace

// Callers hold the GIL.
ThreadPool& ThreadPool::shared(int threads) {
#ifndef _WIN32
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { shared_pools = {}; });
#endif
  if (!shared_pools[threads]) shared_pools[threads] = new ThreadPool(threads);
  return *shared_pools[threads];
}

ThreadPool::ThreadPool(int threads) : workers_(threads), active_(threads) {
  for (int thread = 1; thread < threads; thread++) std::thread(&ThreadPool::work, this, thread).detach();
}

void ThreadPool::run(Job job, Call call, const void* context) {
  if (job.threads == 1) {
    for (int index = 0; index < job.count; index++) call(context, index, 0);
    return;
  }
  barriers_++;
  call_ = call;
  context_ = context;
  job_threads_.store(job.threads, std::memory_order_relaxed);
  unfinished_.store(job.count, std::memory_order_relaxed);
  for (int thread = 0; thread < job.threads; thread++) {
    const uint64_t first = job.first_task(thread), end = job.first_task(thread + 1);
    workers_[thread].run.store(first | end << 32, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker either sees its run, or is seen to be asleep
  for (int thread = 1; thread < job.threads; thread++) workers_[thread].notify();

  const auto started = Clock::now();
  drain(0);
  auto finished = [&] { return unfinished_ == 0; };
  if (spin(finished)) return;
  const auto drained = Clock::now();
  const auto expected = drained - started + kStall;  // no task should take longer than all of the caller's
  workers_[0].wait(expected, finished);
  if (const auto waited = Clock::now() - drained; job.even && waited > expected) stalled_ += waited;
}

// A thread is worth keeping for as long as stalls take less time than it saves.
void ThreadPool::adapt_to_load() {
  const auto now = Clock::now();
  if (now - window_start_ < kLoadWindow) return;
  if (stalled_ * active_ > now - window_start_) {
    active_ = std::max(1, active_ - 1 - active_ / 16);
    calm_windows_ = 0;
  } else if ((calm_windows_ += (now - window_start_) / kLoadWindow) >= kCalmWindows) {
    active_ = std::min(threads(), active_ + calm_windows_ / kCalmWindows);
    calm_windows_ = 0;
  }
  window_start_ = now;
  stalled_ = {};
}

void ThreadPool::drain(int thread) {
  const int threads = job_threads_.load(std::memory_order_relaxed);  // if it is stale, the caller does what is left
  for (int offset = 0; offset < threads; offset++) {
    Worker& owner = workers_[offset ? (thread + offset) % threads : thread];
    int finished = 0;
    for (std::pair<int, int> tasks; tasks = owner.claim(offset == 0), tasks.first < tasks.second;) {
      for (int index = tasks.first; index < tasks.second; index++, finished++) call_(context_, index, thread);
    }
    if (finished && unfinished_.fetch_sub(finished) == finished) return workers_[0].notify();
  }
}

void ThreadPool::work(int thread) {
  Worker& self = workers_[thread];
  for (;;) {
    self.wait(kIdleSpin, [&] {
      const uint64_t run = self.run;
      return uint32_t(run) < run >> 32;
    });
    drain(thread);
  }
}

// A claim stalls the core until its stores are done. So it takes several tasks while many are left.
std::pair<int, int> ThreadPool::Worker::claim(bool from_front) {
  uint64_t seen = run.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const int first = int(uint32_t(seen)), end = int(seen >> 32), count = 1 + (end - first) / 8;
    const uint64_t rest = from_front ? seen + count : seen - (uint64_t(count) << 32);
    if (run.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return from_front ? std::pair(first, first + count) : std::pair(end - count, end);
    }
  }
  return {};
}

template <class Ready>
void ThreadPool::Worker::wait(Clock::duration spin_time, const Ready& ready) {
  auto deadline = Clock::now() + spin_time;
  while (!spin(ready)) {
    if (Clock::now() < deadline) {
      std::this_thread::yield();
      continue;
    }
    std::unique_lock<std::mutex> lock(mutex);
    asleep = true;
    if (!ready()) wake.wait(lock);
    asleep = false;
    deadline = Clock::now() + spin_time;  // its run may have been stolen while it woke, but another will follow
  }
}

void ThreadPool::Worker::notify() {
  if (!asleep) return;
  std::lock_guard<std::mutex> lock(mutex);
  wake.notify_one();
}

}  // namespace draftwood
