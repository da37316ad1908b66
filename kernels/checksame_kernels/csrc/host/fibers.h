// Fibers: stacks that one operating-system thread switches between.
#pragma once
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__ELF__) && !defined(PORTABLE_FIBERS)

// A kernel switches at every shuffle and mma, and swapcontext costs a system call each time.
extern "C" void switch_stack(void** save, void* resume) __attribute__((visibility("hidden")));
asm(R"(
  .pushsection .text
  .hidden switch_stack
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

class Fiber {
  void* stack_pointer;

 public:
  // `entry` must never return.
  void start(char* stack, size_t bytes, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;  // where a caller's return address would lie
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer = top - 8;  // below six saved registers
  }

  void switch_to(Fiber& next) { switch_stack(&stack_pointer, next.stack_pointer); }
};

#else
#include <ucontext.h>

class Fiber {
  ucontext_t context;

 public:
  void start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};

#endif
