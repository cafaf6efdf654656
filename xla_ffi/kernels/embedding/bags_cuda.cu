#include "kernels/embedding/bags_cuda.cuh"

namespace jagged::cuda {
namespace {

template <int kCount>
struct Words {
  uint64_t of[kCount];
};

template <int kCount>
__global__ void __launch_bounds__(kBlockThreads)
    copy_argument(const JO_CONSTANT Words<kCount> words, int count, uint64_t* to) {
  if (global_thread() < count) to[global_thread()] = words.of[global_thread()];
}

template <int kCount>
void upload_words(Stream& stream, const char* from, int64_t bytes, uint64_t* to) {
  for (Words<kCount> words{}; bytes > 0;
       from += sizeof words, bytes -= sizeof words, to += kCount) {
    const int64_t taken = lesser<int64_t>(bytes, sizeof words);
    const int count = static_cast<int>(ceil_div(taken, 8));
    memcpy(&words, from, taken);
    stream.launch(copy_argument<kCount>, {ceil_div(count, kBlockThreads)}, words, count, to);
  }
}

}  // namespace

const void* upload_bytes(Stream& stream, const void* data, int64_t bytes) {
  // A launch takes longer with large arguments.
  constexpr int kFew = 480, kMany = 3968;
  const Stream::Once once(stream);
  auto* const to = reinterpret_cast<uint64_t*>(stream.common_scratch(ceil_div(bytes, 8) * 8));
  (bytes <= 8 * kFew ? upload_words<kFew>
                     : upload_words<kMany>)(stream, static_cast<const char*>(data), bytes, to);
  return to;
}

DeviceBags::DeviceBags(Stream& stream, const Bags& bags)
    : indices(bags.indices),
      offsets(bags.offsets),
      weights(bags.weights),
      size(bags.size),
      feature_count(static_cast<int>(bags.features.size())),
      pools(bags.pools),
      ignores(bags.ignores),
      offsets_faults(stream.faults(bags.op)),
      indices_faults(stream.faults(bags.op)) {
  expect(bags.widest() < 1 << 30 && feature_count < 1 << 16, "narrower tables, or fewer features");
  const int64_t quads = std::clamp<int64_t>(ceil_div(bags.widest(), kQuad), 1, kWarpSize);
  lane_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(quads - 1)));
  std::vector<DeviceFeature> all;
  for (int f = 0; f < feature_count; ++f) {
    const auto subject = [&](const char* argument) {
      return stream.is_dry() ? 0 : intern_subject(bags.subject(f, argument));
    };
    const Feature& own = bags.features[f];
    all.push_back({own, subject("offsets"), subject("indices"), is_plain(own.table)});
  }
  features = upload(stream, all);
}

}  // namespace jagged::cuda
