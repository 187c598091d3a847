// Loops on XLA's thread pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <thread>

#include "common/scalar.h"

namespace jaxgrad::cpu {

class Workers {
 public:
  template <class Pool>
  explicit Workers(Pool& pool)
      : count_(greater<int64_t>(pool.num_threads(), 1)),
        schedule_([&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }) {}

  int64_t count() const { return count_; }

  // Runs task(0) to task(tasks − 1). The caller takes part and waits only for tasks that have begun, so a pool that is
  // busy with other work slows this down but cannot block it. False if a task ran out of memory.
  bool run(int64_t tasks, const std::function<void(int64_t)>& task) const {
    struct Progress {
      std::atomic<int64_t> begun{0}, ended{0};
      std::atomic<bool> failed{false};
    };
    const auto progress = std::make_shared<Progress>();
    // A helper that starts late finds no task left, and never touches `task`.
    const auto drain = [progress, tasks, &task] {
      for (int64_t i; (i = progress->begun++) < tasks; ++progress->ended) {
        try {
          task(i);
        } catch (const std::bad_alloc&) {
          progress->failed = true;
        }
      }
    };
    for (int64_t i = 1; i < lesser(tasks, count_); ++i) schedule_(drain);
    drain();
    while (progress->ended < tasks) std::this_thread::yield();
    return !progress->failed;
  }

  // Calls task(begin, end) over [0, size), in pieces big enough to be worth a thread, at `cost` operations an item.
  bool run_ranges(int64_t size, int64_t cost, const std::function<void(int64_t, int64_t)>& task) const {
    constexpr int64_t kLeastWork = 1 << 16, kPiecesAWorker = 8;
    const int64_t piece =
        greater(ceil_div(kLeastWork, greater<int64_t>(cost, 1)), ceil_div(size, kPiecesAWorker * count_));
    return run(ceil_div(size, piece), [&](int64_t i) { task(i * piece, lesser(size, (i + 1) * piece)); });
  }

 private:
  int64_t count_;
  std::function<void(std::function<void()>)> schedule_;
};

inline const char* failure_unless(bool succeeded) { return succeeded ? nullptr : "out of memory"; }

// Uninitialised memory on a cache-line boundary. Null if there is none to be had.
template <class T>
auto allocate(int64_t count) {
  static constexpr std::align_val_t kLine{64};
  const auto release = [](T* memory) { ::operator delete(memory, kLine); };
  return std::unique_ptr<T[], decltype(release)>(
      static_cast<T*>(::operator new(count * sizeof(T), kLine, std::nothrow)), release);
}

}  // namespace jaxgrad::cpu
