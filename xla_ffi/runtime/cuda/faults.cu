// The only file that may allocate or wait: once for each device, and to raise a fault.
#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/status.cuh"
#include "runtime/error.h"

namespace jagged::cuda {

__device__ FaultRace device_fault_race;

namespace {

struct Record {
  std::atomic<FaultLog*> log{nullptr};
  FaultLog* log_on_device = nullptr;
  FaultRace* race = nullptr;
  std::map<cudaStream_t, cudaEvent_t> last_calls;  // An event outlives its stream.
};

constexpr int kMaxDevices = 128;
Record records[kMaxDevices];
std::atomic<unsigned long long> calls{0};

std::mutex mutex;
std::map<std::string, int, std::less<>> subject_numbers;
std::vector<std::string_view> subjects;

// Lets this thread allocate while a graph is being captured, as the first call may have to.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

int current_device() {
  int device;
  check_cuda(cudaGetDevice(&device), "find the current device");
  if (device >= kMaxDevices) throw std::runtime_error("jagged-ops: too many GPUs");
  return device;
}

void set_up(Record& record) {
  const std::lock_guard lock(mutex);
  if (record.log) return;
  const RelaxedCapture relaxed;
  void *race, *log, *log_on_device;
  check_cuda(cudaGetSymbolAddress(&race, device_fault_race), "load its kernels");
  check_cuda(cudaHostAlloc(&log, sizeof(FaultLog), cudaHostAllocMapped), "pin the fault log");
  check_cuda(cudaHostGetDevicePointer(&log_on_device, log, 0), "map the fault log");
  record.race = static_cast<FaultRace*>(race);
  record.log_on_device = static_cast<FaultLog*>(log_on_device);
  record.log = new (log) FaultLog{};
}

void take_fault(Record& record, cudaStream_t stream) {
  FaultLog& log = *record.log;
  std::unique_lock lock(mutex);
  if (!log.is_set) return;
  const FaultLog::Entry first =
      *std::max_element(log.entries, log.entries + FaultLog::kEntries,
                        [](const auto& a, const auto& b) { return a.priority < b.priority; });
  std::string message = describe(subjects.at(first.subject), first.fault);
  if (first.batch_element >= 0) {
    message += " (batch element " + std::to_string(first.batch_element) + ")";
  }
  new (&log) FaultLog{};
  lock.unlock();
  check_cuda(cudaMemsetAsync(record.race, 0, sizeof(FaultRace), stream), "clear a fault");
  check_cuda(cudaStreamSynchronize(stream), "clear a fault");
  if (first.priority != 0) throw InvalidArgument(message);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream, &capture), "query a stream");
  return capture != cudaStreamCaptureStatusNone;
}

// Leaves the device selected.
void wait_and_raise(int device) {
  const RelaxedCapture relaxed;
  check_cuda(cudaSetDevice(device), "select a device");
  std::unique_lock lock(mutex);
  const auto last_calls = records[device].last_calls;
  lock.unlock();
  for (const auto& [stream, event] : last_calls) {
    check_cuda(cudaEventSynchronize(event), "run a kernel");
  }
  check_cuda(cudaStreamSynchronize(nullptr), "run a kernel");
  take_fault(records[device], nullptr);
}

}  // namespace

Faults faults_of_new_call() {
  Record& record = records[current_device()];
  if (!record.log) set_up(record);
  return {record.race, record.log_on_device, ++calls};
}

int intern_subject(std::string_view subject) {
  const std::lock_guard lock(mutex);
  auto found = subject_numbers.find(subject);
  if (found == subject_numbers.end()) {
    found = subject_numbers.emplace(subject, static_cast<int>(subjects.size())).first;
    subjects.push_back(found->first);
  }
  return found->second;
}

void raise_recorded_fault(cudaStream_t stream, bool wait) {
  Record& record = records[current_device()];
  if (!record.log || !(wait || record.log.load()->is_set)) return;
  if (is_capturing(stream)) return;
  // The kernel that set the log may still be running, and find an earlier position.
  const RelaxedCapture relaxed;
  check_cuda(cudaStreamSynchronize(stream), "run a kernel");
  take_fault(record, stream);
}

void note_call(cudaStream_t stream) {
  if (!stream || is_capturing(stream)) return;
  const std::lock_guard lock(mutex);
  cudaEvent_t& event = records[current_device()].last_calls[stream];
  if (!event) check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
  check_cuda(cudaEventRecord(event, stream), "record an event");
}

// On a thread of its own: selecting the caller's device again could create a context there.
void wait_and_raise_on_all_devices() {
  for (const int device : devices_in_use()) {
    std::async(std::launch::async, wait_and_raise, device).get();
  }
}

std::vector<int> devices_in_use() {
  std::vector<int> devices;
  for (int device = 0; device < kMaxDevices; ++device) {
    if (records[device].log) devices.push_back(device);
  }
  return devices;
}

}  // namespace jagged::cuda
