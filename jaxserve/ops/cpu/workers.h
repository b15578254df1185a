// The threads that share a kernel's work.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace {

constexpr auto kSpin = std::chrono::milliseconds(2);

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

}  // namespace
