// Classical blind rotation with one level on Hopper, for batches between the latency kernels and
// the throughput kernel: two rows on each multiprocessor.
//
// The eight warps of rotate_row.cuh take both rows through each pass. One row's points travel while
// the other's are computed, and a thread reads its share of the GGSW once for both.
#include "feeds.cuh"
#include "fetch.cuh"
#include "launch.cuh"

namespace jaxfhe::cuda {
namespace {

using Accumulator = WholeAccumulator<2>;

struct Shared {
  Inboxes<1, 2> inboxes;                            // 78 KiB  all but the second row's homes
  HomeInbox second_homes[kBands];                   // 33 KiB
  Accumulator::Shared accumulators[2];              // 32 KiB
  alignas(128) double2 ggsw[kClassicalGgswPoints];  // 66 KiB  written by the copy engine
  Twiddle untwist[8][128];                          // 16 KiB  [register][thread of a polynomial]
  Arrival ggsw_arrival;                             //         one phase a step
};

__global__ void __launch_bounds__(kRowThreads, 1)
    half_sm_kernel(const Job job, const Dft8Twiddles pass1) {
  Shared& shared = shared_memory<Shared>();
  const int thread = threadIdx.x, lane = thread % 32;
  const int polynomial = thread / 128, first = home_point(thread);
  const int steps = job.geometry.lwe_dimension;
  // The last block of an odd batch rotates its row twice.
  const int row_index = 2 * blockIdx.x;
  const Job rows[2] = {job.slice(row_index), job.slice(min(row_index + 1, job.rows - 1))};
  const Exchange<1> exchanges[2] = {{shared.inboxes.band[0], shared.inboxes.home, thread},
                                    {shared.inboxes.band[1], shared.second_homes, thread}};
  Accumulator accumulators[2] = {{shared.accumulators[0], thread},
                                 {shared.accumulators[1], thread}};
  const TunedTables& tables = tuned_tables(job.key);
  const PassTwiddles w = tables.passes[thread];
  const TopDigit digit(job.geometry.base_log);

  if (thread == 0) {
    shared.ggsw_arrival.initialize();
    fetch_ggsw(shared.ggsw, shared.ggsw_arrival, job, 0);
  }
  uint2 own[2][8];
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    if (polynomial == 0) shared.untwist[r][thread] = tables.throughput.untwist[first + 128 * r];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      own[row][r] = first_accumulator(rows[row], polynomial, first + 128 * r);
      accumulators[row].store(r, own[row][r]);
    }
  }
  for (int row = 0; row < 2; ++row) accumulators[row].plan(rows[row].lwe[0]);

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    double2 x[2][8];
    const auto first_pass = [&](int row) {
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const uint2 difference = accumulators[row].difference(r, own[row][r]);
        // Half of the conversions go to each unit.
        x[row][r] = {digit.of<Convert::kByUnit>(difference.x),
                     digit.of<Convert::kByAddition>(difference.y)};
      }
      dft8(x[row], pass1);
    };
    __syncthreads();  // for the accumulators, and for the inboxes that overlap
    first_pass(0);
    first_pass(1);
    exchanges[0].send_to_bands(x[0]);
    const uint32_t next_masks[2] = {rows[0].lwe[step + 1], rows[1].lwe[step + 1]};
    shared.ggsw_arrival.wait(step);
    load_band(x[0], exchanges[0].receive_band(step), lane, w);
    exchanges[1].send_to_bands(x[1]);
    double2* const buffer = exchanges[1].receive_band(step);
    load_band(x[1], buffer, lane, w);
    transpose_band(x[0], buffer, lane, w);
    transpose_band(x[1], buffer, lane, w);

    GgswShare ggsw;
    read_share<KeySource>(ggsw, shared.ggsw);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      finish_forward(x[row], w);
      multiply_by_ggsw(x[row], ggsw);
    }
    start_inverse(x[0], buffer, lane, w);
    start_inverse(x[1], buffer, lane, w);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      exchanges[row].send_to_homes(x[row]);
      accumulators[row].plan(next_masks[row]);
    }

    __syncthreads();  // both rows are home, and every warp has finished with the GGSW
    if (thread == 0 && step + 1 < steps)
      fetch_ggsw(shared.ggsw, shared.ggsw_arrival, job, step + 1);
    const HomeInbox* const homes[2] = {shared.inboxes.home, shared.second_homes};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      finish_inverse(x[row], homes[row][thread / 32].points, lane, w);
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const Twiddle untwist = shared.untwist[r][thread % 128];
        const double2 sheared = swapped(shear(x[row][r], untwist.tan));
        const uint2 old = accumulators[row].reload(r);
        own[row][r] = {old.x - to_torus<Convert::kByUnit>(untwist.cos, sheared.x),
                       old.y - to_torus<Convert::kByUnit>(untwist.cos, sheared.y)};
      }
    }
    // The stores come last, because no load is moved above a store that might alias it.
#pragma unroll
    for (int n = 0; n < 16; ++n) accumulators[n / 8].store(n % 8, own[n / 8][n % 8]);
  }

#pragma unroll
  for (int n = 0; n < 16; ++n)
    store_accumulator(rows[n / 8], polynomial, first + 128 * (n % 8), own[n / 8][n % 8]);
}

}  // namespace

cudaError_t launch_half_sm(const Job& job, cudaStream_t stream) {
  const Grid grid{(job.rows + 1) / 2, kRowThreads, sizeof(Shared)};
  return launch(half_sm_kernel, grid, stream, job, first_pass_twiddles());
}

}  // namespace jaxfhe::cuda
