// fuzz LIBRARY CORPUS small|large FIRST LAST
//
// Makes cases FIRST:LAST from the corpus's calls, and runs each twice: on one thread and on
// several, with other bytes in all the memory that the kernel did not get from its caller. A stray
// read, an unwritten element or a dependence on threads then shows as a difference. A case follows
// from its number alone.
#include <malloc.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstdio>
#include <list>

#include "bindings/backends.h"
#include "mutate.h"
#include "runtime/borrowed_pool.h"
#include "surroundings.h"

namespace jagged::fuzz {
namespace {

struct Outcome {
  Status status;
  std::vector<std::string> results;
};

int64_t current_number;

// This runs in a signal handler, perhaps while a sanitizer holds its locks.
void name_the_case(int) {
  char line[100];
  const int size =
      snprintf(line, sizeof line, "in case %ld; run it alone to see it\n", current_number);
  [[maybe_unused]] const auto written = write(STDERR_FILENO, line, size);
  syscall(SYS_exit_group, 1);
}

void require(bool condition, const std::string& problem) {
  if (condition) return;
  fprintf(stderr, "%s\n", problem.c_str());
  name_the_case(0);
}

Outcome run(const Backend& backend, const Sample& sample, Pool& pool, bool is_second) {
  const int fill = is_second ? 0xee : 0x11;
  std::list<Buffer> inputs, outputs;
  const auto place = [&](const Operand& operand, std::list<Buffer>& buffers) {
    char* data = buffers.emplace_back(operand.bytes(), fill, is_second).data();
    std::ranges::copy(operand.data, data);
    return Array::packed(data, operand.dtype, operand.shape);
  };
  Call call{sample.kernel, 0, {}, {}, {}};
  for (const Operand& input : sample.inputs) call.inputs.push_back(place(input, inputs));
  for (const Operand& output : sample.outputs) call.outputs.push_back(place(output, outputs));
  for (const Setting& s : sample.settings) {
    call.params.push_back({s.name, s.kind, s.integer, s.real, s.text});
  }

  const auto* device = dynamic_cast<const DeviceBackend*>(&backend);
  const Buffer scratch(device ? device->scratch_bytes(call) : 0, fill, false);
  const Host host{&pool, false, nullptr, scratch.data(), std::ssize(scratch.view())};
  mallopt(M_PERTURB, fill);
  Outcome outcome{backend.run(call, host), {}};
  mallopt(M_PERTURB, 0);
  // A GPU writes its results even when the data is bad.
  if (outcome.status.ok()) {
    for (const Buffer& output : outputs) outcome.results.emplace_back(output.view());
  }
  if (device) {
    const Status recorded = device->check_errors();
    if (outcome.status.ok()) outcome.status = recorded;
  }
  auto original = sample.inputs.begin();
  for (const Buffer& input : inputs) require(input.view() == original++->data, "an input changed");
  require(outcome.status.code != Status::kInternal, outcome.status.message);
  return outcome;
}

void compare(const Outcome& one, const Outcome& other) {
  require(one.status.message == other.status.message,
          "the errors differ: '" + one.status.message + "', '" + other.status.message + "'");
  for (size_t i = 0; i < one.results.size(); ++i) {
    if (one.results[i] == other.results[i]) continue;
    const auto at = std::ranges::mismatch(one.results[i], other.results[i]).in1;
    require(false, "result " + std::to_string(i) + " differs at byte " +
                       std::to_string(at - one.results[i].begin()));
  }
}

void fuzz(const Backend& backend, const std::vector<Sample>& samples, bool large, int64_t first,
          int64_t last) {
  // Small calls are quick, and large ones reach the threads.
  std::vector<double> weights;
  for (const Sample& sample : samples) {
    weights.push_back(large ? sample.bytes() : 1.0 / (sample.bytes() + 2048));
  }
  std::discrete_distribution<size_t> choose(weights.begin(), weights.end());
  Threads lenders[] = {Threads(2), Threads(3), Threads(7)};
  int64_t accepted = 0;
  for (current_number = first; current_number < last; ++current_number) {
    std::mt19937_64 random(current_number);
    Sample sample = samples[choose(random)];
    Mutator(random()).mutate(sample);
    if (last == first + 1) fprintf(stderr, "%s\n", sample.describe().c_str());
    SerialPool serial;
    BorrowedPool threads(lenders[random() % std::size(lenders)]);
    const Outcome alone = run(backend, sample, serial, false);
    compare(alone, run(backend, sample, threads, true));
    accepted += alone.status.ok();
  }
  printf("%ld accepted %ld refused\n", accepted, last - first - accepted);
}

}  // namespace
}  // namespace jagged::fuzz

int main(int count, char** args) {
  using namespace jagged::fuzz;
  require(count == 6, "usage: fuzz LIBRARY CORPUS small|large FIRST LAST");
  for (const int fatal : {SIGABRT, SIGSEGV, SIGBUS, SIGFPE}) std::signal(fatal, name_the_case);
  fuzz(*jagged::open_backend(args[1]), read_samples(args[2]), args[3] == std::string_view("large"),
       std::stoll(args[4]), std::stoll(args[5]));
}
