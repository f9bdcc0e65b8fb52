// Builds the prepared key on the host.
//
// Everything is computed in long double and rounded once. A key transformed in double would carry
// about half as much error again into every product.
#include "key.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <limits>
#include <thread>
#include <vector>

namespace jaxfhe::cuda {
namespace {

using Real = long double;
static_assert(std::numeric_limits<Real>::digits >= 64,
              "the key transform needs extended precision");

// Not std::complex, whose product goes through a slow check for infinities.
struct Complex {
  Real re, im;

  Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  Complex operator*(Complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
  double2 rounded() const { return {double(re), double(im)}; }
};

// zeta^exponent for polynomials of `size` coefficients.
Complex root(int exponent, int size = kSize) {
  const Real angle = std::acos(Real(-1)) * (exponent & (2 * size - 1)) / size;
  return {std::cos(angle), std::sin(angle)};
}

int bit_reversed(int index, int count) {
  int reversed = 0;
  for (int bit = 1; bit < count; bit *= 2) reversed = 2 * reversed + bool(index & bit);
  return reversed;
}

// The folded transform of one polynomial, in place, which leaves frequencies in bit-reversed order.
class Transform {
 public:
  explicit Transform(int size) : points_(size / 2), twiddles_(points_) {
    for (int blocks = 1; blocks < points_; blocks *= 2) {
      const int half = points_ / blocks / 2;
      for (int block = 0; block < blocks; ++block) {
        twiddles_[blocks + block] = root((1 + 4 * bit_reversed(block, blocks)) * half, size);
      }
    }
  }

  const std::vector<Complex>& twiddles() const { return twiddles_; }

  std::vector<Complex> operator()(const uint64_t* polynomial) const {
    const Real scale = std::ldexp(Real(1), -32) / points_;
    std::vector<Complex> z(points_);
    for (int j = 0; j < points_; ++j) {
      z[j] = {scale * int64_t(polynomial[j]), scale * int64_t(polynomial[j + points_])};
    }
    for (int blocks = 1, half = points_ / 2; half > 0; blocks *= 2, half /= 2) {
      for (int block = 0; block < blocks; ++block) {
        const Complex twiddle = twiddles_[blocks + block];
        for (int j = 2 * block * half; j < (2 * block + 1) * half; ++j) {
          const Complex a = z[j], b = z[j + half] * twiddle;
          z[j] = a + b;
          z[j + half] = a - b;
        }
      }
    }
    return z;
  }

