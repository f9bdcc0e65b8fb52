// All that the library exports: the XLA FFI handler, and the C functions that
// jaxfhe/backends/cuda_library.py binds. No exception leaves it, and a bad argument is an error
// that the caller can catch.
#include <algorithm>
#include <exception>
#include <string>

#include "../interface.h"
#include "key.h"
#include "run_plan.h"
#include "xla/ffi/api/ffi.h"

#define JAXFHE_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxfhe::cuda {
namespace {

namespace ffi = xla::ffi;
using Words = ffi::Buffer<ffi::U32>;

// Mirrors `_DriverReport` in Python.
struct Properties {
  int32_t driver_version, build_version;
  int32_t major, minor, multiprocessors, shared_bytes, cooperative;
  int64_t memory_bytes;
  Clusters clusters;

  Card card() const { return {multiprocessors, major == 9 && minor == 0, clusters}; }
};

// `device` must be the thread's current device.
cudaError_t query(int device, Properties& properties) {
  const std::pair<int32_t*, cudaDeviceAttr> attributes[] = {
      {&properties.major, cudaDevAttrComputeCapabilityMajor},
      {&properties.minor, cudaDevAttrComputeCapabilityMinor},
      {&properties.multiprocessors, cudaDevAttrMultiProcessorCount},
      {&properties.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin},
      {&properties.cooperative, cudaDevAttrCooperativeLaunch}};
  for (const auto& [value, attribute] : attributes) {
    if (const cudaError_t error = cudaDeviceGetAttribute(value, attribute, device)) return error;
  }
  if (!properties.card().hopper) return cudaSuccess;
  return count_clusters(properties.multiprocessors, properties.clusters);
}

ffi::Error cuda_failure(cudaError_t error) {
  cudaGetLastError();  // so that it does not haunt the next call
  return ffi::Error::Internal(std::string("jaxfhe's CUDA kernel did not start: ") +
                              cudaGetErrorString(error) + ". `python -m jaxfhe` checks the GPU.");
}

std::string shape_of(ffi::Span<const int64_t> dimensions) {
  std::string text;
  for (const int64_t size : dimensions) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

ffi::Error check_shape(const char* name, ffi::Span<const int64_t> actual,
                       std::vector<int64_t> needed) {
  if (std::equal(actual.begin(), actual.end(), needed.begin(), needed.end()))
    return ffi::Error::Success();
  return ffi::Error::InvalidArgument(std::string("The blind rotation's ") + name + " has shape " +
                                     shape_of(actual) + ", but needs " + shape_of(needed) + ".");
}

ffi::Error enqueue(cudaStream_t stream, const Words& key, const Words& lwe, const Words& tables,
                   const Words& accumulators, const ffi::Buffer<ffi::U8>& scratch,
                   ffi::Span<const int32_t> fields, std::string_view kernel) {
  const std::optional<Geometry> geometry =
      fields.size() == 6 ? read_geometry(fields.begin()) : std::nullopt;
  if (!geometry)
    return ffi::Error::InvalidArgument("The CUDA kernels do not support this geometry.");
  const int size = geometry->polynomial_size;
  const auto table_shape = tables.dimensions();
  if (table_shape.size() != 2 || table_shape[0] > kMaxRows || table_shape[1] > size ||
      !is_power_of_two(table_shape[1])) {
    return ffi::Error::InvalidArgument("The blind rotation's tables have shape " +
                                       shape_of(table_shape) +
                                       ", but need at most 2^30 rows, of a power of two up to " +
                                       std::to_string(size) + " entries.");
  }
  const int rows = int(table_shape[0]);
  for (const ffi::Error& error :
       {check_shape("prepared key", key.dimensions(), {int64_t(prepared_key_bytes(*geometry) / 4)}),
        check_shape("input", lwe.dimensions(), {rows, geometry->lwe_dimension + 1}),
        check_shape("output", accumulators.dimensions(), {rows, geometry->polynomials(), size}),
        check_shape("scratch", scratch.dimensions(), {int64_t(scratch_bytes(*geometry, rows))})}) {
    if (error.failure()) return error;
  }
  if (rows == 0) return ffi::Error::Success();

  int device;
  Properties properties{};
  if (const cudaError_t error = cudaGetDevice(&device)) return cuda_failure(error);
  if (const cudaError_t error = query(device, properties)) return cuda_failure(error);
  const Card card = properties.card();
  const std::optional<Plan> chosen = plan(*geometry, card, rows, kernel);
  if (!chosen) {
    return ffi::Error::InvalidArgument("No kernel \"" + std::string(kernel) +
                                       "\" serves these parameters on this GPU.");
  }
  const int box_log = __builtin_ctzll(size / table_shape[1]);
  const Job job{*geometry,
                key.untyped_data(),
                lwe.typed_data(),
                tables.typed_data(),
                accumulators.typed_data(),
                scratch.untyped_data(),
                box_log,
                rows};
  const cudaError_t error = launch_plan(*chosen, job, card, stream);
  return error ? cuda_failure(error) : ffi::Error::Success();
}

ffi::Error blind_rotate(cudaStream_t stream, Words key, Words lwe, Words tables,
                        ffi::Result<Words> accumulators, ffi::ResultBuffer<ffi::U8> scratch,
                        ffi::Span<const int32_t> geometry, std::string_view kernel) {
  try {
    return enqueue(stream, key, lwe, tables, *accumulators, *scratch, geometry, kernel);
  } catch (const std::exception& exception) {
    return ffi::Error::Internal(exception.what());
  }
}

}  // namespace

JAXFHE_EXPORT XLA_FFI_Error* jaxfhe_cuda_blind_rotate(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfhe_cuda_blind_rotate, blind_rotate,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Ret<Words>()
                                  .Ret<ffi::Buffer<ffi::U8>>()
                                  .Attr<ffi::Span<const int32_t>>("geometry")
                                  .Attr<std::string_view>("kernel"),
                              {ffi::Traits::kCmdBufferCompatible});

JAXFHE_EXPORT int jaxfhe_interface_version() { return jaxfhe::kInterfaceVersion; }

JAXFHE_EXPORT int jaxfhe_ffi_api_minor() { return XLA_FFI_API_MINOR; }

// The next two return CUDA's name for what went wrong, or null. They make `device` the thread's
// current device, so Python calls them from a thread of their own. This one fills in the versions
// even if it fails.
JAXFHE_EXPORT const char* jaxfhe_cuda_properties(int device, Properties* properties) {
  *properties = {0, CUDART_VERSION};
  cudaDeviceProp all;
  cudaError_t error = cudaDriverGetVersion(&properties->driver_version);
  if (!error) error = cudaSetDevice(device);
  if (!error) error = query(device, *properties);
  if (!error) error = cudaGetDeviceProperties(&all, device);
  if (!error) properties->memory_bytes = all.totalGlobalMem;
  return error ? cudaGetErrorName(error) : nullptr;
}

// Whether the device can load the kernels.
JAXFHE_EXPORT const char* jaxfhe_cuda_probe(int device) {
  cudaError_t error = cudaSetDevice(device);
  if (!error) error = probe_device_code();
  cudaGetLastError();
  return error ? cudaGetErrorName(error) : nullptr;
}

JAXFHE_EXPORT int jaxfhe_cuda_shared_bytes() { return kPortableSharedBytes; }

// The sizes are -1 for an unsupported geometry.
JAXFHE_EXPORT int64_t jaxfhe_cuda_key_bytes(const int32_t* fields) {
  const std::optional<Geometry> geometry = read_geometry(fields);
  return geometry ? int64_t(prepared_key_bytes(*geometry)) : -1;
}

JAXFHE_EXPORT int64_t jaxfhe_cuda_scratch_bytes(const int32_t* fields, int64_t rows) {
  const std::optional<Geometry> geometry = read_geometry(fields);
  return geometry ? int64_t(scratch_bytes(*geometry, int(std::clamp<int64_t>(rows, 0, kMaxRows))))
                  : -1;
}

// False if memory or threads ran out. `prepared` has jaxfhe_cuda_key_bytes(), aligned to 16.
JAXFHE_EXPORT bool jaxfhe_cuda_prepare_key(const int32_t* fields, const uint64_t* key,
                                           void* prepared) {
  try {
    prepare_key(read_geometry(fields).value(), key, prepared);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace jaxfhe::cuda
