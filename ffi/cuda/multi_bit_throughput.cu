// Multi-bit blind rotation for large batches on Hopper: eight rows on each multiprocessor.
//
// The rows are one tile of monomials.cuh, so the tensor cores make their bundles in the very
// registers that use them, and no bundle is ever stored. A warp's lanes are
//
//   lane = 4 * row + 2 * upper + polynomial.
//
// As in throughput.cu, a transform is 32 x 32, and a thread holds one *line* of 32 points. Eight
// rows are twice as much as the registers hold, so a thread does two lines in turn:
//
//   line = 2 * owner + turn,  where  owner = warp + 8 * upper.
//
// A step has two *sides*, of two turns each. On the coefficients' side, a turn finishes the inverse
// transform, rounds to digits, and starts the forward one. On the frequencies' side, it finishes
// the forward transform, multiplies by the bundle, and starts the inverse.
//
// The half of the points that is not in registers waits in two *shelves* of shared memory. Threads
// trade their outputs there for their next inputs, and that is also the transpose: see Trades.
#include "butterflies.cuh"
#include "key_stream.cuh"
#include "launch.cuh"
#include "monomials.cuh"

namespace jaxfhe::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

using Stream = KeyStream<kWarps>;
using Line = double2[32];
using Words = uint2[32];
using Shelf = double2[16 * 16][16];  // 16 x 16 cells, of one point of each row and polynomial

// zeta^e is coarse[e / 64] fine[e % 64]. A table of all the powers would not fit.
struct Roots {
  double2 coarse[64][8];  // a copy for each of the eight lanes that read together
  double2 fine[64];
};

struct Shared {
  Shelf shelves[2];                  // 128 KiB
  Stream::Buffers key;               //  64 KiB
  Roots roots;                       //   9 KiB
  Twiddle line[kDft32Twiddles][32];  //  12 KiB

  // The caller then synchronises the block.
  JAXFHE_DEVICE void initialize(const Job& job) {
    const TunedTables& tables = tuned_tables(job.key);
    for (int i = threadIdx.x; i < kDft32Twiddles * 32; i += kThreads)
      line[i / 32][i % 32] = tables.throughput.line[i / 32][i % 32];
    for (int i = threadIdx.x; i < 64 * 8; i += kThreads)
      roots.coarse[i / 8][i % 8] = tables.roots[i / 8 * 64];
    if (threadIdx.x < 64) roots.fine[threadIdx.x] = tables.roots[threadIdx.x];
  }
};

// What a thread works on in one turn. It is worked out anew each time, since there are no registers
// to keep it in.
struct Place {
  unsigned thread, lane, warp, row, upper, polynomial, owner, line;

  JAXFHE_DEVICE explicit Place(int turn) {
    thread = opaque(threadIdx.x);
    lane = thread % 32, warp = thread / 32;
    row = lane / 4, upper = lane / 2 % 2, polynomial = lane % 2;
    owner = warp + 8 * upper, line = 2 * owner + turn;
  }

  JAXFHE_DEVICE int row_in_batch() const { return kTileRows * blockIdx.x + row; }
  // Threads beyond the batch repeat its last row, since the others need them.
  JAXFHE_DEVICE Job row_of(const Job& job) const {
    return job.slice(min(row_in_batch(), job.rows - 1));
  }
};

// How points pass between the turns.
//
// A line's even points belong to turn 0 of the other side, and its odd ones to turn 1. Call cXY the
// points that turn X of the coefficients' side makes for turn Y of the frequencies' side, and fXY
// those that come back. A thread trades even points as a turn ends, and odd ones as one starts:
//
//   turn             at its start                      at its end
//   coefficients 0   shelf 1, down:    f11 for f01     shelf 0, across:  c00 for f10
//   coefficients 1   shelf 1, across:  c01 for f11     shelf 0, down:    c10 for c00
//   frequencies 0    shelf 0, across:  c11 for c10     shelf 1, down:    f00 for c01
//   frequencies 1    shelf 0, down:    f10 for c11     shelf 1, across:  f01 for f00
//
// A thread writes only the cells that it has just read, so no third shelf is needed. Each shelf is
// visited down and across in turn, which transposes. A barrier starts each turn.
class Trades {
 public:
  enum Side { kCoefficients, kFrequencies };

  JAXFHE_DEVICE Trades(Shared& shared, Side side, int turn, const Place& place)
      : shared_(shared), side_(side), starts_across_(turn != side), place_(place) {}