 private:
  int points_;
  std::vector<Complex> twiddles_;
};

// Calls `body` on each of [0, count), in contiguous runs spread over the cores.
template <class Body>
void parallel_for(size_t count, const Body& body) {
  const size_t workers = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, 16);
  std::vector<std::future<void>> runs;
  for (size_t worker = 0; worker < workers; ++worker) {
    runs.push_back(std::async(std::launch::async, [&, worker] {
      for (size_t i = count * worker / workers; i < count * (worker + 1) / workers; ++i) body(i);
    }));
  }
  for (auto& run : runs) run.get();
}

size_t polynomial_count(const Geometry& g) {
  return size_t(g.steps()) * g.ggsws_per_step() * g.levels * g.polynomials() * g.polynomials();
}

// ---- Twiddles of the tuned kernels, each for a first evaluation point zeta^e

// At a right angle the cosine comes out near 1e-20, not 0, so cos * tan is still +-1.
Twiddle twiddle(int e) {
  const Complex w = root(e);
  return {double(w.re), double(w.im / w.re)};
}

Radix4Twiddles radix4_twiddles(int e) {
  return {twiddle(e), twiddle(2 * e), {double(root(3 * e).re / root(e).re), twiddle(3 * e).tan}};
}

// The odd inputs are also multiplied by zeta^odd_factor.
Dft8Twiddles dft8_twiddles(int e, int odd_factor = 0) {
  return {radix4_twiddles(2 * e), {twiddle(e + odd_factor), twiddle(e + odd_factor + 512)}};
}

Dft32Twiddles dft32_twiddles(int e) {
  Dft32Twiddles table;
  Twiddle* next = table.entry;
  for (int exponent : {8 * e, 2 * e, 2 * (e + 128), 2 * (e + 256), 2 * (e + 384)}) {
    const Radix4Twiddles w = radix4_twiddles(exponent);
    for (Twiddle entry : {w.first, w.second, w.third}) *next++ = entry;
  }
  for (int k = 0; k < 8; ++k) *next++ = twiddle(e + 128 * k);
  return table;
}

Dft16Twiddles dft16_twiddles(int e) {
  Dft16Twiddles table;
  Twiddle* next = table.entry;
  for (int exponent : {4 * e, e, e + 256, e + 512, e + 768}) {
    const Radix4Twiddles w = radix4_twiddles(exponent);
    for (Twiddle entry : {w.first, w.second, w.third}) *next++ = entry;
  }
  return table;
}

void fill_two_level_tables(TwoLevelTables& tables) {
  for (int line = 0; line < 32; ++line) {
    for (int half = 0; half < 2; ++half) {
      const int first = 1 + 4 * (line + 32 * half), column = 2 * line_place(line) + half;
      const Dft16Twiddles w = dft16_twiddles(first);
      tables.halve[column] = twiddle(16 * first);
      for (int e = 0; e < kDft16Twiddles; ++e) tables.dft16[e][column] = w.entry[e];
    }
    tables.join[line] = twiddle(128 * line);
  }
  for (int j = 0; j <= kPoints / 2; ++j) tables.untwist[untwist_slot(j)] = twiddle(j);
}

// See the table of passes in rotate_row.cuh for what a thread holds in each.
PassTwiddles pass_twiddles(int thread) {
  const int band = thread / 32, lane = thread % 32;
  const int root2 = 1 + 4 * (band + 8 * (lane & 1));
  const int root3 = 1 + 4 * lane_frequency(band, lane);
  const int j5 = (lane >> 1 & 3) + 4 * (lane & 1);
  const int j6 = home_point(thread);
  PassTwiddles w;
  w.half2 = twiddle(64 * root2);
  w.pass2 = dft8_twiddles(8 * root2);
  w.half3 = twiddle(4 * root3);
  w.pass3 = radix4_twiddles(root3);
  w.half5 = twiddle(512 * j5);
  // The terms 16, 8 and 1 cancel the key's factor: bits 4, 3, and 2 to 0 of the frequency.
  w.pass5 = dft8_twiddles(64 * j5, 16);
  w.half6 = twiddle(32 * j6 + 8);
  w.pass6 = dft8_twiddles(4 * j6 + 1);
  return w;
}

void fill_tables(TunedTables& tables) {
  for (int line = 0; line < 32; ++line) {
    const Dft32Twiddles w = dft32_twiddles(1 + 4 * line);
    for (int e = 0; e < kDft32Twiddles; ++e) tables.throughput.line[e][line] = w.entry[e];
  }
  for (int j = 0; j < kPoints; ++j) tables.throughput.untwist[j] = twiddle(j);
  fill_two_level_tables(tables.two_level);
  for (int thread = 0; thread < 256; ++thread) tables.passes[thread] = pass_twiddles(thread);
  for (int e = 0; e < 2 * kSize; ++e) tables.roots[e] = root(e).rounded();
}

// ---- The two layouts

void prepare_tuned(const Geometry& geometry, const uint64_t* key, void* prepared) {
  fill_tables(*static_cast<TunedTables*>(prepared));
  double2* const spectra = const_cast<double2*>(tuned_spectra(prepared));
  const Transform transform(kSize);
  std::vector<int> position(kPoints);
  std::vector<Complex> factor(32);
  for (int k = 0; k < kPoints; ++k) position[k] = bit_reversed(k, kPoints);
  for (int k = 0; k < 32; ++k) factor[k] = root(k);

  parallel_for(polynomial_count(geometry), [&](size_t index) {
    const std::vector<Complex> spectrum = transform(key + index * kSize);
    const size_t ggsw = index / 4;
    const int entry = ggsw_entry(index / 2 % 2, index % 2);
    for (int k = 0; k < kPoints; ++k) {
      const double2 value = (spectrum[position[k]] * factor[k % 32]).rounded();
      if (geometry.grouping == 1) {
        const int band = k % kBands, lane = frequency_lane(k), quarter = k / 256;
        spectra[ggsw * kClassicalGgswPoints + classical_slot(band, lane, quarter, entry)] = value;
      } else {
        double* const fragment = reinterpret_cast<double*>(
            spectra + ggsw / kSubsets * kMultiBitStepPoints + fragment_start(k));
        const int column = 2 * fragment_entry(k, entry);
        fragment[fragment_double(ggsw % kSubsets, column)] = value.x;
        fragment[fragment_double(ggsw % kSubsets, column + 1)] = value.y;
      }
    }
  });
}

void prepare_general(const Geometry& geometry, const uint64_t* key, void* prepared) {
  const int size = geometry.polynomial_size, points = size / 2;
  const GeneralKey parts(prepared, size);
  const Transform transform(size);
  const auto round_into = [](const std::vector<Complex>& values, const double2* target) {
    std::transform(values.begin(), values.end(), const_cast<double2*>(target),
                   [](Complex value) { return value.rounded(); });
  };
  std::vector<Complex> roots(2 * size);
  for (int e = 0; e < 2 * size; ++e) roots[e] = root(e, size);
  round_into(roots, parts.roots);
  round_into(transform.twiddles(), parts.twiddles);
  parallel_for(polynomial_count(geometry), [&](size_t index) {
    round_into(transform(key + index * size), parts.spectra + index * points);
  });
}

}  // namespace

size_t prepared_key_bytes(const Geometry& geometry) {
  const size_t points = geometry.polynomial_size / 2;
  if (!geometry.tuned()) return (5 + polynomial_count(geometry)) * points * sizeof(double2);
  const size_t per_step = geometry.grouping == 1 ? kClassicalGgswPoints : kMultiBitStepPoints;
  return sizeof(TunedTables) + geometry.steps() * geometry.levels * per_step * sizeof(double2);
}

void prepare_key(const Geometry& geometry, const uint64_t* key, void* prepared) {
  std::memset(prepared, 0, prepared_key_bytes(geometry));
  (geometry.tuned() ? prepare_tuned : prepare_general)(geometry, key, prepared);
}

const ThroughputConstants& throughput_constants() {
  static const ThroughputConstants constants{dft32_twiddles(32), dft32_twiddles(0)};
  return constants;
}

const TwoLevelConstants& two_level_constants() {
  static const TwoLevelConstants constants{dft32_twiddles(32), dft16_twiddles(0)};
  return constants;
}

const Dft8Twiddles& first_pass_twiddles() {
  static const Dft8Twiddles twiddles = dft8_twiddles(128);
  return twiddles;
}

}  // namespace jaxfhe::cuda
