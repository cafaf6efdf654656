// Kernels with one mistake each, which the emulator has to catch, and their correct twins.
// Usage: planted NAME wrong|right. Prints its counts and what it found, and exits with 1 if
// anything.
#include <cstdio>
#include <map>
#include <vector>

#include "runtime/cuda/kernel.cuh"
#include "runtime/cuda/ptx.cuh"

namespace jagged::cuda {
namespace {

constexpr int kSize = 128;

// Each gives out[i] = in[i] when it is right.

__global__ void read_before_write(const int* in, int* out, bool wrong) {
  __shared__ int values[kSize];
  values[kSize - 1 - threadIdx.x] = in[kSize - 1 - threadIdx.x];
  if (!wrong) __syncthreads();
  out[threadIdx.x] = values[threadIdx.x];
}

__global__ void write_before_read(const int* in, int* out, bool wrong) {
  __shared__ int values[kSize];
  values[kSize - 1 - threadIdx.x] = in[kSize - 1 - threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = __shfl_sync(kWholeWarp, values[threadIdx.x], lane_index());
  if (!wrong) __syncthreads();
  values[kSize - 1 - threadIdx.x] = -1;
}

__global__ void lockstep(const int* in, int* out, bool wrong) {
  __shared__ int values[kSize];
  values[threadIdx.x ^ 1] = in[threadIdx.x ^ 1];
  if (!wrong) __syncwarp();
  out[threadIdx.x] = values[threadIdx.x];
}

__global__ void stray_read(const int* in, int* out, bool wrong) {
  out[threadIdx.x] = in[threadIdx.x + wrong];
}

__global__ void stray_shared(const int* in, int* out, bool wrong) {
  __shared__ Uninitialized<int, kSize> values;
  out[threadIdx.x] = values[threadIdx.x + wrong] = in[threadIdx.x];
}

__global__ void stray_dynamic_shared(const int* in, int* out, bool wrong) {
  out[threadIdx.x] = dynamic_shared<int>()[threadIdx.x + wrong] = in[threadIdx.x];
}

__global__ void misaligned_load(const int* in, int* out, bool wrong) {
  const int first = threadIdx.x / 4 * 4 + (wrong && threadIdx.x == 1);
  out[threadIdx.x] = load<4>(in + first)[threadIdx.x - first];
}

__global__ void divergent_shuffle(const int* in, int* out, bool wrong) {
  out[threadIdx.x] = in[threadIdx.x];
  if (lane_index() < 16) __shfl_xor_sync(wrong ? kWholeWarp : 0xffffu, 0, 1);
}

__global__ void divergent_barrier(const int* in, int* out, bool wrong) {
  out[threadIdx.x] = in[threadIdx.x];
  if (!wrong || warp_index() > 0) __syncthreads();
}

__global__ void read_before_landing(const int* in, int* out, bool wrong) {
  int* own = dynamic_shared<int>() + threadIdx.x;
  copy_async<4>(own, in + threadIdx.x);
  commit_copies();
  wrong ? wait_for_copies<1>() : wait_for_copies();
  out[threadIdx.x] = *own;
}

__global__ void every_block_reads_all(const int* in, int* out, bool wrong) {
  if (wrong || warp_index() == static_cast<int>(blockIdx.x)) out[threadIdx.x] = in[threadIdx.x];
}

__global__ void one_bank(const int* in, int* out, bool wrong) {
  __shared__ uint4 packs[kWarpSize][8];
  uint32_t matrices[4];
  load_matrices<false>(matrices, &packs[lane_index()][wrong ? 0 : lane_index() % 8]);
  out[threadIdx.x] = in[threadIdx.x];
}

__global__ void copy(const int* in, int* out, bool) { out[threadIdx.x] = in[threadIdx.x]; }

void launch(const std::string& name, bool wrong, const int* in, int* out) {
  std::vector<char> scratch(4096);
  Stream stream({.scratch = scratch.data(), .scratch_bytes = std::ssize(scratch)});
  if (name == "stray_scratch") {
    int* first = stream.scratch<int>(kSize - wrong);
    stream.scratch<int>(kSize);
    stream.launch(copy, {1, kSize}, in, first, false);
    return stream.launch(copy, {1, kSize}, first, out, false);
  }
  if (name == "large_block") return stream.launch(copy, {1, wrong ? 2048 : kSize}, in, out, false);
  if (name == "tall_grid") {
    stream.begin_elements({{wrong ? 65536u : 2u, 1}}, 0);
    return stream.launch(copy, {1, kSize}, in, out, false);
  }
  if (name == "much_shared") {
    return stream.launch(copy, {1, kSize, kMaxSharedBytes + wrong}, in, out, false);
  }
  if (name == "every_block_reads_all") {
    return stream.launch(every_block_reads_all, {kSize / kWarpSize, kSize}, in, out, wrong);
  }
  if (name == "many_launches") {
    for (int i = 0; i < 2 + wrong; ++i) stream.launch(copy, {1, kSize}, in, out, false);
    return;
  }
  if (name == "empty_grid") {
    void* args[] = {&in, &out, &wrong};
    return check_cuda(cudaLaunchKernel(copy, !wrong, kSize, args, 0, nullptr), "launch");
  }
#define ENTRY(kernel) \
  {                   \
    #kernel, kernel   \
  }
  const std::map<std::string, decltype(&copy)> kernels = {
      ENTRY(read_before_write),   ENTRY(write_before_read), ENTRY(lockstep),
      ENTRY(stray_read),          ENTRY(stray_shared),      ENTRY(stray_dynamic_shared),
      ENTRY(misaligned_load),     ENTRY(divergent_shuffle), ENTRY(divergent_barrier),
      ENTRY(read_before_landing), ENTRY(one_bank)};
  stream.launch(kernels.at(name), {1, kSize, kSize * sizeof(int)}, in, out, wrong);
}

}  // namespace
}  // namespace jagged::cuda

int main(int, char** args) {
  std::vector<int> in(jagged::cuda::kSize), out(in.size());
  for (size_t i = 0; i < in.size(); ++i) in[i] = i + 1;
  emulator::start_counting();
  const jagged::Status status = jagged::status_of([&] {
    jagged::cuda::launch(args[1], args[2] == std::string("wrong"), in.data(), out.data());
    if (out != in) throw std::runtime_error("wrong result");
  });
  const auto [launches, sectors, shared_packs, bank_conflicts] = emulator::stop_counting();
  printf("%lld %lld %lld %lld\n", launches, sectors, shared_packs, bank_conflicts);
  fputs(status.message.c_str(), stderr);
  return !status.ok();
}
