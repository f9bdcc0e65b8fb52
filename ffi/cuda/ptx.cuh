// Thin wrappers over the instructions that CUDA C++ does not expose directly.
#pragma once

#include <cooperative_groups.h>

#include "job.h"

namespace jaxfhe::cuda {

// ---- Every card from sm_80

template <class Layout>
JAXFHE_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

JAXFHE_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Hides a value from the optimiser, which would otherwise recompute it at every use.
JAXFHE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A loop that runs once, which ends a block of code for ptxas's scheduler. `zero` must be unknown
// to the compiler. The body, a signal to any profiler, is there so that the loop is not removed.
JAXFHE_DEVICE void scheduling_fence(int zero) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; again: pmevent 0; @p bra.uni again; }" ::"r"(zero)
      : "memory");
}

// flag ? a : b, and sum + (flag ? a b : c d). Written out so that ptxas shares one predicate
// between them, and predicates a second multiplication where it would otherwise select its
// operands.
JAXFHE_DEVICE int either(uint32_t flag, int a, int b) {
  int result;
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; selp.b32 %0, %2, %3, p; }"
      : "=r"(result)
      : "r"(flag), "r"(a), "r"(b));
  return result;
}
JAXFHE_DEVICE uint32_t add_either_product(uint32_t sum, uint32_t flag, int a, int b, int c, int d) {
  uint32_t result;
  asm("{ .reg .pred p; .reg .b32 t; setp.ne.u32 p, %2, 0;"
      "  mad.lo.u32 t, %5, %6, %1; @p mad.lo.u32 t, %3, %4, %1; mov.b32 %0, t; }"
      : "=r"(result)
      : "r"(sum), "r"(flag), "r"(a), "r"(b), "r"(c), "r"(d));
  return result;
}

// A word whose lower 16 bits are the upper ones of `a`, and whose upper 16 are those of `b`.
JAXFHE_DEVICE uint32_t upper_halves(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(result) : "r"(a), "r"(b));
  return opaque(result);
}
// The lower (0) or upper (1) 16 bits of a word, read as a signed integer.
template <int kHalf>
JAXFHE_DEVICE double half_to_double(uint32_t word) {
  int16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[kHalf];
}

// Barrier `id` among `threads` threads of the block, some of which may only arrive.
JAXFHE_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
JAXFHE_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
JAXFHE_DEVICE void grid_sync() { cooperative_groups::this_grid().sync(); }

// Flips a flag in shared memory between 0 and 1, and returns what it was. It orders nothing else.
JAXFHE_DEVICE bool toggle(unsigned* flag) {
  unsigned old;
  asm volatile("atom.relaxed.cta.shared.inc.u32 %0, [%1], 1;"
               : "=r"(old)
               : "r"(uint32_t(__cvta_generic_to_shared(flag)))
               : "memory");
  return old;
}

// Counters in global memory, by which blocks tell each other how far they are.
JAXFHE_DEVICE void count_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
JAXFHE_DEVICE void count_relaxed(unsigned* counter) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
JAXFHE_DEVICE unsigned load_relaxed(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
JAXFHE_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
// Returns once the counter has reached `target`.
JAXFHE_DEVICE void await_count(const unsigned* counter, unsigned target) {
  unsigned value;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  } while (value < target);
}

// Copies from global to shared memory that a thread starts, and later waits for, on its own.
JAXFHE_DEVICE void start_copy(double2& target, const double2& source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&target)),
               "l"(&source)
               : "memory");
}
JAXFHE_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kGroups>
JAXFHE_DEVICE void await_all_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

// The warp's index in its block, in a form that the compiler knows to be the same in every lane.
JAXFHE_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// sum += A B on the FP64 tensor cores, for A of 8 x 4 and B of 4 x 8. Lane 4 g + t holds A[g][t],
// B[t][g] and sum[g][2 t], sum[g][2 t + 1].
JAXFHE_DEVICE void mma_8x8x4(double2& sum, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(sum.x), "+d"(sum.y)
      : "d"(a), "d"(b));
}

// ---- Hopper

// Eight mma_8x8x4 in one, at twice their rate: upper += sum_i a[i].x b[i], lower += sum_i a[i].y
// b[i].
JAXFHE_DEVICE void mma_16x8x16(double2& upper, double2& lower, const double2 (&a)[4],
                               const double (&b)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};"
      : "+d"(upper.x), "+d"(upper.y), "+d"(lower.x), "+d"(lower.y)
      : "d"(a[0].x), "d"(a[0].y), "d"(a[1].x), "d"(a[1].y), "d"(a[2].x), "d"(a[2].y), "d"(a[3].x),
        "d"(a[3].y), "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
}

// Moves registers between a block's groups of four warps. The whole group calls these.
template <int kRegisters>
JAXFHE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
JAXFHE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Orders ordinary stores to global memory before the bulk copies that will read them.
JAXFHE_DEVICE void fence_for_bulk_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// An mbarrier in shared memory. A phase ends when `count` threads have called arrive() or expect(),
// and the expected bytes have been written, in any order. Phases are numbered from 0.
class Arrival {
 public:
  JAXFHE_DEVICE void initialize(int count = 1) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  JAXFHE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  JAXFHE_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  JAXFHE_DEVICE void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; again:"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }"
        :
        : "r"(shared_address(this)), "r"(phase & 1)
        : "memory");
  }
  // The same, for a phase that includes another block's peer_store().
  JAXFHE_DEVICE void wait_for_peers(int phase) {
    asm volatile(
        "{ .reg .pred done; again:"
        "  mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }"
        "fence.acquire.sync_restrict::shared::cluster.cluster;"
        :
        : "r"(shared_address(this)), "r"(phase & 1)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Starts a copy from global to shared memory, which is one whole phase of `arrival`.
JAXFHE_DEVICE void bulk_load(void* target, const void* source, int bytes, Arrival& arrival) {
  arrival.expect(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&arrival))
      : "memory");
}
JAXFHE_DEVICE void bulk_prefetch_l2(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

JAXFHE_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The address that `pointer` has in the shared memory of block `rank` of this cluster.
JAXFHE_DEVICE uint32_t peer_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}
// Store in a block of the cluster, and count the bytes on an Arrival of that block.
JAXFHE_DEVICE void peer_store(uint32_t target, double2 value, uint32_t arrival) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];"
      :
      : "r"(target), "d"(value.x), "d"(value.y), "r"(arrival)
      : "memory");
}
JAXFHE_DEVICE void peer_store(uint32_t target, uint2 value, uint32_t arrival) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
      :
      : "r"(target), "r"(value.x), "r"(value.y), "r"(arrival)
      : "memory");
}

}  // namespace jaxfhe::cuda
