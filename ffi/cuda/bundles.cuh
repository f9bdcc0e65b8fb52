// Builds multi-bit bundles into the ring of ring.cuh, for the rows of other blocks.
//
// A *task* is one warp's work on the four frequencies k + 256 quarter of one step. It holds their
// key in registers for all the tiles of rows, so the key is read once.
#pragma once

#include "monomials.cuh"
#include "ring.cuh"

namespace jaxfhe::cuda {

struct BuilderShared {
  double2 roots[2 * kSize];  // 64 KiB: zeta^e

  // The caller then synchronises the block.
  JAXFHE_DEVICE void initialize(const Job& job) {
#pragma unroll 8
    for (int e = threadIdx.x; e < 2 * kSize; e += blockDim.x)
      roots[e] = __ldg(tuned_tables(job.key).roots + e);
  }
};

// Clears the counters and switches the modulus of every subset's sum. The whole grid calls this,
// and then synchronises.
JAXFHE_DEVICE void prepare_ring(const Job& job, const Ring& ring) {
  const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  for (int i = first; i < ring.steps; i += stride) ring.progress[i] = {0, 0};
  for (int i = first; i < ring.steps * ring.tiles * 32; i += stride) {
    const int step = i / (32 * ring.tiles),
              row = min(i / 4 % (kTileRows * ring.tiles), ring.rows - 1);
    uint32_t degrees[4];
    subset_degrees(degrees, job.slice(row), step, i % 4);
    ring.degrees[i] = {degrees[0] | degrees[1] << 16, degrees[2] | degrees[3] << 16};
  }
}

// Tasks are numbered by step, band, and the lane that will use the frequencies.
struct Task {
  int step, band, lane;
  double key[4][4];  // [quarter][subset / 4]
  uint2 degrees[kMaxTiles];

  // Starts the loads of task `index`. Past the last task, it only sets `step`.
  JAXFHE_DEVICE void load(const Job& job, const Ring& ring, unsigned index) {
    step = index / Ring::kTasks, band = index / 32 % kBands, lane = index % 32;
    if (step >= ring.steps) return;

    const double2* const fragments = tuned_spectra(job.key) + size_t(step) * kMultiBitStepPoints +
                                     fragment_start(lane_frequency(band, lane)) + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const double2 pair = __ldcs(fragments + 32 * i);  // streamed, to leave L2 to the ring
      key[i / 2][2 * (i % 2)] = pair.x, key[i / 2][2 * (i % 2) + 1] = pair.y;
    }
    const uint2* const packed = ring.degrees + step * ring.tiles * 32 + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kMaxTiles; ++i) {
      if (i < ring.tiles) degrees[i] = packed[32 * i];
    }
  }
};

// One lane's monomials of one tile, at a task's first frequency.
JAXFHE_DEVICE Monomials look_up(uint2 packed, int frequency, const BuilderShared& shared) {
  Monomials monomials{{packed.x, packed.x >> 16, packed.y, packed.y >> 16}};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    monomials.values[i] = shared.roots[monomials.degrees[i] * (1 + 4 * frequency) % (2 * kSize)];
  return monomials;
}

template <bool kHopper, class Bundle>
JAXFHE_DEVICE void run_task(const Task& task, const Ring& ring, const BuilderShared& shared) {
  const int frequency = lane_frequency(task.band, task.lane);
  const int first_row = threadIdx.x % 32 / 4;
  double2* const target = ring.bundle(task.step % ring.depth, first_row) +
                          Bundle::slot(frequency, fragment_entry(frequency, threadIdx.x % 4));
#pragma unroll
  for (int tile = 0; tile < kMaxTiles; ++tile) {
    if (tile >= ring.tiles) break;
    Monomials monomials = look_up(task.degrees[tile], frequency, shared);
    double2 entries[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      monomials.turn_to(n);
      entries[quarter_at(n)] = monomials.times<kHopper>(task.key[quarter_at(n)]).entry();
    }
    if (first_row + kTileRows * tile < ring.rows) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        target[kTileRows * tile * kBundlePoints + Bundle::slot(256 * quarter, 0)] =
            entries[quarter];
      }
    }
  }
}

// The work of block `builder` of `builders`. Each warp takes its tasks in order, on its own. A
// block's warps are given tasks far apart, so that some compute while the others wait.
template <bool kHopper, class Bundle = RowBundle>
JAXFHE_DEVICE void build_bundles(const Job& job, const Ring& ring, const BuilderShared& shared,
                                 int builder, int builders) {
  unsigned index = warp_index() * builders + builder, fetched = 0;
  Task task;
  task.load(job, ring, index);
  // Counts the readers that have finished with the slot that the task is to fill.
  const auto readers_done = [&] { return &ring.progress[task.step - ring.depth].fetched; };
  while (task.step < ring.steps) {
    if (task.step >= ring.depth && fetched < ring.readers)
      await_count(readers_done(), ring.readers);
    run_task<kHopper, Bundle>(task, ring, shared);

    // Three trips to memory overlap here: the next task's loads, a look at its slot, and the fence,
    // which both releases this task's stores and acquires what the look saw.
    unsigned* const built = &ring.progress[task.step].built;
    index += blockDim.x / 32 * builders;
    task.load(job, ring, index);
    if (ring.depth <= task.step && task.step < ring.steps) fetched = load_relaxed(readers_done());
    __syncwarp();
    fence_device();
    if (threadIdx.x % 32 == 0) count_relaxed(built);
  }
}

}  // namespace jaxfhe::cuda
