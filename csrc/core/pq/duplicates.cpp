#include "core/pq/duplicates.h"

namespace hotops::pq {

void resolve_near_pairs(const NearPairs& pairs, const RowVerdicts& rows) {
  // All pairs that could remove a row come before those in which it is the earlier row.
  for (int64_t pair = 0; pair < pairs.count; ++pair) {
    const int64_t earlier = pairs.earlier[pair];
    const int64_t later = pairs.later[pair];
    // A removed row may still get an earlier representative.
    const int32_t open =
        rows.alive[later] | (earlier < rows.representatives[later] ? rows.main_mask : 0);
    const int32_t met = pairs.masks[pair] & rows.alive[earlier] & open;
    const int32_t waiting = met & rows.undecided[earlier];
    const int32_t removing = met & ~waiting;
    if ((removing & rows.main_mask) != 0) rows.representatives[later] = earlier;
    rows.alive[later] &= ~removing;
    rows.undecided[later] |= waiting;
    pairs.masks[pair] = waiting;
  }
}

}  // namespace hotops::pq
