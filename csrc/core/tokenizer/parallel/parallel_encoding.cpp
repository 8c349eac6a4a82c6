// A task's offset in the output is known once all earlier tasks have finished. Until then its
// worker buffers the ids and starts the next task. So no worker waits, and the ids are usually
// still in the CPU cache when they are copied to the output.
#include "core/tokenizer/parallel/parallel_encoding.h"

#include <deque>
#include <numeric>

#include "core/common/parallel_for.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kUnfinished = SIZE_MAX;

// Aligned to avoid false sharing.
struct alignas(128) Worker {
  ScratchPool::Loan scratch;
  std::deque<size_t> held_tasks;
  size_t first_held_id = 0;  // Index into scratch->held_ids.
  // This worker's prefix sum: the first `summed_tasks` tasks have `summed_ids` ids.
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
        output_(ids.make_room(0), ids.capacity() - ids.size()),
        pages_(std::as_writable_bytes(output_)) {}

  std::vector<size_t> run() {
    if (cache_) cache_->size_for(work_.text_length);
    const auto threads = static_cast<int>(workers_.size());
    parallel_for(std::ssize(counts_), 1, threads, [&](int64_t task, int64_t /*end*/, int index) {
      run_task(task, workers_[index]);
    });

    std::vector<size_t> starts(counts_.size());
    std::exclusive_scan(counts_.begin(), counts_.end(), starts.begin(), ids_.size());
    const size_t total = starts.back() + counts_.back() - ids_.size();
    // Growing a Buffer preserves the ids that were written past its size.
    output_ = {ids_.make_room(total), total};
    parallel_for(threads, 1, threads, [&](int64_t i, int64_t /*end*/) { copy_out(workers_[i]); });
    ids_.commit(output_.data() + total);
    return starts;
  }

 private:
  void run_task(size_t task, Worker& worker) {
    if (!worker.scratch) {
      worker.scratch = pool_.borrow();
      if (cache_) {
        worker.scratch->words.attach(*cache_);
      } else {
        worker.scratch->words.size_for(work_.text_length / workers_.size());
      }
      worker.scratch->held_ids.clear();
    }
    pages_.prepare(worker.summed_ids * sizeof(TokenId), likely_ids(worker) * sizeof(TokenId));
    Buffer<TokenId>& held = worker.scratch->held_ids;
    const size_t before = held.size();
    work_.encode(task, *worker.scratch, held);
    count_of(task).store(held.size() - before, std::memory_order_relaxed);
    worker.held_tasks.push_back(task);
    copy_out(worker);
  }

  // Copies to the output those of the worker's buffered tasks whose offsets are known.
  void copy_out(Worker& worker) {
    if (worker.held_tasks.empty()) return;
    Buffer<TokenId>& held = worker.scratch->held_ids;
    while (!worker.held_tasks.empty()) {
      const size_t count = count_of(worker.summed_tasks).load(std::memory_order_relaxed);
      // An unfinished task's count is kUnfinished, which never fits either.
      if (count > output_.size() - worker.summed_ids) break;
      if (worker.summed_tasks == worker.held_tasks.front()) {
        std::copy_n(held.data() + worker.first_held_id, count, output_.data() + worker.summed_ids);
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

  // Estimates the total number of ids, for prefaulting pages. The first guess is low.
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
  std::span<TokenId> output_;
  PagesAhead pages_;
};

}  // namespace

size_t estimated_capacity(size_t text_length) {
  // Capped, because truncation can turn a huge text into few ids.
  const size_t usual = std::min<size_t>(text_length / 2, 512 << 20);
  // glibc reuses freed blocks under 32 MiB. Larger ones are mapped anew and page-fault every call.
  constexpr size_t kMaxReused = (31 << 20) / sizeof(TokenId);
  return usual + std::min(text_length, usual < kMaxReused ? kMaxReused - usual : 64 << 20);
}

std::vector<size_t> encode_in_parallel(const ParallelWork& work, ScratchPool& pool, int threads,
                                       Buffer<TokenId>& ids) {
  if (work.tasks > 1 && threads > 1) return ParallelEncoder(work, pool, threads, ids).run();
  std::vector<size_t> starts;
  const ScratchPool::Loan scratch = pool.borrow();
  // With several threads, a single long text is split again and encoded with other caches.
  if (threads == 1) scratch->words.size_for(work.text_length);
  for (size_t task = 0; task < work.tasks; ++task) {
    starts.push_back(ids.size());
    work.encode(task, *scratch, ids);
  }
  return starts;
}

}  // namespace hotops::tokenizer
