// Stands in for the package's ptx.cuh, so that g++ can build the CUDA kernels and run them on the host.
//
// Each CUDA thread is a fiber. A warp runs as far as it can before the next gets a turn, which exposes a missing
// barrier that round-robin would hide; warps and lanes go in either order. Shared memory starts as NaN, and
// ends at a guard page. It shows nothing about memory ordering, approximate instructions or speed.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#define DEVICE inline
#define KERNEL(threads) extern "C" void
#define RESIDENT_KERNEL(threads) extern "C" void
#define GRID_CONSTANT

using std::exp, std::fabs, std::fma, std::fmax, std::log, std::max, std::min, std::rint, std::tanh;
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr size_t STACK_BYTES = 64 << 10, PAGE = 4096;
static bool progressed;
static jmp_buf scheduler;
static void (*entry)();

struct Barrier {
  int members = 0, arrived = 0, generation = 0;
};
struct Transactions {
  long pending = 0;
  bool announced = false;
  int phase = 0;
};
struct Warp {
  Barrier barrier;
  unsigned long long slots[2][32][4];
};
struct Thread {
  jmp_buf state;
  char* stack = nullptr;
  bool done = false;
};

struct Block {
  unsigned index;
  Barrier barrier;
  std::shared_ptr<Barrier> cluster_barrier;
  std::vector<Block*> cluster;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  std::map<size_t, Transactions> transactions;
  char *mapping, *shared;
  size_t mapped;

  Block(unsigned index, size_t bytes) : index(index), warps(blockDim.x / 32), threads(blockDim.x) {
    barrier.members = blockDim.x;
    for (Warp& warp : warps) warp.barrier.members = 32;
    bytes = (bytes + 15) / 16 * 16, mapped = (bytes + PAGE - 1) / PAGE * PAGE + PAGE;
    mapping = (char*)mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping + mapped - PAGE, PAGE, PROT_NONE);
    shared = (char*)memset(mapping + mapped - PAGE - bytes, 0xFF, bytes);
  }
  ~Block() { munmap(mapping, mapped); }
};

static Block* block;
static std::vector<char*> spare_stacks;

inline void yield() {
  if (!_setjmp(block->threads[threadIdx.x].state)) _longjmp(scheduler, 1);
}

inline void release_if_full(Barrier& barrier) {
  progressed = true;
  if (barrier.arrived > 0 && barrier.arrived == barrier.members) barrier.arrived = 0, barrier.generation++;
}

inline void arrive_and_wait(Barrier& barrier) {
  int generation = barrier.generation;
  barrier.arrived++;
  release_if_full(barrier);
  while (barrier.generation == generation) yield();
}

// Every lane offers a value, and gets a way to read any lane's.
template <class T>
auto offer(T value) {
  Warp& warp = block->warps[threadIdx.x / 32];
  auto slots = warp.slots[warp.barrier.generation & 1];
  memcpy(slots[threadIdx.x % 32], &value, sizeof value);
  arrive_and_wait(warp.barrier);
  return [slots](int lane) {
    T seen;
    memcpy(&seen, slots[lane], sizeof seen);
    return seen;
  };
}

inline void run_thread() {
  entry();
  block->threads[threadIdx.x].done = true;
  for (Barrier* barrier : {&block->barrier, &block->warps[threadIdx.x / 32].barrier, block->cluster_barrier.get()})
    barrier->members--, release_if_full(*barrier);
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(Thread& thread) {
  if (_setjmp(scheduler)) {
    if (thread.done) spare_stacks.push_back(thread.stack);
    return;
  }
  if (thread.stack != nullptr) _longjmp(thread.state, 1);
  if (spare_stacks.empty()) spare_stacks.push_back(new char[STACK_BYTES]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread.stack = spare_stacks.back(), .ss_size = STACK_BYTES};
  spare_stacks.pop_back();
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

inline bool run_block(bool reversed) {
  bool any = false;
  blockIdx.x = block->index;
  for (unsigned turn = 0; turn < blockDim.x; turn += 32) {
    do {
      progressed = false;
      for (unsigned lane = 0; lane < 32; lane++) {
        threadIdx.x = reversed ? blockDim.x - 1 - turn - lane : turn + lane;
        if (!block->threads[threadIdx.x].done) resume(block->threads[threadIdx.x]);
      }
      any |= progressed;
    } while (progressed);
  }
  return any;
}

inline void settle(Transactions& barrier) {
  progressed = true;
  if (barrier.announced && barrier.pending == 0) barrier.announced = false, barrier.phase++;
}

inline Transactions& transactions(Block* owner, void* barrier) {
  return owner->transactions[(char*)barrier - block->shared];
}

// At most `resident` blocks run at a time. Returns 1 if they deadlock.
inline int launch(unsigned blocks, unsigned threads, unsigned shared, unsigned cluster, unsigned resident,
                  bool reversed) {
  gridDim.x = blocks, blockDim.x = threads;
  std::deque<std::vector<std::unique_ptr<Block>>> running;
  for (unsigned started = 0; started < blocks || !running.empty();) {
    for (; started < blocks && (running.size() + 1) * cluster <= max(resident, cluster); started += cluster) {
      auto& members = running.emplace_back();
      auto barrier = std::make_shared<Barrier>(Barrier{int(cluster * threads)});
      for (unsigned rank = 0; rank < cluster; rank++)
        members.push_back(std::make_unique<Block>((reversed ? blocks - cluster - started : started) + rank, shared));
      for (auto& member : members) {
        member->cluster_barrier = barrier;
        for (auto& other : members) member->cluster.push_back(other.get());
      }
    }
    bool any = false;
    for (auto& members : running)
      for (auto& member : members) block = member.get(), any |= run_block(reversed);
    if (!any) return 1;
    std::erase_if(running, [](auto& members) { return members[0]->cluster_barrier->members == 0; });
  }
  return 0;
}

template <class Widen>
void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1, int per_word, Widen widen) {
  struct Fragments {
    unsigned a[4], b[2];
  };
  auto of = offer(Fragments{{a.x, a.y, a.z, a.w}, {b0, b1}});
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++)
    for (int q = 0; q < 4; q++) {
      Fragments row = of(lane / 4 * 4 + q), column = of((lane % 4 * 2 + i % 2) * 4 + q);
      for (int k = 0; k < 2 * per_word; k++)
        sums[i] += widen(row.a[k % 2 * 2 + i / 2] >> k / 2 * 16) * widen(column.b[k % 2] >> k / 2 * 16);
    }
}

