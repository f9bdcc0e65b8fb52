#include "plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace jaxfhe::cuda {
namespace {

// A kernel can rotate up to `rows` rows at once, in this many microseconds a step.
struct Wave {
  Kernel kernel;
  int rows;
  double step_us;
};

// The figures here are from bench/kernels.py on an H100 SXM.
constexpr double kLaunchUs = 9;

std::vector<Wave> classical_waves(const Geometry& geometry, Card card) {
  std::vector<Wave> waves = {{Kernel::kPortable, card.sms, 2.70}};
  if (!card.hopper) return waves;
  waves.push_back({Kernel::kEightSms, card.clusters.of_eight, 1.55});
  waves.push_back({Kernel::kTwoSms, card.clusters.of_two, 1.75});
  waves.push_back({Kernel::kOneSm, card.sms, 2.43});
  waves.push_back({Kernel::kHalfSm, 2 * card.sms, 4.06});
  if (geometry.base_log == kThroughputBaseLog)
    waves.push_back({Kernel::kThroughput, 4 * card.sms, 6.5});
  return waves;
}

std::vector<Wave> two_level_waves(Card card) {
  std::vector<Wave> waves = {{Kernel::kPortable, card.sms, 4.54}};
  if (!card.hopper) return waves;
  waves.push_back({Kernel::kEightSms, card.clusters.of_eight, 2.07});
  waves.push_back({Kernel::kTwoSms, card.clusters.of_two, 2.41});
  waves.push_back({Kernel::kOneSm, card.sms, 3.44});
  waves.push_back({Kernel::kThroughput, 4 * card.sms, 10.7});
  return waves;
}

// With a ring, a multi-bit step takes as long as the slower of its two sides: the rotation, or the
// building of the bundles, tile by tile, on the multiprocessors that are left.
std::vector<Wave> multi_bit_waves(Card card) {
  struct Speed {
    Kernel kernel;
    double rotation_us, tile_us;
  };
  constexpr Speed kSpeeds[] = {{Kernel::kEightSms, 1.0, 21.5},
                               {Kernel::kFourSms, 1.29, 18.7},
                               {Kernel::kTwoSms, 1.59, 17.4},
                               {Kernel::kOneSm, 2.28, 18.2},
                               {Kernel::kPortable, 3.45, 31}};
  std::vector<Wave> waves;
  for (const Speed& speed : kSpeeds) {
    if (!card.hopper && speed.kernel != Kernel::kPortable) continue;
    const int each = sms_per_row(speed.kernel), sms = usable_sms(speed.kernel, card);
    const int most = std::min(kMaxMultiBitRows, sms * 2 / 3 / each);
    for (int tiles = 1; kTileRows * (tiles - 1) < most; ++tiles) {
      const int rows = std::min(kTileRows * tiles, most);
      const double building_us = tiles * speed.tile_us / builder_count(sms, rows, each);
      waves.push_back({speed.kernel, rows, std::max(speed.rotation_us, building_us)});
    }
  }
  if (card.hopper) waves.push_back({Kernel::kThroughput, kTileRows * card.sms, 32.0});
  return waves;
}

std::vector<Wave> general_waves(const Geometry& g, Card card) {
  const double points = g.polynomial_size / 2, inputs = g.levels * g.polynomials();
  const double transforms = (inputs + g.polynomials()) * points * std::log2(points);
  const double products = inputs * g.polynomials() * g.ggsws_per_step() * points;
  const double step_us = 2 + 2e-4 * transforms + 5.8e-4 * products;
  // Two blocks on one multiprocessor hide some of each other's waiting.
  return {{Kernel::kGeneral, card.sms, step_us}, {Kernel::kGeneral, 2 * card.sms, 1.55 * step_us}};
}

std::vector<Wave> waves_of(const Geometry& geometry, Card card) {
  if (!geometry.tuned()) return general_waves(geometry, card);
  if (geometry.levels == 2) return two_level_waves(card);
  return geometry.grouping == 1 ? classical_waves(geometry, card) : multi_bit_waves(card);
}

}  // namespace

std::optional<Plan> plan(const Geometry& geometry, Card card, int rows, std::string_view only) {
  std::vector<Wave> waves;
  for (const Wave& wave : waves_of(geometry, card)) {
    if (wave.rows > 0 && (only == "auto" || only == kKernelNames[int(wave.kernel)]))
      waves.push_back(wave);
  }
  if (waves.empty()) return std::nullopt;
  const auto seconds = [&](const Wave& wave) {
    return 1e-6 * (kLaunchUs + geometry.steps() * wave.step_us);
  };

  // All but the last few waves go to the kernel with the best rate.
  const Wave& fastest = *std::min_element(
      waves.begin(), waves.end(),
      [&](const Wave& a, const Wave& b) { return seconds(a) / a.rows < seconds(b) / b.rows; });
  const int bulk = std::max(0, rows / fastest.rows - 4), rest = rows - bulk * fastest.rows;

  // least[r] is the least time for r rows, which starts with first[r].
  std::vector<double> least(rest + 1, std::numeric_limits<double>::infinity());
  std::vector<const Wave*> first(rest + 1);
  least[0] = 0;
  for (int r = 1; r <= rest; ++r) {
    for (const Wave& wave : waves) {
      const double time = seconds(wave) + least[std::max(0, r - wave.rows)];
      if (time < least[r] * (1 - 1e-9)) least[r] = time, first[r] = &wave;
    }
  }

  // The widest waves go first, so that equal ones merge and the part-filled one is the narrowest.
  std::vector<const Wave*> chosen;
  for (int r = rest; r > 0; r -= first[r]->rows) chosen.push_back(first[r]);
  std::sort(chosen.begin(), chosen.end(),
            [](const Wave* a, const Wave* b) { return a->rows > b->rows; });

  Plan result{{}, bulk * seconds(fastest) + least[rest]};
  if (bulk > 0) result.runs.push_back({fastest.kernel, fastest.rows, bulk});
  for (const Wave* wave : chosen) {
    const int count = std::min(wave->rows, rows - bulk * fastest.rows);
    rows -= count;
    Run* const last = result.runs.empty() ? nullptr : &result.runs.back();
    if (last && last->kernel == wave->kernel && last->rows_per_wave == count) {
      ++last->waves;
    } else {
      result.runs.push_back({wave->kernel, count, 1});
    }
  }
  return result;
}

}  // namespace jaxfhe::cuda
