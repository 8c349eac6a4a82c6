// A part's place in the result is known once all earlier parts are done. Its thread holds the ids
// until then and goes on, so no thread waits, and the ids are still in its cache when they move.
#include "core/tokenizer/team_encoding.h"

#include <deque>
#include <numeric>

#include "core/common/parallel_for.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kUnfinished = SIZE_MAX;

// It is aligned, or neighbours would fight over a cache line.
struct alignas(128) Member {
  ScratchPool::Loan scratch;
  std::deque<size_t> held_parts;
  size_t first_held_id = 0;  // In the scratch's held_ids.
  size_t summed_parts = 0;
  size_t summed_ids = 0;
};

class Team {
 public:
  Team(const TeamWork& work, ScratchPool& pool, int threads, Buffer<TokenId>& ids)
      : work_(work),
        pool_(pool),
        ids_(ids),
        cache_(pool.borrow_team_cache()),
        members_(std::min<size_t>(threads, work.parts)),
        counts_(work.parts, kUnfinished),
        room_(ids.make_room(0), ids.capacity() - ids.size()),
        pages_(std::as_writable_bytes(room_)) {}

  std::vector<size_t> run() {
    if (cache_) cache_->expect(work_.text_length);
    const auto threads = static_cast<int>(members_.size());
    parallel_for(std::ssize(counts_), 1, threads,
                 [&](int64_t part, int64_t /*end*/, int worker) { take(part, members_[worker]); });

    std::vector<size_t> starts(counts_.size());
    std::exclusive_scan(counts_.begin(), counts_.end(), starts.begin(), ids_.size());
    const size_t total = starts.back() + counts_.back() - ids_.size();
    // Buffer keeps its room's contents when it grows.
    room_ = {ids_.make_room(total), total};
    parallel_for(threads, 1, threads, [&](int64_t i, int64_t /*end*/) { deliver(members_[i]); });
    ids_.commit(room_.data() + total);
    return starts;
  }

 private:
  void take(size_t part, Member& member) {
    if (!member.scratch) {
      member.scratch = pool_.borrow();
      if (cache_) {
        member.scratch->words.join(*cache_);
      } else {
        member.scratch->words.expect(work_.text_length / members_.size());
      }
      member.scratch->held_ids.clear();
    }
    pages_.prepare(member.summed_ids * sizeof(TokenId), likely_ids(member) * sizeof(TokenId));
    Buffer<TokenId>& held = member.scratch->held_ids;
    const size_t before = held.size();
    work_.encode(part, *member.scratch, held);
    count_of(part).store(held.size() - before, std::memory_order_relaxed);
    member.held_parts.push_back(part);
    deliver(member);
  }

  // Moves the held parts that have a place.
  void deliver(Member& member) {
    if (member.held_parts.empty()) return;
    Buffer<TokenId>& held = member.scratch->held_ids;
    while (!member.held_parts.empty()) {
      const size_t count = count_of(member.summed_parts).load(std::memory_order_relaxed);
      if (count > room_.size() - member.summed_ids) break;  // Also if it is unfinished.
      if (member.summed_parts == member.held_parts.front()) {
        std::copy_n(held.data() + member.first_held_id, count, room_.data() + member.summed_ids);
        member.first_held_id += count;
        member.held_parts.pop_front();
      }
      ++member.summed_parts;
      member.summed_ids += count;
    }
    const auto rest = held.items().subspan(member.first_held_id);
    if (rest.size() > member.first_held_id) return;
    held.commit(std::ranges::copy(rest, held.data()).out);
    member.first_held_id = 0;
  }

  // Until a part is done, it guesses low.
  size_t likely_ids(const Member& member) const {
    if (member.summed_parts == 0) return work_.text_length / 8;
    return member.summed_ids / member.summed_parts * counts_.size();
  }

  std::atomic_ref<size_t> count_of(size_t part) { return std::atomic_ref(counts_[part]); }

  const TeamWork& work_;
  ScratchPool& pool_;
  Buffer<TokenId>& ids_;
  ScratchPool::TeamLoan cache_;
  std::vector<Member> members_;
  std::vector<size_t> counts_;
  std::span<TokenId> room_;
  PagesAhead pages_;
};

}  // namespace

size_t ample_room(size_t text_length) {
  // The limit is for a text that truncation makes short.
  const size_t usual = std::min<size_t>(text_length / 2, 512 << 20);
  // glibc reuses blocks of under 32 MiB. A larger one has new pages at each call.
  constexpr size_t kMostReused = (31 << 20) / sizeof(TokenId);
  return usual + std::min(text_length, usual < kMostReused ? kMostReused - usual : 64 << 20);
}

std::vector<size_t> encode_in_team(const TeamWork& work, ScratchPool& pool, int threads,
                                   Buffer<TokenId>& ids) {
  if (work.parts > 1 && threads > 1) return Team(work, pool, threads, ids).run();
  std::vector<size_t> starts;
  const ScratchPool::Loan scratch = pool.borrow();
  // With more threads, a long part is one that other scratches will encode.
  if (threads == 1) scratch->words.expect(work.text_length);
  for (size_t part = 0; part < work.parts; ++part) {
    starts.push_back(ids.size());
    work.encode(part, *scratch, ids);
  }
  return starts;
}

}  // namespace hotops::tokenizer
