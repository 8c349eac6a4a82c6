#include "core/tokenizer/parallel/chunk_queue.h"

#include "core/tokenizer/parallel/parallel_encoding.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kTaskBytes = 32 << 10;
constexpr size_t kTasksPerThread = 32;

}  // namespace

void ChunkQueue::add(TokenId token) { items_.push_back({text_.size(), token}); }

void ChunkQueue::add(std::string_view chunk) {
  text_.append(chunk);
  items_.push_back({text_.size(), kNoToken});
  if (text_.size() - items_[task_starts_.back() - 1].end < kTaskBytes) return;
  task_starts_.push_back(items_.size());
  if (task_starts_.size() > kTasksPerThread * threads_) flush();
}

void ChunkQueue::flush() {
  task_starts_.push_back(items_.size());
  const auto encode_task = [&](size_t task, Scratch& scratch, Buffer<TokenId>& ids) {
    ChunkEncoder encoder(pipeline_, plan_, scratch, ids);
    for (size_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) {
      const size_t begin = items_[i - 1].end;
      if (items_[i].token != kNoToken) {
        encoder.add(items_[i].token);
      } else {
        encoder.add({text_.data() + begin, items_[i].end - begin});
      }
    }
    encoder.flush();
  };
  encode_in_parallel({task_starts_.size() - 1, text_.size(), encode_task}, pool_, threads_, ids_);
  text_.clear();
  items_.resize(1);
  task_starts_.resize(1);
}

}  // namespace hotops::tokenizer
