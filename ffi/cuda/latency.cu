// Classical blind rotation for small batches on Hopper: one, two or eight multiprocessors a row.
#include "feeds.cuh"
#include "launch.cuh"

namespace jaxfhe::cuda {
namespace {

template <int kSms, int kLevels>
using Shared = StagedRow<EightWarpRow<kSms, /*kMultiBit=*/false, KeySource, kLevels>, KeySource,
                         /*kThreads=*/kSms == 1 ? 384 : 256>;

template <int kSms, int kLevels>
__global__ void __launch_bounds__(Shared<kSms, kLevels>::kBlockThreads, 1)
    latency_kernel(const Job job, const Dft8Twiddles pass1) {
  Shared<kSms, kLevels>& shared = shared_memory<Shared<kSms, kLevels>>();
  shared.initialize();
  cluster_sync();
  shared.rotate(job.slice(blockIdx.x / kSms), pass1, KeySource{tuned_spectra(job.key)});
}

template <int kSms, int kLevels>
cudaError_t launch_levels(const Job& job, cudaStream_t stream) {
  const Grid grid{job.rows * kSms, Shared<kSms, kLevels>::kBlockThreads,
                  sizeof(Shared<kSms, kLevels>), kSms};
  return launch(latency_kernel<kSms, kLevels>, grid, stream, job, first_pass_twiddles());
}

template <int kSms>
cudaError_t launch_on(const Job& job, cudaStream_t stream) {
  return (job.geometry.levels == 2 ? launch_levels<kSms, 2> : launch_levels<kSms, 1>)(job, stream);
}

}  // namespace

cudaError_t launch_latency(const Job& job, int sms_per_row, cudaStream_t stream) {
  if (sms_per_row == 8) return launch_on<8>(job, stream);
  return sms_per_row == 2 ? launch_on<2>(job, stream) : launch_on<1>(job, stream);
}

}  // namespace jaxfhe::cuda
