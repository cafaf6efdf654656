#include "released/released.h"

namespace jagged::released {
namespace {

struct Adaptor {
  std::string_view kernel, successor;
  void (*adapt)(Call&);
};

void without_options(Call& call) {
  for (const char* flag :
       {"has_kv_lengths", "has_num_targets", "has_position_bias", "has_time_bias",
        "has_time_boundaries", "has_timestamps", "has_kv_timestamps", "has_seed", "has_d_lse"}) {
    call.set({flag, Param::kInteger, 0});
  }
}

constexpr Adaptor kAdaptors[] = {
    {"jagged_attention_v1", "jagged_attention_v2", without_options},
    {"jagged_attention_backward_v1", "jagged_attention_backward_v2", without_options},
    // These two told their operands apart by counting them.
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