  // Takes the odd inputs, and does the pass of the transform that is left from the other side.
  JAXFHE_DEVICE void start(Line& inputs, const Line& last_outputs) const {
    const auto twiddle = [&](int e) { return shared_.line[e][place_.line]; };
    // No load is moved above the trade's stores, so the even inputs would wait for these.
    const Twiddle first[3] = {twiddle(0), twiddle(1), twiddle(2)};
    __syncthreads();
    trade<1>(inputs, last_outputs, shared_.shelves[1 - side_], starts_across_);
    dft32(inputs, [&](int e) { return e < 3 ? first[e] : twiddle(e); });
  }

  JAXFHE_DEVICE void end(Line& next_inputs, const Line& outputs) const {
    trade<0>(next_inputs, outputs, shared_.shelves[side_], !starts_across_);
  }

 private:
  template <int kParity>
  JAXFHE_DEVICE void trade(Line& inputs, const Line& outputs, Shelf& shelf, bool across) const {
    const int stride = across ? 1 : 16, first = place_.owner * (across ? 16 : 1);
    const int point = 2 * place_.row + place_.polynomial;
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      // The order in which dft32 needs its odd inputs, or finishes its even outputs.
      const int i = kParity ? n / 4 + 4 * (n % 4) : n / 8 + 2 * (n % 8);
      // Cells that are eight apart are read together, and so lie in different banks.
      double2& cell = shelf[first + stride * i][point ^ 4 * (place_.upper ^ i / 8)];
      inputs[2 * i + kParity] = cell;
      cell = outputs[dft32_slot(2 * i + kParity)];
    }
  }

  Shared& shared_;
  const Side side_;
  const bool starts_across_;
  const Place& place_;
};

// ---- The coefficients' side, at folded points 32 j + line

// Untwists the inverse transform's output, and rounds it to words.
JAXFHE_DEVICE void to_words(Words& words, const Line& x, const Job& job, const Place& place) {
  const Twiddle* const untwist = tuned_tables(job.key).throughput.untwist + place.line;
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int j = dft32_nth_output(n);
    const double2 cos_and_tan = __ldg(reinterpret_cast<const double2*>(untwist + 32 * j));
    const double2 sheared = swapped(shear(x[dft32_slot(j)], cos_and_tan.y));
    words[j] = {to_torus<Convert::kByUnit>(cos_and_tan.x, sheared.x),
                to_torus<Convert::kByUnit>(cos_and_tan.x, sheared.y)};
  }
}

// A product is too large for a double to hold its lowest bits, so many words are ties. Half of them
// are rounded down. If all went up, their errors would add up along the secret's coefficients, and
// nearly triple the variance.
JAXFHE_DEVICE void to_digits(Line& digits, const Words& words, const Job& job) {
  const TopDigit digit(job.geometry.base_log);
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int j = dft32_nth_input(n), ties_down = j % 2;
    digits[j] = {digit.of<Convert::kByUnit>(words[j].x - ties_down),
                 digit.of<Convert::kByUnit>(words[j].y - ties_down)};
  }
}

JAXFHE_DEVICE void load_first(Words& words, const Job& job, const Place& place) {
#pragma unroll
  for (int j = 0; j < 32; ++j) {  // The mask is zero, and multiplying saves 32 branches.
    const uint2 body = first_accumulator(place.row_of(job), 1, 32 * j + place.line);
    words[j] = {place.polynomial * body.x, place.polynomial * body.y};
  }
}

JAXFHE_DEVICE void store_last(const Words& words, const Job& job, const Place& place) {
  if (place.row_in_batch() >= job.rows) return;
#pragma unroll
  for (int j = 0; j < 32; ++j)
    store_accumulator(place.row_of(job), place.polynomial, 32 * j + place.line, words[j]);
}

// ---- The frequencies' side, at frequencies 32 m + line

JAXFHE_DEVICE double2 from_lane(double2 value, int difference) {
  return {__shfl_xor_sync(~0u, value.x, difference), __shfl_xor_sync(~0u, value.y, difference)};
}

// One frequency of each thread's product, in three steps that each need the one before.
//
// A row's four lanes hold two frequencies of two polynomials. At its own frequency, a lane has the
// bundle's entry that leads from its polynomial to itself. At the other, it has the one that leads
// from the other polynomial to its own, and does that part of the product for its neighbour.
class PointProduct {
 public:
  // `lower` and `upper` are this lane's entries at the two frequencies.
  JAXFHE_DEVICE void gather(double2 own, double2 lower, double2 upper, const Place& place) {
    straight_ = place.upper ? upper : lower, crossed_ = place.upper ? lower : upper;
    passed_ = from_lane(own, 3);
  }
  JAXFHE_DEVICE void serve_neighbour() { passed_ = from_lane(passed_ * crossed_, 2); }
  JAXFHE_DEVICE double2 finish(double2 own) const { return multiply_add(own, straight_, passed_); }

 private:
  double2 straight_, crossed_, passed_;
};

