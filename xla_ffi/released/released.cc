#include "released/released.h"

namespace jagged::released {
namespace {

struct Adaptor {
  std::string_view kernel, successor;
  void (*adapt)(Call&);
};

// These two told their operands apart by counting them.
constexpr Adaptor kAdaptors[] = {
    {"gather_reduce_v1", "gather_reduce_v2",
     [](Call& call) { call.set({"has_weights", Param::kInteger, call.inputs.size() > 3}); }},
    {"join_segments_v1", "join_segments_v2",
     [](Call& call) {
       const Param* transposed = call.find("transposed");
       const int64_t parts = transposed && transposed->integer ? std::ssize(call.outputs) - 1
                                                               : std::ssize(call.inputs) / 2;
       call.set({"offsets_count", Param::kInteger, parts});
     }},
};

}  // namespace

std::vector<std::string> kernels() {
  std::vector<std::string> names;
  for (const Adaptor& adaptor : kAdaptors) names.emplace_back(adaptor.kernel);
  return names;
}

void upgrade(Call& call) {
  for (const Adaptor& adaptor : kAdaptors) {
    if (call.kernel != adaptor.kernel) continue;
    adaptor.adapt(call);
    call.kernel = adaptor.successor;
  }
}

}  // namespace jagged::released
