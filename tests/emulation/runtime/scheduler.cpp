// Runs a grid. Each thread is a fiber. Warps and the landings of asynchronous
// copies share one queue in simulated time, with delays that span orders of
// magnitude, so that any of them can fall far behind the others.
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <ctime>
#include <map>

#include "machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

Grid grid;
Thread *self;
Block *block;

namespace {

constexpr u64 kStackBytes = 128 << 10;
constexpr u64 kWindowBytes = 256
                             << 10; // all that a wgmma descriptor can address
constexpr u32 kMostParameterBytes = 4096;
constexpr u32 kIdleRounds =
    64; // of failed waits, with nothing else to do, that are a deadlock

struct Fiber : Thread {
  void *start[5];
};

struct Event {
  Block *block;
  Warp *warp;
  std::function<void()> run;
};

alignas(128) u8 parameter[kMostParameterBytes];
u64 random_state, time, polls, progress;
u32 next_block;
bool awaited_previous;
std::multimap<u64, Event> queue;
std::list<Cluster> clusters;
std::vector<Fiber *> spare_fibers;
std::vector<u8 *> spare_windows;
void *scheduler[5];
std::string *wanted_trace;

// Fibers

[[noreturn, gnu::noipa]] void jump(void **to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(void **to, void **from) {
  if (!__builtin_setjmp(from))
    jump(to);
}

void exit_thread();

// makecontext costs system calls, so a fiber is made once and starts again from
// `start`.
void fiber_main() {
  if (!__builtin_setjmp(static_cast<Fiber *>(self)->start))
    jump(scheduler);
  launch.entry->run(parameter);
  exit_thread();
  jump(scheduler);
}

u8 *map_memory(u64 bytes) {
  void *at = mmap(0, bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (at == MAP_FAILED)
    fail("the host has no memory for so many threads");
  madvise(at, bytes, MADV_NOHUGEPAGE);
  return static_cast<u8 *>(at);
}

[[gnu::noipa]] void make_fiber(u8 *stack, u64 bytes) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, bytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  self = spare_fibers.emplace_back(new Fiber{});
  if (!__builtin_setjmp(scheduler))
    setcontext(&context);
  self = nullptr;
}

Thread *new_thread(Warp &warp, u32 index) {
  if (spare_fibers.empty()) {
    u8 *stacks = map_memory(32 * kStackBytes);
    // Their tops are staggered, or they would all share a few sets of the
    // host's cache.
    for (u32 i = 0; i < 32; ++i)
      make_fiber(stacks + i * kStackBytes, kStackBytes - i * 1152);
  }
  Fiber *fiber = spare_fibers.back();
  spare_fibers.pop_back();
  static_cast<Thread &>(*fiber) = {
      .warp = &warp, .index = index, .doing = "nothing yet"};
  memcpy(fiber->context, fiber->start, sizeof(fiber->start));
  return fiber;
}

void enter(Block &next) { block = &next, blockIdx.x = next.index; }

void resume(Thread &thread) {
  self = &thread, threadIdx.x = thread.index;
  switch_to(thread.context, scheduler);
  self = nullptr;
}

// Reports

// A line for each run of threads that wait for the same thing in the same
// place.
std::string who_waits() {
  std::string text, last;
  u32 lines = 0, first = 0;
  for (Cluster &cluster : clusters) {
    for (Block &each : cluster.blocks) {
      enter(each);
      for (u32 t = 0; t <= launch.threads && lines < 24; ++t) {
        std::string state;
        if (t < launch.threads && each.warps[t / 32].live >> t % 32 & 1) {
          Thread &thread = *each.warps[t / 32].lanes[t % 32];
          state = thread.doing;
          if (thread.awaited)
            state += describe_barrier(thread.awaited);
          wanted_trace = &state;
          if (&thread != self && strcmp(thread.doing, "nothing yet"))
            resume(thread);
          wanted_trace = nullptr;
        }
        if (state == last)
          continue;
        if (!last.empty()) {
          text += format("\nblock %u, threads %u-%u wait in ", each.index,
                         first, t - 1) +
                  last;
          ++lines;
        }
        last = state, first = t;
      }
    }
  }
  return text;
}

// Blocks

void start_block(Block &fresh, Cluster &cluster, u32 rank) {
  if (spare_windows.empty()) {
    spare_windows.push_back(map_memory(2 * kWindowBytes));
    mprotect(spare_windows.back() + kWindowBytes, kWindowBytes, PROT_NONE);
  }
  const u32 warps = (launch.threads + 31) / 32;
  fresh = {&cluster, next_block++, rank, warps, spare_windows.back()};
  spare_windows.pop_back();
  memset(fresh.memory, kPoison, grid.shared_end + 4096);
  fresh.warps.resize(warps);
  cluster.live_warps += warps;
  const u32 slowness = random_below(3);
  for (u32 t = 0; t < launch.threads; ++t) {
    Warp &warp = fresh.warps[t / 32];
    warp.block = &fresh;
    warp.lanes[t % 32] = new_thread(warp, t);
    warp.live |= 1u << t % 32;
  }
  for (Warp &warp : fresh.warps) {
    warp.slowness = slowness + random_below(random_below(2) ? 2 : 7);
    wake(warp, warp.live);
  }
}

void start_cluster() {
  Cluster &cluster = clusters.emplace_back();
  cluster.blocks.resize(launch.entry->cluster);
  for (u32 rank = 0; Block &fresh : cluster.blocks)
    start_block(fresh, cluster, rank++);
}

void recycle(Cluster &cluster) {
  for (Block &done : cluster.blocks) {
    if (done.memory)
      spare_windows.push_back(done.memory);
    for (Warp &warp : done.warps) {
      for (Thread *thread : warp.lanes) {
        if (thread)
          spare_fibers.push_back(static_cast<Fiber *>(thread));
      }
    }
  }
  clusters.remove_if([&](const Cluster &each) { return &each == &cluster; });
}

void check_block_exit() {
  for (u32 at = 0; at < kReservedBytes + 4096; ++at) {
    const u32 address =
        at < kReservedBytes ? at : grid.shared_end + at - kReservedBytes;
    if (block->memory[address] != kPoison) {
      fail("the block wrote outside its shared memory, at byte %d of %u",
           address - kReservedBytes, grid.shared_end - kReservedBytes);
    }
  }
  for (u32 w = 0; w < block->warps.size(); ++w) {
    if (block->warps[w].products_hash !=
        block->warps[w / 4 * 4].products_hash) {
      fail("warps %u and %u of one warp group issued different products",
           w / 4 * 4, w);
    }
  }
  check_registers(*block);
}

void exit_thread() {
  Warp &warp = *self->warp;
  if (!self->stores.empty())
    fail("exit before await_stores_read has covered every store");
  if (!warp.products.empty())
    fail("exit before await_products has covered every product");
  note_progress();
  warp.live &= ~(1u << self->index % 32);
  warp.ready &= warp.live;
  wake(warp, warp.meeting);
  if (warp.live)
    return;
  --block->cluster->live_warps;
  if (!--block->live_warps)
    check_block_exit();
  release_barriers(*block);
}

// The queue

void enqueue(u64 delay, Event event) {
  ++event.block->cluster->events;
  queue.emplace(time + 1 + delay, std::move(event));
}

// Each ready lane runs until it waits or yields, in an order that changes from
// turn to turn.
void run_warp(Warp &warp) {
  const u32 lanes = warp.ready, order = random_below(32);
  for (u32 i = 0; i < 32; ++i) {
    const u32 lane = i ^ order;
    if (!(lanes >> lane & 1))
      continue;
    warp.ready &= ~(1u << lane);
    resume(*warp.lanes[lane]);
  }
  if (warp.fenced_shared)
    memcpy(async_view(block->rank << kRankShift), block->memory,
           grid.shared_end);
  warp.queued = warp.fenced_shared = false;
  wake(warp, warp.ready);
}

// A wait for an mbarrier may give up, and its thread may then have something
// else to do.
void interrupt_waits() {
  for (Cluster &cluster : clusters) {
    for (Block &each : cluster.blocks) {
      for (Warp &warp : each.warps) {
        for (u32 lane = 0; lane < 32; ++lane) {
          if (warp.live >> lane & 1 && warp.lanes[lane]->awaited)
            wake(warp, 1u << lane);
        }
      }
    }
  }
}

void run_queue() {
  const u64 deadline = now_ns() + u64(launch.timeout_s * 1e9);
  for (u64 turn = 1, idle = 0, seen = 0; !clusters.empty(); ++turn) {
    if (queue.empty()) {
      idle = seen == progress ? idle + 1 : 0, seen = progress;
      if (idle > kIdleRounds)
        end_launch("deadlock" + who_waits());
      interrupt_waits();
      continue;
    }
    if (turn % 256 == 0 && now_ns() > deadline)
      end_launch("timeout" + who_waits());
    if (polls >
        16384) { // the spin may be for another process, which needs the core
      polls = 0;
      usleep(100);
      interrupt_waits();
    }
    const auto next = queue.extract(queue.begin());
    const Event &event = next.mapped();
    time = next.key();
    enter(*event.block);
    event.warp ? run_warp(*event.warp) : event.run();
    Cluster &cluster = *event.block->cluster;
    if (--cluster.events || cluster.live_warps)
      continue;
    block = nullptr;
    recycle(cluster);
    if (next_block < launch.blocks)
      start_cluster();
  }
}

} // namespace

void run_grid(u32 static_bytes) {
  const u32 cluster = launch.entry->cluster;
  const u32 shared_bytes = static_bytes + launch.shared_bytes;
  if (launch.parameter_bytes != launch.entry->parameter_bytes) {
    fail("the parameter has %u bytes in ctypes and %u in the kernel",
         launch.parameter_bytes, launch.entry->parameter_bytes);
  }
  if (launch.parameter_bytes > kMostParameterBytes)
    fail("a parameter has 4096 bytes at most");
  if (launch.threads < 1 || launch.threads > 1024)
    fail("a block of %u threads", launch.threads);
  if (launch.blocks % cluster) {
    fail("a grid of %u blocks is no multiple of the cluster's %u",
         launch.blocks, cluster);
  }
  if (shared_bytes > kMostSharedBytes) {
    fail("%u bytes of shared memory; a block has %u at most", shared_bytes,
         kMostSharedBytes);
  }
  memcpy(parameter, launch.parameter, launch.parameter_bytes);
  grid = {kReservedBytes + static_bytes, kReservedBytes + shared_bytes};
  gridDim = {launch.blocks, 1, 1}, blockDim = {launch.threads, 1, 1};
  random_state = launch.seed, time = polls = next_block = 0,
  awaited_previous = false;

  const u32 by_memory = (kMostSharedBytes + kReservedBytes) / grid.shared_end;
  const u32 by_threads = 64 / ((launch.threads + 31) / 32);
  const u32 resident =
      launch.sms * std::min(std::min(by_memory, by_threads), 32u);
  do {
    start_cluster();
  } while (next_block < launch.blocks && next_block + cluster <= resident);
  run_queue();
  finish_stores();
  if (launch.early && !awaited_previous)
    fail("an early launch never awaited the previous kernel");
}

void clear_grid() {
  self = nullptr, block = nullptr, wanted_trace = nullptr;
  queue.clear();
  while (!clusters.empty())
    recycle(clusters.front());
}

u32 random_below(u32 limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * limit >> 32;
}

void suspend(const char *doing) {
  self->doing = doing;
  switch_to(scheduler, self->context);
  if (wanted_trace) {
    *wanted_trace += trace();
    jump(scheduler);
  }
}

void wake(Warp &warp, u32 lanes) {
  warp.ready |= lanes;
  if (!warp.ready || warp.queued)
    return;
  warp.queued = true;
  const u32 bits = warp.slowness + random_below(random_below(16) ? 4 : 12);
  enqueue(random_below(1 << bits), {warp.block, &warp});
}

void later(std::function<void()> event) {
  enqueue(random_below(16 << random_below(12)),
          {block, nullptr, std::move(event)});
}

void note_progress() { ++progress, polls = 0; }

void yield() {
  note_progress();
  wake(*self->warp, 1u << self->index % 32);
  suspend("a yield");
}

void poll() {
  ++polls;
  wake(*self->warp, 1u << self->index % 32);
  suspend("a spin on memory");
}

u64 now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void await_previous_kernel() { awaited_previous = true; }

} // namespace emulation
