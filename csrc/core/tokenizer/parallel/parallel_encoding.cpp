// A task's place in the result is known once all earlier tasks are done. Its thread holds the ids
// until then and goes on, so no thread waits, and the ids are still in its cache when they move.
#include "core/tokenizer/parallel/parallel_encoding.h"

#include <deque>
#include <numeric>

#include "core/common/parallel_for.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kUnfinished = SIZE_MAX;

// It is aligned, or neighbours would fight over a cache line.
struct alignas(128) Worker {
  ScratchPool::Loan scratch;
  std::deque<size_t> held_tasks;
  size_t first_held_id = 0;  // In the scratch's held_ids.
  size_t summed_tasks = 0;
  size_t summed_ids = 0;
};

class ParallelEncoder {
 public:
  ParallelEncoder(const ParallelWork& work, ScratchPool& pool, int threads, Buffer<TokenId>& ids)
      : work_(work),
        pool_(pool),
        ids_(ids),
        cache_(pool.borrow_shared_cache()),
        workers_(std::min<size_t>(threads, work.tasks)),
        counts_(work.tasks, kUnfinished),
        room_(ids.make_room(0), ids.capacity() - ids.size()),
        pages_(std::as_writable_bytes(room_)) {}

  std::vector<size_t> run() {
    if (cache_) cache_->expect(work_.text_length);
    const auto threads = static_cast<int>(workers_.size());
    parallel_for(std::ssize(counts_), 1, threads,
                 [&](int64_t task, int64_t /*end*/, int index) { take(task, workers_[index]); });

    std::vector<size_t> starts(counts_.size());
    std::exclusive_scan(counts_.begin(), counts_.end(), starts.begin(), ids_.size());
    const size_t total = starts.back() + counts_.back() - ids_.size();
    // Buffer keeps its room's contents when it grows.
    room_ = {ids_.make_room(total), total};
    parallel_for(threads, 1, threads, [&](int64_t i, int64_t /*end*/) { deliver(workers_[i]); });
    ids_.commit(room_.data() + total);
    return starts;
  }

 private:
  void take(size_t task, Worker& worker) {
    if (!worker.scratch) {
      worker.scratch = pool_.borrow();
      if (cache_) {
        worker.scratch->words.join(*cache_);
      } else {
        worker.scratch->words.expect(work_.text_length / workers_.size());
      }
      worker.scratch->held_ids.clear();
    }
    pages_.prepare(worker.summed_ids * sizeof(TokenId), likely_ids(worker) * sizeof(TokenId));
    Buffer<TokenId>& held = worker.scratch->held_ids;
    const size_t before = held.size();
    work_.encode(task, *worker.scratch, held);
    count_of(task).store(held.size() - before, std::memory_order_relaxed);
    worker.held_tasks.push_back(task);
    deliver(worker);
  }

  // Moves the held tasks that have a place.
  void deliver(Worker& worker) {
    if (worker.held_tasks.empty()) return;
    Buffer<TokenId>& held = worker.scratch->held_ids;
    while (!worker.held_tasks.empty()) {
      const size_t count = count_of(worker.summed_tasks).load(std::memory_order_relaxed);
      if (count > room_.size() - worker.summed_ids) break;  // Also if it is unfinished.
      if (worker.summed_tasks == worker.held_tasks.front()) {
        std::copy_n(held.data() + worker.first_held_id, count, room_.data() + worker.summed_ids);
        worker.first_held_id += count;
        worker.held_tasks.pop_front();
      }
      ++worker.summed_tasks;
      worker.summed_ids += count;
    }
    const auto rest = held.items().subspan(worker.first_held_id);
    if (rest.size() > worker.first_held_id) return;
    held.commit(std::ranges::copy(rest, held.data()).out);
    worker.first_held_id = 0;
  }

  // Until a task is done, it guesses low.
  size_t likely_ids(const Worker& worker) const {
    if (worker.summed_tasks == 0) return work_.text_length / 8;
    return worker.summed_ids / worker.summed_tasks * counts_.size();
  }

  std::atomic_ref<size_t> count_of(size_t task) { return std::atomic_ref(counts_[task]); }

  const ParallelWork& work_;
  ScratchPool& pool_;
  Buffer<TokenId>& ids_;
  ScratchPool::SharedCacheLoan cache_;
  std::vector<Worker> workers_;
  std::vector<size_t> counts_;
  std::span<TokenId> room_;
  PagesAhead pages_;
};

}  // namespace

size_t estimated_capacity(size_t text_length) {
  // The limit is for a text that truncation makes short.
  const size_t usual = std::min<size_t>(text_length / 2, 512 << 20);
  // glibc reuses blocks of under 32 MiB. A larger one has new pages at each call.
  constexpr size_t kMostReused = (31 << 20) / sizeof(TokenId);
  return usual + std::min(text_length, usual < kMostReused ? kMostReused - usual : 64 << 20);
}

std::vector<size_t> encode_in_parallel(const ParallelWork& work, ScratchPool& pool, int threads,
                                       Buffer<TokenId>& ids) {
  if (work.tasks > 1 && threads > 1) return ParallelEncoder(work, pool, threads, ids).run();
  std::vector<size_t> starts;
  const ScratchPool::Loan scratch = pool.borrow();
  // With more threads, a long task is one that other scratches will encode.
  if (threads == 1) scratch->words.expect(work.text_length);
  for (size_t task = 0; task < work.tasks; ++task) {
    starts.push_back(ids.size());
    work.encode(task, *scratch, ids);
  }
  return starts;
}

}  // namespace hotops::tokenizer
