// Divides a call's work among threads: groups of whole texts, or the chunks of one huge text.
#include "core/tokenizer/tokenizer.h"

#include "core/common/parallel_for.h"
#include "core/tokenizer/gpu/engine.h"
#include "core/tokenizer/loader/tokenizer_json.h"
#include "core/tokenizer/parallel/chunk_queue.h"
#include "core/tokenizer/parallel/parallel_encoding.h"
#include "core/tokenizer/parallel/result_recycler.h"
#include "core/tokenizer/pipeline/encoder.h"
#include "core/tokenizer/text/packed_text.h"

namespace hotops::tokenizer {
namespace {

// Large enough to be worth waking a thread, and small enough to balance the load.
constexpr size_t kGroupLength = 16 << 10;
constexpr size_t kMinHugeText = 256 << 10;

// Consecutive texts that form one task.
struct TextGroup {
  size_t begin;
  size_t end;
  bool is_huge;  // A single text, whose chunks are spread over all threads.
  size_t length = 0;
};

size_t total_length(std::span<const Text> texts) {
  size_t total = 0;
  for (const Text& text : texts) total += length(text);
  return total;
}

std::vector<TextGroup> group_texts(std::span<const Text> texts, int threads) {
  // A text is huge if one thread would still be encoding it long after the others have finished.
  const size_t huge = std::max(total_length(texts) * 3 / 2 / threads, kMinHugeText);

  std::vector<TextGroup> groups;
  for (size_t i = 0; i < texts.size(); ++i) {
    const bool is_huge = length(texts[i]) >= huge;
    if (is_huge || groups.empty() || groups.back().length >= kGroupLength) {
      groups.push_back({i, i, is_huge});
    }
    ++groups.back().end;
    groups.back().length += length(texts[i]);
  }
  return groups;
}

}  // namespace

class Tokenizer::Engine {
 public:
  Engine(std::string_view json, size_t cache_bytes)
      : pipeline(read_pipeline(json)),
        plan(pipeline),
        pool(cache_bytes, pipeline.pre_tokenizers.size()),
        gpus(pipeline, plan, cache_bytes) {}

  void append(const Text& text, Scratch& scratch, const EncodeOptions& options, int threads,
              Buffer<TokenId>& ids) {
    Encoder encoder(pipeline, plan, scratch, options.split_special_tokens);
    const std::string_view utf8 = checked_utf8(text, scratch.utf8);
    pipeline.post_processor.apply(ids, options.add_special_tokens, options.file_lengths, [&] {
      if (threads == 1 || utf8.size() < kMinHugeText) {
        return encoder.encode(utf8, ids);
      }
      ChunkQueue queue(pipeline, plan, pool, threads, ids);
      encoder.find_chunks(
          utf8, [&](TokenId id) { queue.add(id); },
          [&](std::string_view chunk) { queue.add(chunk); });
      queue.flush();
    });
  }

  // Encodes groups in parallel. A huge group must be the only one in `groups`.
  void append(std::span<const TextGroup> groups, std::span<const Text> texts,
              const EncodeOptions& options, int threads, PackedIds& packed) {
    const auto encode_group = [&](size_t index, Scratch& scratch, Buffer<TokenId>& ids) {
      const TextGroup& group = groups[index];
      const size_t first_id = ids.size();
      for (size_t i = group.begin; i < group.end; ++i) {
        naming_the_text(
            i, [&] { append(texts[i], scratch, options, group.is_huge ? threads : 1, ids); });
        packed.offsets[i + 1] = static_cast<int64_t>(ids.size() - first_id);
      }
    };
    size_t total = 0;
    for (const TextGroup& group : groups) total += group.length;
    const std::vector<size_t> starts =
        encode_in_parallel({groups.size(), total, encode_group}, pool, threads, packed.ids);
    for (size_t index = 0; index < groups.size(); ++index) {
      for (size_t i = groups[index].begin; i < groups[index].end; ++i) {
        packed.offsets[i + 1] += static_cast<int64_t>(starts[index]);
      }
    }
  }

