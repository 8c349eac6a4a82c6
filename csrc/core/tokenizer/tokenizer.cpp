// Spreads a call's work over threads: whole texts, or the passages of a huge one.
#include "core/tokenizer/tokenizer.h"

#include <optional>
#include <stdexcept>

#include "core/common/parallel_for.h"
#include "core/common/portability.h"
#include "core/tokenizer/encoder.h"
#include "core/tokenizer/loader/tokenizer_json.h"
#include "core/tokenizer/passage_queue.h"

namespace hotops::tokenizer {
namespace {

// Many shares a thread even out the load, but each must be worth waking a thread for.
constexpr size_t kSharesPerThread = 32;
constexpr size_t kSmallestShare = 16 << 10;
constexpr size_t kSmallestHugeText = 256 << 10;

// Consecutive texts that one thread takes at a time.
struct Share {
  size_t begin;
  size_t end;
  bool is_huge;  // One text, for all threads together.
  size_t length = 0;
  int worker = 0;
  size_t first_own_id = 0;  // In the worker's ids.
  size_t first_id = 0;      // In the result.
  size_t id_count = 0;
};

// What one thread has encoded. It is aligned, or neighbours would fight over a cache line.
struct alignas(128) Worker {
  std::optional<Encoder> encoder;
  Buffer<TokenId> ids;
};

size_t total_length(std::span<const Text> texts) {
  size_t total = 0;
  for (const Text& text : texts) total += length(text);
  return total;
}

std::vector<Share> share_out(std::span<const Text> texts, size_t total, int threads) {
  const size_t wanted =
      threads > 1 ? std::max(total / kSharesPerThread / threads, kSmallestShare) : total + 1;
  // A text that would keep its thread busy long after the others.
  const size_t huge = std::max({total * 3 / 2 / threads, wanted, kSmallestHugeText});

  std::vector<Share> shares;
  for (size_t i = 0; i < texts.size(); ++i) {
    const bool is_huge = length(texts[i]) >= huge;
    if (is_huge || shares.empty() || shares.back().length >= wanted) {
      shares.push_back({i, i, is_huge});
    }
    ++shares.back().end;
    shares.back().length += length(texts[i]);
  }
  return shares;
}

// Joins the workers' ids, and makes the offsets, which count from each share's start, count from 0.
void join(std::span<Share> shares, std::span<Worker> workers, PackedIds& packed) {
  if (shares.empty()) return;
  if (shares.size() == 1) {
    packed.ids = std::move(workers[0].ids);
    return;
  }
  size_t total = 0;
  for (Share& share : shares) share.first_id = std::exchange(total, total + share.id_count);
  TokenId* joined = packed.ids.make_room(total);
  constexpr size_t kIdsPerThread = 32 << 10;
  const auto copiers = static_cast<int>(std::min(workers.size(), total / kIdsPerThread + 1));
  // Each thread fills one long stretch, so that few wait for the same new page.
  const int64_t grain = ceil_div<int64_t>(std::ssize(shares), copiers);
  parallel_for(std::ssize(shares), grain, copiers, [&](int64_t begin, int64_t end) {
    for (const Share& share : shares.subspan(begin, end - begin)) {
      const TokenId* ids = workers[share.worker].ids.data() + share.first_own_id;
      std::copy_n(ids, share.id_count, joined + share.first_id);
      for (size_t i = share.begin; i < share.end; ++i) {
        packed.offsets[i + 1] += static_cast<int64_t>(share.first_id);
      }
    }
  });
  packed.ids.commit(joined + total);
}

}  // namespace

class Tokenizer::Engine {
 public:
  Engine(std::string_view json, size_t cache_bytes)
      : pipeline(read_pipeline(json)),
        plan(pipeline),
        pool(cache_bytes, pipeline.pre_tokenizers.size()) {}

  Encoder encoder(bool split_special, bool in_team = false) {
    return {pipeline, plan, pool.borrow(in_team), split_special};
  }

