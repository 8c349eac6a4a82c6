#include "core/tokenizer/tokenizer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/common/parallel_for.h"
#include "core/tokenizer/loader/tokenizer_json.h"

namespace hotops::tokenizer {
namespace {

// Takes texts through the pipeline's stages, on one thread.
class Encoder {
 public:
  Encoder(const Pipeline& pipeline, const EncodeOptions& options, ScratchPool& pool,
          Buffer<TokenId>& ids)
      : pipeline_(pipeline), options_(options), scratch_(pool.borrow()), ids_(ids) {}

  void encode(const Text& text) {
    cut_at(pipeline_.added_tokens[0], checked_utf8(text, scratch_->utf8), [&](auto raw) {
      cut_at(pipeline_.added_tokens[1], raw, [&](auto segment) { encode_segment(segment); });
    });
  }

 private:
  // Emits the added tokens in `text`, and hands what lies between them to the next stage.
  template <class NextStage>
  void cut_at(const AddedTokens& tokens, std::string_view text, const NextStage& next_stage) {
    size_t done = 0;
    for (auto match = tokens.find(text, 0); match.begin < text.size();
         match = tokens.find(text, match.end)) {
      if (options_.split_special_tokens && pipeline_.detokenizer.vocabulary.is_special(match.id)) {
        continue;
      }
      if (match.begin > done) next_stage(text.substr(done, match.begin - done));
      ids_.push_back(match.id);
      done = match.end;
    }
    if (done < text.size()) next_stage(text.substr(done));
  }

  void encode_segment(std::string_view segment) {
    if (pipeline_.add_prefix_space && !segment.starts_with(' ')) {
      char* prefixed = scratch_->segment.make_room(segment.size() + 1);
      prefixed[0] = ' ';
      segment.copy(prefixed + 1, segment.size());
      segment = {prefixed, segment.size() + 1};
    }
    const size_t blocks = segment.size() / kBlockBytes + 1;
    const WordStarts starts(scratch_->word_starts.make_room(blocks), blocks);
    std::fill(starts.begin(), starts.end(), 0);
    pipeline_.splitter->split(segment, starts);
    pipeline_.model->subdivide(segment, starts);
    mark(starts, segment.size());
    scratch_->cache.encode(segment, starts, *pipeline_.model, scratch_->model_workspace, ids_);
  }

  const Pipeline& pipeline_;
  EncodeOptions options_;
  ScratchPool::Loan scratch_;
  Buffer<TokenId>& ids_;
};

// Consecutive texts that one thread encodes into one buffer.
struct Share {
  size_t begin;
  size_t end;
  size_t length = 0;
  Buffer<TokenId> ids{};
  size_t first_id = 0;
};

// Several shares a thread even out the load, but each must be worth starting a thread for.
std::vector<Share> share_out(std::span<const Text> texts, int threads) {
  constexpr size_t kSharesPerThread = 8;
  constexpr size_t kSmallestShare = 64 << 10;
  size_t total = 0;
  for (const Text& text : texts) total += length(text);
  const size_t wanted =
      threads > 1 ? std::max(total / kSharesPerThread / threads, kSmallestShare) : total + 1;

  std::vector<Share> shares;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (shares.empty() || shares.back().length >= wanted) shares.push_back({i, i});
    ++shares.back().end;
    shares.back().length += length(texts[i]);
  }
  return shares;
}

// Joins the shares' ids, and makes the offsets, which count from each share's start, count from 0.
void join(std::vector<Share>& shares, int threads, PackedIds& packed) {
  size_t total = 0;
  for (Share& share : shares) share.first_id = std::exchange(total, total + share.ids.size());
  TokenId* ids = packed.ids.make_room(total);
  constexpr size_t kIdsPerThread = 256 << 10;
  const auto copiers = static_cast<int>(std::min<size_t>(threads, total / kIdsPerThread + 1));
  parallel_for(std::ssize(shares), 1, copiers, [&](int64_t index, int64_t /*end*/) {
    Share& share = shares[index];
    std::copy_n(share.ids.data(), share.ids.size(), ids + share.first_id);
    share.ids = {};
    for (size_t i = share.begin; i < share.end; ++i) {
      packed.offsets[i + 1] += static_cast<int64_t>(share.first_id);
    }
  });
  packed.ids.commit(ids + total);
}

}  // namespace

Tokenizer::Tokenizer(std::string_view json, size_t cache_bytes)
    : pipeline_(read_pipeline(json)), pool_(cache_bytes) {}

Buffer<TokenId> Tokenizer::encode(const Text& text, const EncodeOptions& options) const {
  Buffer<TokenId> ids;
  Encoder(pipeline_, options, pool_, ids).encode(text);
  return ids;
}

PackedIds Tokenizer::encode_packed(std::span<const Text> texts, int threads,
                                   const EncodeOptions& options) const {
  PackedIds packed{{}, std::vector<int64_t>(texts.size() + 1)};
  std::vector<Share> shares = share_out(texts, threads);
  parallel_for(std::ssize(shares), 1, threads, [&](int64_t index, int64_t /*end*/) {
    // Filled apart from `shares`, where neighbours would fight over a cache line.
    Buffer<TokenId> ids;
    ids.make_room(shares[index].length / 2);  // Seldom outgrown; untouched room costs nothing.
    Encoder encoder(pipeline_, options, pool_, ids);
    for (size_t i = shares[index].begin; i < shares[index].end; ++i) {
      try {
        encoder.encode(texts[i]);
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("text " + std::to_string(i) + ": " + error.what());
      }
      packed.offsets[i + 1] = static_cast<int64_t>(ids.size());
    }
    shares[index].ids = std::move(ids);
  });

  if (shares.size() == 1) {
    packed.ids = std::move(shares[0].ids);
  } else {
    join(shares, threads, packed);
  }
  packed.ids.shrink_to_fit();
  return packed;
}

}  // namespace hotops::tokenizer
