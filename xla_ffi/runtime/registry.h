// A back end's kernels by name. Each registers itself where it is defined.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/error.h"

namespace jagged {

template <class Kernel>
class Registry {
 public:
  static bool add(const char* name, Kernel kernel) { return table().emplace(name, kernel).second; }

  template <class... Args>
  static void call(std::string_view name, Args&... args) {
    const auto found = table().find(name);
    if (found == table().end()) {
      throw std::runtime_error("this build of jagged-ops has no kernel " + std::string(name));
    }
    try {
      found->second(args...);
    } catch (const UnmetExpectation& unmet) {
      throw InvalidArgument(std::string(name) + ": " + unmet.what());
    }
  }

  static std::vector<std::string> names() {
    std::vector<std::string> all;
    for (const auto& entry : table()) all.emplace_back(entry.first);
    return all;
  }

 private:
  static std::map<std::string_view, Kernel>& table() {
    static std::map<std::string_view, Kernel> kernels;
    return kernels;
  }
};

}  // namespace jagged
