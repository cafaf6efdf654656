// Kernels that a release has shipped and a newer version has replaced. Saved programs still name
// them, so their calls are turned into calls of the newer ones.
#pragma once

#include <string>
#include <vector>

#include "runtime/call.h"

namespace jagged::released {

std::vector<std::string> kernels();

// Leaves the call of a current kernel as it is.
void upgrade(Call& call);

}  // namespace jagged::released
