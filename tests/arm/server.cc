// server LIBRARY
//
// Runs the calls that proxy.cc sends to its standard input, on two threads.
#include <list>

#include "../fuzz/surroundings.h"
#include "bindings/backends.h"
#include "runtime/borrowed_pool.h"
#include "wire.h"

int main(int, char** args) {
  using namespace jagged;
  const Backend& backend = *open_backend(args[1]);
  const arm::Wire wire{stdin, stdout};
  fuzz::Threads threads(2);
  while (fflush(stdout) == 0 && ungetc(getchar(), stdin) != EOF) {
    std::list<std::string> kept;
    const auto keep = [&]() -> std::string& { return kept.emplace_back(wire.receive()); };
    Call call{keep(), wire.receive_plain<int>(), {}, {}, {}};
    for (auto* arrays : {&call.inputs, &call.outputs}) {
      arrays->resize(wire.receive_plain<size_t>());
      for (Array& array : *arrays) array = wire.receive_plain<Array>(), array.data = keep().data();
    }
    call.params.resize(wire.receive_plain<size_t>());
    for (Param& own : call.params)
      own = wire.receive_plain<Param>(), own.name = keep(), own.text = keep();

    BorrowedPool pool(threads);
    const Status status = backend.run(call, {&pool, true});
    wire.send_plain(status.code);
    wire.send(status.message);
    for (const auto* arrays : {&call.inputs, &call.outputs}) {
      for (const Array& array : *arrays) wire.send(arm::memory_of(array));
    }
  }
}
