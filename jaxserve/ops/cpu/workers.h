// The threads that share a kernel's work.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "vectors.h"

namespace {

constexpr auto kSpin = std::chrono::milliseconds(2);

// Treats subnormal numbers as zero on this thread while it lives, as XLA does on its own threads.
// Otherwise a result could depend on which thread had taken the task.
class FlushSubnormals {
 public:
  FlushSubnormals() { Set(before_ | kFlush); }
  ~FlushSubnormals() { Set(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Get() { return __builtin_ia32_stmxcsr(); }
  static void Set(uint64_t flags) { __builtin_ia32_ldmxcsr(flags); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Get() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void Set(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  const uint64_t before_ = Get();
};

// A pool of threads that run a kernel's tasks together with the caller.
// Waking a thread takes about as long as a small matmul. So workers spin between the calls of a
// step, and sleep once no call has come for `kSpin`. The caller never waits for one to wake.
class Workers {
 public:
  void Start(int count) {
    try {
      for (; size < count; ++size) std::thread([this] { Serve(); }).detach();
    } catch (const std::exception&) {  // those that did start will do
    }
  }

  void Run(int64_t count, const std::function<void(int64_t)>& task) {
    FlushSubnormals flushing;
    if (count == 1) return task(0);
    std::lock_guard<std::mutex> one_job(job_);
    task_ = &task, count_ = count, unfinished_ = count, untaken_ = count;
    if (sleepers_ && count > 1) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    while (TakeOne()) continue;
    while (unfinished_) std::this_thread::yield();
  }

  int size = 1;  // the caller included

 private:
  bool TakeOne() {
    int64_t left = untaken_;
    while (left > 0 && !untaken_.compare_exchange_weak(left, left - 1)) continue;
    if (left <= 0) return false;
    (*task_)(count_ - left);
    --unfinished_;
    return true;
  }

  void Serve() {
    FlushSubnormals flushing;
    for (auto busy = std::chrono::steady_clock::now();; std::this_thread::yield()) {
      if (TakeOne()) {
        while (TakeOne()) continue;
      } else if (std::chrono::steady_clock::now() - busy > kSpin) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [this] { return untaken_ > 0; });
        --sleepers_;
      } else {
        continue;
      }
      busy = std::chrono::steady_clock::now();
    }
  }

  std::mutex job_, sleep_;
  std::condition_variable wake_;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> untaken_{0}, unfinished_{0}, sleepers_{0};
};

Workers* workers;  // never destroyed, since its threads outlive `main`

// Calls work(row) for each row, on several threads if the rows hold enough values to repay them.
template <typename Work>
void ForEachRow(int64_t rows, int64_t width, Work work) {
  constexpr int64_t kTaskValues = 8192;
  const int64_t each = std::max<int64_t>(kTaskValues / std::max<int64_t>(width, 1), 1);
  workers->Run((rows + each - 1) / each, [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) work(row);
  });
}

}  // namespace
