#include "core/tokenizer/pipeline/chunk_encoder.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kMaxGatheredChunk = 2 << 10;
constexpr size_t kFlushBytes = 16 << 10;

}  // namespace

ChunkEncoder::ChunkEncoder(const Pipeline& pipeline, const CachePlan& plan, Scratch& scratch,
                           Buffer<TokenId>& ids)
    : pipeline_(pipeline), plan_(plan), scratch_(scratch), gathered_(scratch.gathered), ids_(ids) {
  gathered_.clear();  // An exception may have left data from its last use.
}

void ChunkEncoder::add(TokenId token) {
  if (gathered_.text.size() == 0) return ids_.push_back(token);
  gather({&WordEncoder::kTokenPlaceholder, 1});
  gathered_.tokens.push_back(token);
  if (gathered_.text.size() >= kFlushBytes) flush();
}

void ChunkEncoder::add(std::string_view chunk) {
  if (chunk.size() > kMaxGatheredChunk) {
    flush();
    return encode_words(chunk, split(chunk));
  }
  const size_t begin = gather(chunk);
  if (plan_.splitter) {
    uint64_t* out = gathered_.starts.data() + begin / kBlockBytes;
    for (const uint64_t starts : split(chunk)) {
      *out++ |= starts << begin % kBlockBytes;
      *out |= starts >> 1 >> (kBlockBytes - 1 - begin % kBlockBytes);
    }
  }
  if (gathered_.text.size() >= kFlushBytes) flush();
}

void ChunkEncoder::flush() {
  const std::string_view text(gathered_.text.data(), gathered_.text.size());
  if (text.empty()) return;
  encode_words(text, {gathered_.starts.data(), text.size() / kBlockBytes + 1});
  gathered_.clear();
}

WordStarts ChunkEncoder::split(std::string_view chunk) {
  const WordStarts starts = cleared_starts(scratch_.word_starts, chunk.size());
  if (plan_.splitter) plan_.splitter->split(chunk, starts);
  return starts;
}

size_t ChunkEncoder::gather(std::string_view text) {
  const size_t begin = gathered_.text.size();
  gathered_.text.append(text);
  Buffer<uint64_t>& starts = gathered_.starts;
  while (starts.size() < gathered_.text.size() / kBlockBytes + 2) starts.push_back(0);
  mark({starts.data(), starts.size()}, begin);
  return begin;
}

void ChunkEncoder::encode_words(std::string_view text, WordStarts starts) {
  for (const SharedSplitter& splitter : plan_.safe_splitters) splitter->split(text, starts);
  mark(starts, text.size());

  const Model& model = plan_.raw_model ? *plan_.raw_model : *pipeline_.model;
  const auto steps = std::span(pipeline_.pre_tokenizers).first(plan_.end_on_miss);
  const auto on_misses = [&](std::span<const std::string_view> words, Buffer<TokenId>& ids,
                             std::span<size_t> ends) {
    const TokenSink sink{ids, nullptr, scratch_.model_workspace};
    if (plan_.first_on_miss == steps.size()) return model.encode_words(words, sink, ends);
    for (size_t i = 0; i < words.size(); ++i) {
      pre_tokenize(steps, plan_.first_on_miss, {words[i]}, scratch_.steps,
                   [&](const Piece& piece) { model.encode(piece.text, sink); });
      ends[i] = ids.size();
    }
  };
  scratch_.words.encode({text, starts, gathered_.tokens.data()}, ids_, on_misses);
}

}  // namespace hotops::tokenizer
