// Runs CUDA's threads on the host, for ptx.cuh here. It is built once, and linked into each library of kernels.
//
// Each thread is a fiber. A warp runs as far as it can before the next gets a turn, which exposes a missing
// barrier that round-robin would hide; warps and lanes go in either order. Shared memory starts as NaN, and
// ends at a guard page. It shows nothing about memory ordering, approximate instructions or speed.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "fibers.h"

namespace shim {

constexpr size_t STACK_BYTES = 64 << 10, PAGE = 4096;
bool progressed;
char* shared;
Index threadIdx, blockIdx, blockDim, gridDim;
static jmp_buf scheduler;
void (*entry)();

struct Barrier {
  int members = 0, arrived = 0, generation = 0;
};
struct Transactions {
  long pending = 0;
  int threads = 1, arrived = 0;
  int phase = 0;
};
struct Warp {
  Barrier barrier;
  Slot slots[2][32];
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

void yield() {
  if (!_setjmp(block->threads[threadIdx.x].state)) _longjmp(scheduler, 1);
}

static void release_if_full(Barrier& barrier) {
  progressed = true;
  if (barrier.arrived > 0 && barrier.arrived == barrier.members) barrier.arrived = 0, barrier.generation++;
}

static void arrive_and_wait(Barrier& barrier) {
  int generation = barrier.generation;
  barrier.arrived++;
  release_if_full(barrier);
  while (barrier.generation == generation) yield();
}

const Slot* exchange(Slot own) {
  Warp& warp = block->warps[threadIdx.x / 32];
  Slot* slots = warp.slots[warp.barrier.generation & 1];
  slots[threadIdx.x % 32] = own;
  arrive_and_wait(warp.barrier);
  return slots;
}

static void run_thread() {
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

static bool run_block(bool reversed) {
  bool any = false;
  blockIdx.x = block->index, shared = block->shared;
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

static void settle(Transactions& barrier) {
  progressed = true;
  if (barrier.arrived == barrier.threads && barrier.pending == 0) barrier.arrived = 0, barrier.phase++;
}

static Transactions& transactions(Block* owner, void* barrier) {
  return owner->transactions[(char*)barrier - block->shared];
}

int launch(unsigned blocks, unsigned threads, unsigned bytes, unsigned cluster, unsigned resident, bool reversed) {
  gridDim.x = blocks, blockDim.x = threads;
  std::deque<std::vector<std::unique_ptr<Block>>> running;
  for (unsigned started = 0; started < blocks || !running.empty();) {
    for (; started < blocks && (running.size() + 1) * cluster <= std::max(resident, cluster); started += cluster) {
      auto& members = running.emplace_back();
      auto barrier = std::make_shared<Barrier>(Barrier{int(cluster * threads)});
      for (unsigned rank = 0; rank < cluster; rank++)
        members.push_back(std::make_unique<Block>((reversed ? blocks - cluster - started : started) + rank, bytes));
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
  const Slot* slots = exchange({a.x, a.y, a.z, a.w, b0, b1});
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++)
    for (int q = 0; q < 4; q++) {
      const unsigned *row = slots[lane / 4 * 4 + q].words, *column = slots[(lane % 4 * 2 + i % 2) * 4 + q].words + 4;
      for (int k = 0; k < 2 * per_word; k++)
        sums[i] += widen(row[k % 2 * 2 + i / 2] >> k / 2 * 16) * widen(column[k % 2] >> k / 2 * 16);
    }
}

static float widened_float16(unsigned short bits) {
  static const auto table = [] {  // without the instruction, a conversion is a slow call
    std::vector<float> all(1 << 16);
    for (unsigned bits = 0; bits < all.size(); bits++) all[bits] = float16_to_float(bits);
    return all;
  }();
  return table[bits];
}

// The hardware moves each vector of a row of 128 bytes by the row's number, which it takes from the address.
size_t swizzled(size_t address) { return address ^ (address >> 7 & 7) << 4; }

int own_rank() { return blockIdx.x % block->cluster.size(); }

void copy_box(int rank, void* to, const Matrix& matrix, int column, int row, unsigned long long* barrier) {
  Block* receiver = block->cluster.at(rank);
  for (int down = 0; down < matrix.box_rows; down++)
    for (int across = 0; across < 64; across++) {
      bool is_inside = row + down < matrix.rows && column + across < matrix.columns;
      const char* source = matrix.start + (row + down) * matrix.stride + 2 * (column + across);
      size_t offset = swizzled((size_t)to + 128 * down + 2 * across) - (size_t)block->shared;
      *(short*)(receiver->shared + offset) = is_inside ? *(const short*)source : 0;
    }
  transactions(receiver, barrier).pending -= 128 * matrix.box_rows;
  settle(transactions(receiver, barrier));
}

void warpgroup_product(float* sums, int count, const void* a, const void* b, int value_bytes, bool is_bfloat16) {
  auto at = [&](const void* start, int row, int k) {
    size_t address = swizzled((size_t)start + 128 * row + value_bytes * k);
    if (value_bytes == 4) return cast<float>(*(const unsigned*)address & ~0x1FFFu);
    unsigned short bits = *(const unsigned short*)address;
    return is_bfloat16 ? cast<float>((unsigned)bits << 16) : widened_float16(bits);
  };
  int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (int i = 0; i < count; i++) {
    float sum = sums[i];
    for (int k = 0; k < 32 / value_bytes; k++)
      sum += at(a, first_row + i / 2 % 2 * 8, k) * at(b, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
    sums[i] = sum;
  }
}

}  // namespace shim

void __syncthreads() { shim::arrive_and_wait(shim::block->barrier); }

void mma_float16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  shim::mma(sums, a, b0, b1, 2, shim::widened_float16);
}
void mma_bfloat16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  shim::mma(sums, a, b0, b1, 2, [](unsigned bits) { return shim::cast<float>(bits << 16); });
}
void mma_tf32(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  shim::mma(sums, a, b0, b1, 1, [](unsigned bits) { return shim::cast<float>(bits & ~0x1FFFu); });
}

void sync_cluster() { shim::arrive_and_wait(*shim::block->cluster_barrier); }
void barrier_init(unsigned long long* barrier, int threads) {
  shim::transactions(shim::block, barrier) = {.threads = threads};
}
void barrier_arrive_at(int rank, unsigned long long* barrier) {
  shim::Transactions& state = shim::transactions(shim::block->cluster.at(rank), barrier);
  state.arrived++;
  shim::settle(state);
}
void barrier_expect(unsigned long long* barrier, int bytes) {
  shim::Transactions& state = shim::transactions(shim::block, barrier);
  state.pending += bytes, state.arrived++;
  shim::settle(state);
}
void barrier_wait(unsigned long long* barrier, int parity) {
  while ((shim::transactions(shim::block, barrier).phase & 1) == parity) shim::yield();
}
void store_to_block(int rank, uint4* to, unsigned long long* barrier, uint4 value) {
  shim::Block* receiver = shim::block->cluster.at(rank);
  *(uint4*)(receiver->shared + ((char*)to - shim::block->shared)) = value;
  shim::Transactions& state = shim::transactions(receiver, barrier);
  state.pending -= 16;
  shim::settle(state);
}
