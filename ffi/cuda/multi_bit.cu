// One wave of multi-bit blind rotations on Hopper.
//
// Some blocks rotate, kSms of them to a row (rotate_row.cuh or spread_row.cuh). The others build
// their bundles (bundles.cuh), which reach them through L2 (ring.cuh).
#include "bundles.cuh"
#include "feeds.cuh"
#include "launch.cuh"
#include "spread_row.cuh"

namespace jaxfhe::cuda {
namespace {

constexpr int kThreads = 512;  // for the builders, which have much latency to hide

template <int kSms>
constexpr bool kIsSpread = kSms > 2;
template <int kSms>
using Row = std::conditional_t<kIsSpread<kSms>, SpreadRow<kSms>,
                               EightWarpRow<kSms, /*kMultiBit=*/true, RingSource<true>>>;
template <int kSms>
using Bundle = std::conditional_t<kIsSpread<kSms>, SpreadBundle, RowBundle>;

template <int kSms>
union Shared {
  StagedRow<Row<kSms>, RingSource<true>, kThreads> rotator;
  BuilderShared builder;
};

template <int kSms>
__global__ void __launch_bounds__(kThreads, 1)
    multi_bit_kernel(const Job job, const __grid_constant__ Ring ring, const Dft8Twiddles pass1) {
  Shared<kSms>& shared = shared_memory<Shared<kSms>>();
  const Role<kSms> role(job.rows);
  if (role.rotates()) shared.rotator.initialize();
  if (role.builds()) shared.builder.initialize(job);
  prepare_ring(job, ring);
  grid_sync();

  if (role.rotates()) {
    shared.rotator.rotate(job.slice(role.row), pass1, {ring, role.row});
  } else if (role.builds()) {
    build_bundles<true, Bundle<kSms>>(job, ring, shared.builder, role.builder, role.builders);
  }
}

template <int kSms>
Grid grid_of(int sms) {
  return {sms, kThreads, sizeof(Shared<kSms>), kSms, /*cooperative=*/true};
}

// Like every Hopper kernel, this one takes all of a multiprocessor, so it can stand for them all.
template <int kSms>
cudaError_t count_clusters_of(int sms, int32_t& clusters) {
  Grid grid = grid_of<kSms>(sms);
  const cudaError_t error = fit_clusters(multi_bit_kernel<kSms>, grid);
  clusters = grid.blocks / kSms;
  return error;
}

template <int kSms>
cudaError_t launch_on(const Job& job, int sms, cudaStream_t stream) {
  const Grid grid = grid_of<kSms>(sms);
  const Ring ring(job, /*readers_per_row=*/kSms);
  return launch(multi_bit_kernel<kSms>, grid, stream, job, ring, first_pass_twiddles());
}

}  // namespace

cudaError_t count_clusters(int sms, Clusters& clusters) {
  if (const cudaError_t error = count_clusters_of<2>(sms, clusters.of_two)) return error;
  if (const cudaError_t error = count_clusters_of<4>(sms, clusters.of_four)) return error;
  return count_clusters_of<8>(sms, clusters.of_eight);
}

size_t multi_bit_scratch_bytes(const Geometry& geometry, int rows) {
  return Ring::bytes(geometry.steps(), std::min(rows, kMaxMultiBitRows));
}

cudaError_t launch_multi_bit(const Job& job, int sms_per_row, int sms, cudaStream_t stream) {
  if (sms_per_row == 8) return launch_on<8>(job, sms, stream);
  if (sms_per_row == 4) return launch_on<4>(job, sms, stream);
  return sms_per_row == 2 ? launch_on<2>(job, sms, stream) : launch_on<1>(job, sms, stream);
}

}  // namespace jaxfhe::cuda
