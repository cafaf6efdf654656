// What the fuzzer lends a kernel: memory that shows a stray access, and threads.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

namespace jagged::fuzz {

// A sanitizer watches both ends of an allocation. Without one, an array lies against a page that
// cannot be touched: before it in one run, and after it in the next.
class Buffer {
 public:
  Buffer(size_t bytes, int fill, [[maybe_unused]] bool at_end) : bytes_(bytes) {
    if (bytes == 0) return;  // The frameworks pass null for these.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    data_ = new char[bytes];
#else
    const size_t page = getpagesize(), usable = (bytes + page - 1) / page * page;
    mapping_size_ = usable + 2 * page;
    mapping_ = mmap(nullptr, mapping_size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* const first = static_cast<char*>(mapping_) + page;
    if (mapping_ == MAP_FAILED || mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    data_ = at_end ? first + usable - bytes : first;
#endif
    memset(data_, fill, bytes);
  }

  ~Buffer() {
    if (mapping_) {
      munmap(mapping_, mapping_size_);
    } else {
      delete[] data_;
    }
  }

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  char* data() const { return data_; }
  std::string_view view() const { return {data_, bytes_}; }

 private:
  char* data_ = nullptr;
  void* mapping_ = nullptr;
  size_t bytes_, mapping_size_ = 0;
};

// Has the interface of XLA's thread pool.
class Threads {
 public:
  explicit Threads(int count) {
    for (int i = 0; i < count; ++i) threads_.emplace_back([this](std::stop_token s) { serve(s); });
  }

  int num_threads() const { return static_cast<int>(threads_.size()); }

  void Schedule(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    ready_.notify_one();
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (ready_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any ready_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::jthread> threads_;
};

}  // namespace jagged::fuzz
