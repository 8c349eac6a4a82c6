#include "core/tokenizer/gpu/batch_splitter.h"

namespace hotops::tokenizer::gpu {

BatchSplitter::BatchSplitter(Device& device, const Tables& tables, const Batch& batch)
    : device_(device),
      tables_(tables),
      batch_(batch),
      blocks_(Mask::block_of(batch.size) + 1),
      memory_(device.zeros<uint32_t>(kMasks * blocks_)) {
  const CharacterTraits* nfc_traits = tables.has_nfc ? tables.traits : nullptr;
  device.run({MarkTexts{batch, mask(kEdges)}}, batch.texts + 1);
  device.run({InspectText{batch, tables.classes, nfc_traits, mask(kEdges), mask(kCuts)}}, blocks_);
}

void BatchSplitter::split(bool split_special_tokens) {
  Mask edges = mask(kEdges);
  Mask new_edges = mask(kSpareEdges);
  // The text is already normalized, or else the CPU encodes it. So both sets match the same bytes.
  for (int set = 0; set < kTokenSets; ++set) {
    if (tables_.tokens[set].contents == nullptr) continue;
    const TokenMatcher matcher{batch_, tables_.tokens[set], edges};
    device_.copy(new_edges.blocks, edges.blocks, blocks_);
    device_.run({FindMatches{matcher, taken(), mask(kMatches)}}, blocks_);
    device_.run(
        {ChooseMatches{matcher, mask(kMatches), tables_.classes, tables_.traits, tables_.format,
                       split_special_tokens, new_edges, taken(), token_starts()[set]}},
        blocks_);
    std::swap(edges, new_edges);
  }
  device_.run(
      {SplitWords{batch_, tables_.rule, tables_.classes, edges, mask(kCuts), taken(), starts()}},
      blocks_);
}

}  // namespace hotops::tokenizer::gpu
