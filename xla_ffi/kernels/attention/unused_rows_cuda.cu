#include "kernels/attention/tiles_cuda.cuh"
#include "kernels/shared/search_cuda.cuh"

namespace jagged::cuda {
namespace {

// Rows of floats are whole 16-bit words.
struct Words {
  uint16_t* data;
  int64_t in_row;
};

__global__ void __launch_bounds__(kBlockThreads)
    clear_rows(AttentionInputs args, bool of_queries, Words first, Words second) {
  const int64_t begin = int64_t{blockIdx.x} * kBlockThreads, row = global_thread();
  const int64_t rows = of_queries ? args.q.count : args.k.count;
  const SegmentWindow window = block_window(of_queries ? args.offsets : args.kv_offsets, begin,
                                            lesser(rows, begin + kBlockThreads));
  const int64_t segment = row < rows ? window.segment_of(row) : -1;
  const bool is_unused = segment < 0 || (of_queries && row < args.segment(segment).first_row);
  for (unsigned left = __ballot_sync(kWholeWarp, row < rows && is_unused); left; left &= left - 1) {
    const int64_t unused = row - lane_index() + __ffs(left) - 1;
    const auto clear = [&](const Words& words) {
      for (int64_t i = lane_index(); i < words.in_row; i += kWarpSize) {
        words.data[unused * words.in_row + i] = 0;
      }
    };
    clear(first);
    clear(second);
  }
}

}  // namespace

void clear_unused_rows(Stream& stream, const AttentionInputs& args, bool of_queries,
                       const Stack& first, const Stack& second) {
  const auto words = [](const Stack& array) {
    return Words{array.at<uint16_t>(0), array.flat().row_bytes() / 2};
  };
  stream.launch(clear_rows, {ceil_div(first.count, kBlockThreads)}, args, of_queries, words(first),
                words(second));
}

}  // namespace jagged::cuda
