// Switches between stacks. `swapcontext` would make a system call each time.
#pragma once

#include <cstdint>

// Saves this stack in `*from` and resumes the one in `to`.
extern "C" void switch_fiber(void** from, void* to);

#if defined(__x86_64__)
inline constexpr int kSavedWords = 8, kEntryWord = 6;
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");
#elif defined(__aarch64__)
inline constexpr int kSavedWords = 20, kEntryWord = 11;
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x2, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  mov x30, #0
  ret x2
  .popsection
)");
#endif

// A stack that starts in `entry`, which must never return. `top` is aligned to 16 bytes.
inline void* new_fiber(char* top, void (*entry)()) {
  auto* words = reinterpret_cast<uintptr_t*>(top) - kSavedWords;
  for (int i = 0; i < kSavedWords; ++i) words[i] = 0;
  words[kEntryWord] = reinterpret_cast<uintptr_t>(entry);
  return words;
}
