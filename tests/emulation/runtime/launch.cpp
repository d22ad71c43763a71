// The runtime's entry point, which turns every way that a kernel can fail into
// a message.
#include <elf.h>
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "machine.h"

namespace emulation {

Launch launch;

namespace {

u64 image_bytes; // to the end of the kernel's code
pid_t host_thread;
sigjmp_buf failed;
std::string message;

// Returns the size of the kernel's static shared memory.
u32 read_image() {
  const auto *header = static_cast<const Elf64_Ehdr *>(launch.entry->image);
  const auto *segments =
      reinterpret_cast<const Elf64_Phdr *>(u64(header) + header->e_phoff);
  u32 static_bytes = 0;
  for (const Elf64_Phdr *at = segments; at < segments + header->e_phnum; ++at) {
    if (at->p_type == PT_TLS)
      static_bytes = at->p_memsz;
    if (at->p_type == PT_LOAD && at->p_flags & PF_X)
      image_bytes = at->p_vaddr + at->p_memsz;
  }
  return static_bytes;
}

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM};
struct sigaction old_actions[NSIG];

void on_signal(int number, siginfo_t *info, void *) {
  if (gettid() != host_thread) { // not ours: the instruction runs again under
                                 // the old handler
    sigaction(number, &old_actions[number], nullptr);
  } else if (number == SIGVTALRM) {
    fail("timeout, in a loop that neither waits nor yields");
  } else if (number == SIGSEGV || number == SIGBUS) {
    fail("illegal access to address %p", info->si_addr);
  } else {
    fail("%s",
         number == SIGFPE ? "integer division by zero" : "illegal instruction");
  }
}

std::string format_list(const char *pattern, va_list values) {
  char text[512];
  vsnprintf(text, sizeof(text), pattern, values);
  return text;
}

} // namespace

// Offsets in the kernel's library, which Python turns into source lines.
std::string trace() {
  void *frames[64];
  std::string text;
  for (int i = 0, count = backtrace(frames, 64); i < count; ++i) {
    const u64 offset = u64(frames[i]) - u64(launch.entry->image);
    if (offset < image_bytes)
      text += format(" @%llx", offset - 1);
  }
  return text;
}

void end_launch(const std::string &why) {
  message = why;
  siglongjmp(failed, 1);
}

std::string format(const char *pattern, ...) {
  va_list values;
  va_start(values, pattern);
  const std::string text = format_list(pattern, values);
  va_end(values);
  return text;
}

void fail(const char *pattern, ...) {
  va_list values;
  va_start(values, pattern);
  std::string text = format_list(pattern, values);
  va_end(values);
  if (block)
    text += format("\nin block %u", block->index);
  if (self)
    text += format(", thread %u", self->index) + trace();
  end_launch(text);
}

// -fsanitize=alignment calls it.
extern "C" void __ubsan_handle_type_mismatch_v1(const void *, const void *at) {
  fail("misaligned address %p", at);
}

// Returns null, or what went wrong.
extern "C" [[gnu::visibility("default")]] const char *
emulation_launch(const Launch *given) {
  launch = *given, host_thread = gettid();
  struct sigaction action = {};
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO;
  for (int number : kSignals)
    sigaction(number, &action, &old_actions[number]);
  // The queue has its own deadline. This later one is for a thread that never
  // returns to it.
  sigevent alarm = {.sigev_signo = SIGVTALRM, .sigev_notify = SIGEV_THREAD_ID};
  alarm._sigev_un._tid = host_thread;
  const u64 limit_ns = launch.timeout_s * 1.25e9 + 1e8;
  const itimerspec limit = {
      {}, {time_t(limit_ns / 1000000000), long(limit_ns % 1000000000)}};
  timer_t timer;
  timer_create(CLOCK_THREAD_CPUTIME_ID, &alarm, &timer);
  timer_settime(timer, 0, &limit, nullptr);

  message.clear();
  if (!sigsetjmp(failed, 1))
    run_grid((read_image() + 15) / 16 * 16);

  timer_delete(timer);
  for (int number : kSignals)
    sigaction(number, &old_actions[number], nullptr);
  clear_grid();
  return message.empty() ? nullptr : message.c_str();
}

} // namespace emulation
