// The CPU kernels as XLA FFI handlers: checks their operands and starts their jobs.
#include <algorithm>
#include <exception>
#include <stdexcept>
#include <string>

#include "../interface.h"
#include "kernel.h"
#include "pairing.h"
#include "scheduling.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxfhe::Geometry, ffi::StructMember<int64_t>("lwe_dimension"),
                                      ffi::StructMember<int64_t>("glwe_dimension"),
                                      ffi::StructMember<int64_t>("polynomial_size"),
                                      ffi::StructMember<int64_t>("base_log"),
                                      ffi::StructMember<int64_t>("levels"),
                                      ffi::StructMember<int64_t>("grouping"));

namespace jaxfhe {
namespace {

// The most that a thread takes at a time.
constexpr int64_t kStepsPerPart = 16, kColumnsPerPart = 32;

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

bool is_power_of_two(int64_t x) { return x > 0 && (x & (x - 1)) == 0; }

bool has_shape(ffi::Span<const int64_t> shape, std::initializer_list<int64_t> expected) {
  return std::equal(shape.begin(), shape.end(), expected.begin(), expected.end());
}

// Python refuses all of this first, in better words. Here it guards memory.
void check(const Geometry& g) {
  require(is_power_of_two(g.polynomial_size) && g.polynomial_size >= kMinPolynomialSize &&
              g.polynomial_size <= kMaxPolynomialSize,
          "unsupported polynomial size");
  require(g.glwe_dimension >= 1 && g.glwe_dimension <= kMaxGlweDimension,
          "unsupported GLWE dimension");
  require(g.base_log >= 1 && g.base_log <= 32 && g.levels >= 1 && g.levels <= 64,
          "unsupported decomposition");
  require(g.grouping >= 1 && g.grouping <= kMaxGrouping, "unsupported grouping");
  require(g.lwe_dimension >= 1 && g.lwe_dimension % g.grouping == 0, "unsupported LWE dimension");
}

void check_key(const Geometry& geometry, ffi::Span<const int64_t> shape) {
  check(geometry);
  require(has_shape(shape, {geometry.steps(), 2 * geometry.step_words()}),
          "the key was not prepared for these parameters on the CPU back end");
}

const Kernel& kernel_for(std::string_view instructions) {
  const Kernel* kernel = find_kernel(instructions);
  require(kernel != nullptr, "this processor lacks the instruction set that was asked for");
  return *kernel;
}

// An exception that left a handler would end the process.
template <class Start>
ffi::Future reporting_errors(Start start) {
  try {
    return start();
  } catch (const std::exception& error) {
    ffi::Promise failed;
    ffi::Future future(failed);
    failed.SetError(ffi::Error::InvalidArgument(std::string("jaxfhe: ") + error.what()));
    return future;
  }
}

ffi::Future TransformKey(ffi::ThreadPool pool, ffi::BufferR2<ffi::U32> key,
                         ffi::ResultBufferR2<ffi::U32> transformed, Geometry geometry) {
  return reporting_errors([&] {
    check_key(geometry, key.dimensions());
    check_key(geometry, transformed->dimensions());
    const uint32_t* from = key.typed_data();
    double* to = static_cast<double*>(transformed->untyped_data());
    return in_parallel(pool, geometry.steps(), kStepsPerPart,
                       [=](Range steps) { transform_key(geometry, from, to, steps); });
  });
}

ffi::Future BlindRotate(ffi::ThreadPool pool, ffi::BufferR2<ffi::U32> key,
                        ffi::BufferR2<ffi::U32> lwe, ffi::BufferR2<ffi::U32> tables,
                        ffi::ResultBufferR3<ffi::U32> accumulators, Geometry geometry,
                        std::string_view instructions) {
  return reporting_errors([&] {
    check_key(geometry, key.dimensions());
    const int64_t rows = lwe.dimensions()[0], table_size = tables.dimensions()[1];
    require(lwe.dimensions()[1] == geometry.lwe_dimension + 1,
            "the ciphertexts do not have the key's LWE dimension");
    require(tables.dimensions()[0] == rows && is_power_of_two(table_size) &&
                table_size <= geometry.polynomial_size,
            "each row needs a table whose size is a power of two, at most the polynomial size");
    require(has_shape(accumulators->dimensions(),
                      {rows, geometry.polynomials(), geometry.polynomial_size}),
            "the result has the wrong shape");
    const Rotation job{geometry,         static_cast<const double*>(key.untyped_data()),
                       lwe.typed_data(), tables.typed_data(),
                       table_size,       accumulators->typed_data()};
    const Kernel& kernel = kernel_for(instructions);
    if (rows > 0 && geometry.polynomial_size >= kMinPairedSize &&
        2 * rows <= simultaneous_threads(pool)) {
      return in_pairs(pool, kernel, job, rows);
    }
    return in_parallel(pool, rows, kRowsPerPart,
                       [job, run = kernel.blind_rotate](Range part) { run(job, part); });
  });
}

ffi::Future MultiplyLimbs(ffi::ThreadPool pool, ffi::BufferR2<ffi::S8> digits,
                          ffi::BufferR2<ffi::S8> limbs, ffi::ResultBufferR2<ffi::S32> products,
                          std::string_view instructions) {
  return reporting_errors([&] {
    LimbProduct job{digits.typed_data(),   limbs.typed_data(),     digits.dimensions()[0],
                    limbs.dimensions()[0], digits.dimensions()[1], products->typed_data()};
    require(limbs.dimensions()[1] == job.depth, "the digits and the limbs differ in length");
    require(has_shape(products->dimensions(), {job.rows, job.columns}),
            "the result has the wrong shape");
    survey_digits(job);
    require(job.largest_digit <= kMaxDigit, "a digit is too large for the limb product");
    return in_parallel(
        pool, job.columns, kColumnsPerPart,
        [job, run = kernel_for(instructions).limb_product](Range part) { run(job, part); });
  });
}

}  // namespace
}  // namespace jaxfhe

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfhe_cpu_transform_key, jaxfhe::TransformKey,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::U32>>()
                                  .Ret<ffi::BufferR2<ffi::U32>>()
                                  .Attr<jaxfhe::Geometry>("geometry"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfhe_cpu_blind_rotate, jaxfhe::BlindRotate,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::U32>>()
                                  .Arg<ffi::BufferR2<ffi::U32>>()
                                  .Arg<ffi::BufferR2<ffi::U32>>()
                                  .Ret<ffi::BufferR3<ffi::U32>>()
                                  .Attr<jaxfhe::Geometry>("geometry")
                                  .Attr<std::string_view>("instructions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfhe_cpu_limb_product, jaxfhe::MultiplyLimbs,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::S8>>()
                                  .Arg<ffi::BufferR2<ffi::S8>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Attr<std::string_view>("instructions"));

extern "C" int jaxfhe_interface_version() { return jaxfhe::kInterfaceVersion; }

extern "C" int jaxfhe_ffi_api_minor() { return XLA_FFI_API_MINOR; }

extern "C" bool jaxfhe_cpu_supports(const char* instructions) {
  return jaxfhe::find_kernel(instructions) != nullptr;
}

extern "C" int64_t jaxfhe_cpu_shared_phases() { return jaxfhe::shared_phases(); }

// Negative if the trial cannot be run.
extern "C" double jaxfhe_cpu_step_seconds(const jaxfhe::Geometry* geometry) {
  try {
    jaxfhe::check(*geometry);
    return jaxfhe::time_step(*geometry);
  } catch (const std::exception&) {
    return -1;
  }
}

#pragma GCC visibility pop
