// Starting 15 threads takes as long as tokenizing a megabyte on them, so they are kept for a while.
#include "core/common/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace hotops {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kIdleLife = std::chrono::seconds(30);
// About what it costs to sleep and be woken.
constexpr auto kSpin = std::chrono::microseconds(200);

void spin_until(FunctionRef<bool()> is_ready) {
  const auto deadline = Clock::now() + kSpin;
  while (!is_ready() && Clock::now() < deadline) std::this_thread::yield();
}

struct Job {
  FunctionRef<void()> work;
  int vacancies;
  std::atomic<int> working = 0;
};

class ThreadPool {
 public:
  void run(Job& job) {
    offer(job);
    job.work();
    std::unique_lock lock(mutex_);
    vacancies_ -= job.vacancies;
    std::erase(open_jobs_, &job);
    lock.unlock();

    const auto is_done = [&] { return job.working == 0; };
    spin_until(is_done);
    if (is_done()) return;
    lock.lock();
    left_.wait(lock, is_done);
  }

 private:
  void offer(Job& job) {
    std::unique_lock lock(mutex_);
    try {
      for (; idle_ < vacancies_ + job.vacancies; ++idle_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // At the system's limit on threads, the existing workers do the work.
    }
    open_jobs_.push_back(&job);
    const int wanted = job.vacancies;
    const bool needs_all = wanted >= idle_;
    vacancies_ += wanted;
    lock.unlock();
    if (needs_all) return offered_.notify_all();
    for (int i = 0; i < wanted; ++i) offered_.notify_one();
  }

  void serve() {
    const auto has_vacancy = [&] { return vacancies_ > 0; };
    std::unique_lock lock(mutex_);
    while (offered_.wait_for(lock, kIdleLife, has_vacancy)) {
      Job& job = *open_jobs_.back();
      if (--job.vacancies == 0) open_jobs_.pop_back();
      --vacancies_;
      --idle_;
      ++job.working;
      lock.unlock();
      job.work();
      lock.lock();
      ++idle_;
      if (--job.working == 0) left_.notify_all();  // The job may be gone from here on.
      lock.unlock();
      spin_until(has_vacancy);
      lock.lock();
    }
    --idle_;
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable left_;
  std::vector<Job*> open_jobs_;
  std::atomic<int> vacancies_ = 0;  // of all the open jobs
  int idle_ = 0;
};

// Never destroyed, as its threads may outlive main().
std::atomic<ThreadPool*> current_pool;

// Registered at load: a fork in the middle of a first call would leave a local static locked.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

ThreadPool& pool() {
  ThreadPool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<ThreadPool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void run_on_workers(int workers, FunctionRef<void()> work) {
  if (workers < 1) return work();
  Job job{work, workers};
  pool().run(job);
}

}  // namespace hotops
