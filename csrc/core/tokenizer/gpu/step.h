// A step is a function object that is called once for each of its items, in any order or all at
// once. It is one kernel launch, and a test runs the same code on the CPU.
#pragma once

#include <variant>

#include "core/tokenizer/gpu/device.h"
#include "core/tokenizer/gpu/steps/added_tokens.h"
#include "core/tokenizer/gpu/steps/look_up.h"
#include "core/tokenizer/gpu/steps/merge.h"
#include "core/tokenizer/gpu/steps/rows.h"
#include "core/tokenizer/gpu/steps/split.h"

namespace hotops::tokenizer::gpu {

struct Step {
  // In the order in which a call runs them.
  std::variant<MarkTexts, InspectText, FindMatches, ChooseMatches, SplitWords, CountWords,
               StartReport, ListWords, LookUpWords, MergeWords, CountIds, WriteIdOffsets, WriteIds,
               MeasureCpuTexts, GatherCpuTexts, MeasureRows, WriteRows>
      work;
};

}  // namespace hotops::tokenizer::gpu