  void append(const Text& text, Encoder& own, const EncodeOptions& options, int threads,
              Buffer<TokenId>& ids) {
    const std::string_view utf8 = checked_utf8(text, own.utf8_storage());
    pipeline.framing.frame(ids, options.add_special_tokens, options.file_lengths, [&] {
      if (threads == 1 || utf8.size() < kSmallestHugeText) {
        return own.encode(utf8, ids);
      }
      PassageQueue queue(pipeline, plan, pool, threads, ids);
      own.find_passages(
          utf8, [&](TokenId id) { queue.add(id); },
          [&](std::string_view passage) { queue.add(passage); });
      queue.flush();
    });
  }

  void finish(PackedIds& packed, const EncodeOptions& options) const {
    if (options.file_lengths && pipeline.framing.padding) pipeline.framing.padding->apply(packed);
  }

  const Pipeline pipeline;
  const CachePlan plan;
  ScratchPool pool;
};

Tokenizer::Tokenizer(std::string_view json, size_t cache_bytes)
    : engine_(std::make_unique<Engine>(json, cache_bytes)) {}

Tokenizer::~Tokenizer() = default;

Buffer<TokenId> Tokenizer::encode(const Text& text, const EncodeOptions& options,
                                  int threads) const {
  PackedIds packed;
  Encoder encoder = engine_->encoder(options.split_special_tokens);
  engine_->append(text, encoder, options, usable_threads(threads), packed.ids);
  packed.offsets = {0, std::ssize(packed.ids)};
  engine_->finish(packed, options);
  return std::move(packed.ids);
}

PackedIds Tokenizer::encode_packed(std::span<const Text> texts, int threads,
                                   const EncodeOptions& options) const {
  PackedIds packed{{}, std::vector<int64_t>(texts.size() + 1)};
  threads = usable_threads(threads);
  const size_t total = total_length(texts);
  std::vector<Share> shares = share_out(texts, total, threads);
  std::vector<Worker> workers(std::min<size_t>(threads, shares.size()));
  const auto encode_share = [&](Share& share, int index) {
    Worker& worker = workers[index];
    if (!worker.encoder) {
      worker.encoder.emplace(engine_->encoder(options.split_special_tokens, workers.size() > 1));
      // Seldom outgrown; untouched room costs nothing.
      worker.ids.make_room(total / workers.size() / 2);
    }
    Buffer<TokenId>& ids = worker.ids;
    share.worker = index;
    share.first_own_id = ids.size();
    for (size_t i = share.begin; i < share.end; ++i) {
      try {
        engine_->append(texts[i], *worker.encoder, options, share.is_huge ? threads : 1, ids);
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("text " + std::to_string(i) + ": " + error.what());
      }
      packed.offsets[i + 1] = static_cast<int64_t>(ids.size() - share.first_own_id);
    }
    share.id_count = ids.size() - share.first_own_id;
  };
  // In order, so that an error names the first bad text.
  for (auto run = shares.begin(); run != shares.end();) {
    const auto huge =
        std::find_if(run, shares.end(), [](const Share& each) { return each.is_huge; });
    parallel_for(huge - run, 1, threads,
                 [&](int64_t i, int64_t /*end*/, int worker) { encode_share(run[i], worker); });
    run = huge;
    if (run == shares.end()) break;
    // The huge text's threads borrow these scratches.
    for (Worker& worker : workers) worker.encoder.reset();
    encode_share(*run++, 0);
  }
  join(shares, workers, packed);
  engine_->finish(packed, options);
  packed.ids.shrink_to_fit();
  return packed;
}

Trace Tokenizer::trace(const Text& text, bool split_special_tokens) const {
  Encoder encoder = engine_->encoder(split_special_tokens);
  return encoder.trace(checked_utf8(text, encoder.utf8_storage()));
}

const Detokenizer& Tokenizer::detokenizer() const { return engine_->pipeline.detokenizer; }

const std::string& Tokenizer::settings() const { return engine_->pipeline.settings; }

CacheStats Tokenizer::cache_stats() const { return engine_->pool.stats(); }

void Tokenizer::drop_scratches() const { engine_->pool.clear(); }

}  // namespace hotops::tokenizer