// y = x times the bundle, swapped for the inverse transform.
//
// The whole warp works on one frequency at a time. Its two lines together have the frequencies
// lowest + 16 group + 256 quarter, and the groups belong to the lower and the upper line in turn.
//
// Each *beat* starts one frequency's matrix product, and takes each of the two frequencies before
// it one step further. So the tensor cores' and the shuffles' results are not waited for.
JAXFHE_DEVICE void multiply_by_bundle(Line& y, const Line& x, const uint32_t (&degrees)[4],
                                      const Roots& roots, const Stream& stream, const Place& place,
                                      int zero) {
  constexpr int kBeats = Stream::kRun;
  Monomials monomials{{degrees[0], degrees[1], degrees[2], degrees[3]}};
  const auto exponent = [&](int i, int group) {
    return degrees[i] * (1 + 4 * (place.line % 16 + 16 * group));
  };
  const auto look_up_coarse = [&](int group) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      monomials.values[i] = roots.coarse[exponent(i, group) / 64 % 64][place.lane % 8];
  };
  // Whether a beat's frequency lies on the upper line, and which of that line's points it is.
  const auto is_upper = [](int beat) { return 0 <= beat && beat < kBeats && beat / 4 % 2; };
  const auto point = [](int beat) { return beat / 8 + 8 * quarter_at(beat % 4); };

  double2 fine[4], lower[4];  // the first is the same for every group
  double key[4];
  EntryParts parts;
  PointProduct products[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) fine[i] = roots.fine[exponent(i, 0) % 64];
  look_up_coarse(0);
  stream.read(key, 0);

#pragma unroll
  for (int beat = 0; beat < kBeats + 2; ++beat) {
    // Left alone, ptxas starts work of later groups so early that it runs out of registers.
    if (beat % 4 == 1) scheduling_fence(zero);
    if (const int n = beat - 2; is_upper(n))
      y[point(n)] = swapped(products[n % 4].finish(x[dft32_slot(point(n))]));
    if (const int n = beat - 1; is_upper(n)) {
      products[n % 4].gather(x[dft32_slot(point(n))], lower[n % 4], parts.entry(), place);
      products[n % 4].serve_neighbour();
    } else if (0 <= n && n < kBeats) {
      lower[n % 4] = parts.entry();
    }
    if (beat >= kBeats) continue;

    if (beat % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) monomials.values[i] = monomials.values[i] * fine[i];
    }
    monomials.turn_to(beat % 4);
    parts = monomials.times<true>(key);
    if (beat + 1 == kBeats) continue;
    stream.read(key, beat + 1);
    if (beat % 4 == 3) look_up_coarse(beat / 4 + 1);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    multi_bit_throughput_kernel(const Job job, const ThroughputConstants constants,
                                const int zero) {
  Shared& shared = shared_memory<Shared>();
  const int steps = job.geometry.lwe_dimension / kGrouping;
  Stream(shared.key, job, 0, 0, threadIdx.x).start();
  shared.initialize(job);
  __syncthreads();

  // Between turns, only the even inputs and the odd outputs are alive. The first two turns trade
  // and transform inputs that mean nothing, and the last two do so with outputs.
  Line inputs = {}, outputs = {};
#pragma unroll 1
  for (int step = 0;; ++step) {
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const Place place(turn);
      const Trades trades(shared, Trades::kCoefficients, turn, place);
      trades.start(inputs, outputs);
      Words words;
      to_words(words, inputs, job, place);
      if (step == 0) load_first(words, job, place);
      if (step == steps) store_last(words, job, place);
      to_digits(outputs, words, job);
      dft32(outputs, [&](int e) { return constants.forward.entry[e]; });
      trades.end(inputs, outputs);
    }
    if (step == steps) return;
    if (threadIdx.x == 0 && step + 1 < steps) prefetch_step(job, step + 1);
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const Place place(turn);
      const Trades trades(shared, Trades::kFrequencies, turn, place);
      const Stream stream(shared.key, job, step, turn, place.thread);
      uint32_t degrees[4];
      subset_degrees(degrees, place.row_of(job), step, place.lane % 4);
      trades.start(inputs, outputs);
      multiply_by_bundle(outputs, inputs, degrees, shared.roots, stream, place, zero);
      dft32<true>(outputs, [&](int e) { return constants.inverse.entry[e]; });
      trades.end(inputs, outputs);
    }
  }
}

}  // namespace

cudaError_t launch_multi_bit_throughput(const Job& job, cudaStream_t stream) {
  const Grid grid{(job.rows + kTileRows - 1) / kTileRows, kThreads, sizeof(Shared)};
  return launch(multi_bit_throughput_kernel, grid, stream, job, throughput_constants(), 0);
}

}  // namespace jaxfhe::cuda
