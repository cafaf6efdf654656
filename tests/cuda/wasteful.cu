// What the checks in test_build.py have to notice.

// A block of 1024 threads has 64 registers for each.
__global__ void __launch_bounds__(1024) spills(volatile float* data) {
  float held[128];
#pragma unroll
  for (int i = 0; i < 128; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 128; ++i) data[i] = held[127 - i];
}

void waits(void** data) {
  cudaMalloc(data, 4);
  cudaMemcpyAsync(data, *data, 4, cudaMemcpyDeviceToHost);
  cudaDeviceSynchronize();
}

__global__ void many_registers(volatile float* data) {
  float held[96];
#pragma unroll
  for (int i = 0; i < 96; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 96; ++i) data[i] = held[95 - i];
}

__global__ void slow_loop(uint4* data, long long count, long long width, bool is_shared) {
  __shared__ uint4 near[64];
  near[threadIdx.x] = data[0];
  const uint4* from = is_shared ? near : data;
  for (long long i = 0; i < count; ++i) data[i] = from[i / width];
}
