#include "core/tokenizer/trainer/word_counter.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <stdexcept>

#include "core/common/parallel_for.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kChunkBytes = 64 << 10;
// The bytes that each thread counts between two progress reports: tens of milliseconds of work.
constexpr size_t kRoundBytes = 4 << 20;
constexpr size_t kRangesPerThread = 16;

void count_words(std::string_view text, std::span<const uint64_t> starts, WordCounts& counts) {
  size_t begin = 0;
  for (size_t block = 0; block < starts.size(); ++block) {
    for (uint64_t rest = starts[block]; rest != 0; rest &= rest - 1) {
      const size_t end = block * kBlockBytes + std::countr_zero(rest);
      if (end > begin) counts.add(text.substr(begin, end - begin), 1);
      begin = end;
    }
  }
}

}  // namespace

WordCounter::WordCounter(SharedSplitter splitter, std::span<const std::string> separators,
                         int threads)
    : splitter_(std::move(splitter)),
      threads_(usable_threads(threads)),
      counts_by_thread_(threads_) {
  for (const std::string& separator : separators) {
    separators_by_first_byte_[static_cast<uint8_t>(separator[0])].push_back(separator);
  }
}

void WordCounter::add(std::span<const Text> texts, TrainingProgress progress) {
  std::vector<Buffer<char>> storage(texts.size());
  Chunks chunks;
  std::mutex chunks_mutex;
  const auto grain = static_cast<int64_t>(texts.size() / (kRangesPerThread * threads_));
  parallel_for(std::ssize(texts), grain, threads_, [&](int64_t begin, int64_t end) {
    Chunks found;
    for (int64_t i = begin; i < end; ++i) {
      try {
        cut_at_separators(checked_utf8(texts[i], storage[i]), found);
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("text " + std::to_string(texts_seen_ + i) + ": " +
                                    error.what());
      }
    }
    const std::lock_guard lock(chunks_mutex);
    chunks.insert(chunks.end(), found.begin(), found.end());
  });
  texts_seen_ += texts.size();

  for (auto next = chunks.begin(); next != chunks.end();) {
    progress(0);
    const auto first = next;
    for (size_t bytes = 0; next != chunks.end() && bytes < kRoundBytes * threads_; ++next) {
      bytes += next->size();
    }
    count({first, next});
  }
}

WordCounts WordCounter::take(TrainingProgress progress) {
  auto counts = std::exchange(counts_by_thread_, std::vector<WordCounts>(threads_));
  while (counts.size() > 1) {
    progress(0);
    const int64_t kept = (std::ssize(counts) + 1) / 2;
    parallel_for(std::ssize(counts) - kept, 1, threads_,
                 [&](int64_t i, int64_t) { counts[i].add(counts[kept + i]); });
    counts.resize(kept);
  }
  return std::move(counts[0]);
}

size_t WordCounter::separator_length(std::string_view rest) const {
  size_t longest = 0;
  for (const std::string& separator : separators_by_first_byte_[static_cast<uint8_t>(rest[0])]) {
    if (rest.starts_with(separator)) longest = std::max(longest, separator.size());
  }
  return longest;
}

void WordCounter::cut_at_separators(std::string_view text, Chunks& chunks) const {
  const auto starts_none = [this](uint8_t byte) { return separators_by_first_byte_[byte].empty(); };
  size_t begin = 0;
  for (size_t position = 0;;) {
    position = std::find_if_not(text.begin() + position, text.end(), starts_none) - text.begin();
    if (position == text.size()) break;
    if (const size_t length = separator_length(text.substr(position))) {
      cut_into_chunks(text.substr(begin, position - begin), chunks);
      begin = position += length;
    } else {
      ++position;
    }
  }
  cut_into_chunks(text.substr(begin), chunks);
}

void WordCounter::cut_into_chunks(std::string_view text, Chunks& chunks) const {
  while (!text.empty()) {
    const size_t end =
        text.size() > kChunkBytes ? splitter_->next_boundary(text, kChunkBytes) : text.size();
    chunks.push_back(text.substr(0, end));
    text.remove_prefix(end);
  }
}

void WordCounter::count(std::span<const std::string_view> chunks) {
  const size_t workers = std::min<size_t>(threads_, chunks.size());
  const size_t grain = std::max<size_t>(chunks.size() / (kRangesPerThread * workers), 1);
  std::atomic<size_t> next{0};
  parallel_for(static_cast<int64_t>(workers), 1, threads_, [&](int64_t worker, int64_t) {
    std::vector<uint64_t> starts;
    for (size_t first = next.fetch_add(grain); first < chunks.size();
         first = next.fetch_add(grain)) {
      for (const auto chunk : chunks.subspan(first, std::min(grain, chunks.size() - first))) {
        starts.assign(chunk.size() / kBlockBytes + 1, 0);
        splitter_->split(chunk, starts);
        mark(starts, chunk.size());
        count_words(chunk, starts, counts_by_thread_[worker]);
      }
    }
  });
}

}  // namespace hotops::tokenizer
