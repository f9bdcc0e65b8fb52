// What the CPU kernels offer, free of XLA and of any one instruction set.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace jaxfhe {

constexpr int kMinPolynomialSize = 256, kMaxPolynomialSize = 8192;
constexpr int kMaxGlweDimension = 4, kMaxGrouping = 4;

// Matches `Geometry` in Python.
struct Geometry {
  int64_t lwe_dimension, glwe_dimension, polynomial_size, base_log, levels, grouping;

  int64_t polynomials() const { return glwe_dimension + 1; }
  int64_t steps() const { return lwe_dimension / grouping; }
  // GGSWs that one step reads.
  int64_t patterns() const { return grouping == 1 ? 1 : int64_t{1} << grouping; }
  int64_t step_polynomials() const { return patterns() * levels * polynomials() * polynomials(); }
  // The 8-byte words in one step of a key, which is as large after its transform as before.
  int64_t step_words() const { return step_polynomials() * polynomial_size; }
  int64_t step_bytes() const { return step_words() * sizeof(double); }
};

// The operands of `blind_rotate` in Python.
struct Rotation {
  Geometry geometry;
  const double* key;       // from transform_key()
  const uint32_t* lwe;     // [rows][n + 1]
  const uint32_t* tables;  // [rows][table_size]
  int64_t table_size;
  uint32_t* accumulators;  // [rows][k + 1][N], the result
};

// The operands of `limb_product` in Python.
struct LimbProduct {
  const int8_t* digits;  // [rows][depth]
  const int8_t* limbs;   // [columns][depth]
  int64_t rows, columns, depth;
  int32_t* products;                      // [rows][columns], the result
  std::vector<uint32_t> digit_sums = {};  // [rows], from survey_digits()
  int largest_digit = 1;                  // in absolute value, from the same
};

// Two products of such a digit and a byte still fit in 16 bits. A keyswitch cuts up wider digits.
constexpr int kMaxDigit = 64;

// Fills in what the kernels must know about the job's digits.
void survey_digits(LimbProduct&);

// A part of a job, for one thread.
struct Range {
  int64_t begin, end;
};

// A transformed key is stored in the order in which a rotation reads it, for every kernel:
//
//   double [step][point][level][pattern][row][column][re, im][kKeyLanes]
//
// Points and lanes are those of fft.h with four lanes. Values are fractions of the torus, already
// divided by the N / 2 that the inverse transform multiplies by.
constexpr int kKeyLanes = 4, kKeyEntry = 2 * kKeyLanes;

// `key` is uint64 in TFHE-rs's order, as pairs of words with the low one first.
void transform_key(const Geometry&, const uint32_t* key, double* transformed, Range steps);

// Rows that are best rotated together: enough to make the key's trip from memory a small cost, and
// few enough to stay in the level-2 cache.
constexpr int64_t kRowsPerPart = 8;

// What one thread does of a piece of work.
enum class Share { kFirst, kSecond, kWhole };

// The part of [0, count) that falls to a share.
constexpr Range part_of(int64_t count, Share share) {
  return {share == Share::kSecond ? count / 2 : 0, share == Share::kFirst ? count / 2 : count};
}

// With smaller polynomials, two threads on one row would spend too much of their time waiting.
constexpr int kMinPairedSize = 2048;

// What different threads write must be this far apart: processors fetch cache lines in pairs.
constexpr int kSharingBytes = 128;

// The rotation of one row, as phases that must run in order. A phase runs either whole or as two
// halves, which may be simultaneous. The result has the same bits either way.
class PhasedRotation {
 public:
  static constexpr int kPhasesPerStep = 2;

  virtual ~PhasedRotation() = default;
  virtual const Geometry& geometry() const = 0;
  virtual int64_t phases() const = 0;
  virtual void run(int64_t phase, Share) noexcept = 0;
};

// kernel.cc, compiled for one instruction set.
struct Kernel {
  void (*blind_rotate)(const Rotation&, Range rows);
  std::unique_ptr<PhasedRotation> (*in_phases)(const Rotation&, int64_t row);
  void (*limb_product)(const LimbProduct&, Range columns);
};

// The kernel for "avx512", "avx2", "portable" or "best"; null if this processor cannot run it.
const Kernel* find_kernel(std::string_view instructions);

// Seconds that this thread needs for one step of one row, when the key is in the cache.
double time_step(Geometry);

// `index` with its log2(size) bits in reverse order.
constexpr int reverse_bits(int index, int size) {
  int reversed = 0;
  for (int bit = 1; bit < size; bit *= 2) reversed = 2 * reversed + (index & bit ? 1 : 0);
  return reversed;
}

constexpr long double kPi = 3.14159265358979323846264338327950288L;

struct Root {
  double re, im;
};

// exp(i pi j / kMaxPolynomialSize) for j below 2 kMaxPolynomialSize, correctly rounded.
const Root* roots_of_unity();

}  // namespace jaxfhe