template <class To, class From>
To cast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace shim

inline void __syncthreads() { shim::arrive_and_wait(shim::block->barrier); }
inline void __syncwarp() { shim::offer(0); }
inline void __threadfence() {}
template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return shim::offer(value)(lane);
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return shim::offer(value)(threadIdx.x % 32 ^ mask);
}
template <class T>
T __shfl_up_sync(unsigned, T value, unsigned by) {
  return shim::offer(value)(threadIdx.x % 32 - (threadIdx.x % 32 >= by ? by : 0));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  auto of = shim::offer(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= (unsigned)of(lane) << lane;
  return votes;
}
inline int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
template <class T>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}
inline unsigned atomicInc(unsigned* address, unsigned limit) {
  unsigned old = *address;
  *address = old >= limit ? 0 : old + 1;
  return old;
}

inline char* shared_memory() { return shim::block->shared; }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_tanh(float x) { return std::tanh(x); }
inline float float16_to_float(unsigned short bits) { return shim::cast<_Float16>(bits); }
inline unsigned short float_to_float16(float x) { return shim::cast<unsigned short>((_Float16)x); }
inline unsigned short float_to_bfloat16(float x) {
  unsigned bits = shim::cast<unsigned>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
template <class T>
T* advanced(T* address, long long bytes) {
  return (T*)((char*)address + bytes);
}
template <class T>
T* strided(T* base, int count, int stride) {
  return (T*)((char*)base + (long long)count * stride);
}
template <class T>
T pinned(T value) {
  return shim::offer(value)(threadIdx.x % 32);
}
inline void prefetch_to_l2(const void*) {}
template <class T>
T load_relaxed(const T* address) {
  asm volatile("" ::: "memory");
  return *address;
}
template <class T>
void store_relaxed(T* address, T value) {
  *address = value, shim::progressed = true;
}
inline void still_waiting() { shim::yield(); }

inline void mma_float16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  shim::mma(sums, a, b0, b1, 2, float16_to_float);
}
inline auto short_mma_float16 = mma_float16;
inline void mma_bfloat16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  shim::mma(sums, a, b0, b1, 2, [](unsigned bits) { return shim::cast<float>(bits << 16); });
}
inline void mma_tf32(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  shim::mma(sums, a, b0, b1, 1, [](unsigned bits) { return shim::cast<float>(bits & ~0x1FFFu); });
}

inline void sync_cluster() { shim::arrive_and_wait(*shim::block->cluster_barrier); }
inline void barrier_init(unsigned long long* barrier) { shim::transactions(shim::block, barrier) = {}; }
inline void barrier_expect(unsigned long long* barrier, int bytes) {
  shim::Transactions& state = shim::transactions(shim::block, barrier);
  state.pending += bytes, state.announced = true;
  shim::settle(state);
}
inline void barrier_wait(unsigned long long* barrier, int parity) {
  while ((shim::transactions(shim::block, barrier).phase & 1) == parity) shim::yield();
}
inline void store_to_block(int rank, uint4* to, unsigned long long* barrier, uint4 value) {
  shim::Block* receiver = shim::block->cluster.at(rank);
  *(uint4*)(receiver->shared + ((char*)to - shim::block->shared)) = value;
  shim::Transactions& state = shim::transactions(receiver, barrier);
  state.pending -= 16;
  shim::settle(state);
}
