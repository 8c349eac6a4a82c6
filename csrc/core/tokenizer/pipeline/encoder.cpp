#include "core/tokenizer/pipeline/encoder.h"

#include "core/tokenizer/pipeline/chunk_encoder.h"

namespace hotops::tokenizer {
namespace {

// A chunk of this size stays in the CPU cache between splitting and the word lookups.
constexpr size_t kChunkBytes = 32 << 10;

std::vector<Span> character_of_each_byte(std::string_view text) {
  std::vector<Span> origins(text.size());
  size_t count = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    count += is_continuation(text[i]) ? 0 : 1;
    origins[i] = {count - 1, count};
  }
  return origins;
}

}  // namespace

Encoder::Encoder(const Pipeline& pipeline, const CachePlan& plan, Scratch& scratch,
                 bool split_special)
    : pipeline_(pipeline), plan_(plan), scratch_(scratch), split_special_(split_special) {}

void Encoder::encode(std::string_view text, Buffer<TokenId>& ids) {
  ChunkEncoder chunks(pipeline_, plan_, scratch_, ids);
  find_chunks(
      text, [&](TokenId id) { chunks.add(id); },
      [&](std::string_view chunk) { chunks.add(chunk); });
  chunks.flush();
}

void Encoder::find_chunks(std::string_view text, FunctionRef<void(TokenId)> on_token,
                          FunctionRef<void(std::string_view)> on_chunk) {
  const auto on_added = [&](TokenId id, const Piece& /*piece*/) { on_token(id); };
  const auto split_into_chunks = [&](const Piece& piece) {
    for (std::string_view rest = piece.text; !rest.empty();) {
      const bool is_long = rest.size() > 2 * kChunkBytes;
      const size_t end = is_long ? plan_.next_boundary(rest, kChunkBytes) : rest.size();
      on_chunk(rest.substr(0, end));
      rest.remove_prefix(end);
    }
  };
  if (!plan_.origins_until) {
    return find_pieces({.text = text, .is_first = true}, plan_.steps_before, on_added,
                       split_into_chunks);
  }
  const std::vector<Span> origins = character_of_each_byte(text);
  const auto steps = std::span(pipeline_.pre_tokenizers).first(plan_.steps_before);
  find_pieces({text, origins.data()}, *plan_.origins_until, on_added, [&](const Piece& piece) {
    pre_tokenize(steps, *plan_.origins_until,
                 {.text = piece.text, .is_first = piece.starts_the_text()}, scratch_.steps,
                 split_into_chunks);
  });
}

Trace Encoder::trace(std::string_view text) {
  Trace trace;
  size_t word = 0;
  const auto add = [&](TokenId id, std::string_view token, const Piece& piece, Span span) {
    // Clamp the span: byte-fallback tokens for a BPE prefix or suffix can reach past the word.
    const size_t last = piece.text.size() - 1;
    trace.ids.push_back(id);
    trace.tokens.emplace_back(token);
    trace.offsets.emplace_back(piece.origins[std::min(span.begin, last)].begin,
                               piece.origins[std::min(span.end - 1, last)].end);
    trace.words.push_back(word);
  };

  const std::vector<Span> origins = character_of_each_byte(text);
  const Model& model = *pipeline_.model;
  Buffer<TokenId> ids;
  Buffer<Span> spans;
  find_pieces(
      {text, origins.data(), true}, pipeline_.pre_tokenizers.size(),
      [&](TokenId id, const Piece& piece) {
        add(id, piece.text, piece, {0, piece.text.size()});
        ++word;
      },
      [&](const Piece& piece) {
        ids.clear();
        spans.clear();
        model.encode(piece.text, {ids, &spans, scratch_.model_workspace});
        for (size_t i = 0; i < ids.size(); ++i) {
          const TokenId id = ids.data()[i];
          const Span span = spans.data()[i];
          add(id,
              model.reports_source_text(id, piece.text, span)
                  ? piece.slice(span.begin, span.end).text
                  : *pipeline_.detokenizer.model_tokens->token_of(id),
              piece, span);
        }
        ++word;
      });
  return trace;
}

void Encoder::find_pieces(const Piece& text, size_t end_step, OnToken on_token,
                          NextStage on_piece) {
  const auto steps = std::span(pipeline_.pre_tokenizers).first(end_step);
  pipeline_.raw_tokens.split(text, split_special_, on_token, [&](const Piece& raw) {
    pipeline_.normalized_tokens.split(
        normalize(pipeline_.normalizers, raw, scratch_.normalized), split_special_, on_token,
        [&](const Piece& piece) { pre_tokenize(steps, 0, piece, scratch_.steps, on_piece); });
  });
}

}  // namespace hotops::tokenizer
