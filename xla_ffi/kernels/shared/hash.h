// Random bits from counters, the same on every back end.
#pragma once

#include "runtime/portable.h"

namespace jagged {

// For uint32_t, or a vector of them.
template <class U>
JO_SHARED U mixed(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace jagged