  // Encodes a batch into `ids`, which is empty but may have capacity to reuse.
  PackedIds pack(std::span<const Text> texts, const EncodeOptions& options, int threads,
                 Buffer<TokenId> ids) {
    if (ids.capacity() == 0) ids.make_room(estimated_capacity(total_length(texts)));
    PackedIds packed{std::move(ids), std::vector<int64_t>(texts.size() + 1)};
    const std::vector<TextGroup> groups = group_texts(texts, threads);
    // In order, so that an error names the first bad text.
    for (auto run = groups.begin(); run != groups.end();) {
      const auto end =
          run->is_huge ? run + 1 : std::ranges::find_if(run, groups.end(), &TextGroup::is_huge);
      append({run, end}, texts, options, threads, packed);
      run = end;
    }
    finish(packed, options);
    return packed;
  }

  void finish(PackedIds& packed, const EncodeOptions& options) const {
    if (options.file_lengths && pipeline.post_processor.padding)
      pipeline.post_processor.padding->apply(packed);
  }

  const Pipeline pipeline;
  const CachePlan plan;
  ScratchPool pool;
  gpu::Engine gpus;
  const std::shared_ptr<ResultRecycler> recycler = std::make_shared<ResultRecycler>();
};

Tokenizer::Tokenizer(std::string_view json, size_t cache_bytes)
    : engine_(std::make_unique<Engine>(json, cache_bytes)) {}

Tokenizer::~Tokenizer() = default;

Buffer<TokenId> Tokenizer::encode(const Text& text, const EncodeOptions& options,
                                  int threads) const {
  PackedIds packed;
  threads = usable_threads(threads);
  if (threads > 1 && length(text) >= kMinHugeText) {
    packed.ids.make_room(estimated_capacity(length(text)));
  }
  engine_->append(text, *engine_->pool.borrow(), options, threads, packed.ids);
  packed.offsets = {0, std::ssize(packed.ids)};
  engine_->finish(packed, options);
  return std::move(packed.ids);
}

PackedIds Tokenizer::encode_packed(std::span<const Text> texts, int threads,
                                   const EncodeOptions& options) const {
  PackedIds packed = engine_->pack(texts, options, usable_threads(threads), {});
  packed.ids.shrink_to_fit();
  return packed;
}

std::shared_ptr<PackedIds> Tokenizer::encode_shared(std::span<const Text> texts, int threads,
                                                    const EncodeOptions& options) const {
  // Don't recycle a truncated or padded result: its size says nothing of the capacity needed.
  const PostProcessor& post_processor = engine_->pipeline.post_processor;
  if (options.file_lengths && (post_processor.truncation || post_processor.padding)) {
    return std::make_shared<PackedIds>(encode_packed(texts, threads, options));
  }
  const size_t text_length = total_length(texts);
  ResultRecycler& recycler = *engine_->recycler;
  return recycler.share(
      engine_->pack(texts, options, usable_threads(threads), recycler.take(text_length)),
      text_length);
}

void Tokenizer::encode_on_gpu(gpu::Device& device, const gpu::Input& input,
                              const gpu::Output& output, const EncodeOptions& options) const {
  engine_->gpus.encode(device, *this, input, output, options);
}

Trace Tokenizer::trace(const Text& text, bool split_special_tokens) const {
  const ScratchPool::Loan scratch = engine_->pool.borrow();
  return Encoder(engine_->pipeline, engine_->plan, *scratch, split_special_tokens)
      .trace(checked_utf8(text, scratch->utf8));
}

const Detokenizer& Tokenizer::detokenizer() const { return engine_->pipeline.detokenizer; }

const std::string& Tokenizer::settings() const { return engine_->pipeline.settings; }

CacheStats Tokenizer::cache_stats() const { return engine_->pool.stats(); }

gpu::Stats Tokenizer::gpu_stats(int device) const { return engine_->gpus.stats(device); }

void Tokenizer::drop_scratches() const {
  engine_->pool.clear();
  engine_->recycler->clear();
  engine_->gpus.drop_caches();
}

}  // namespace hotops::tokenizer
