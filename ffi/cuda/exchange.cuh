// How the eight warps of rotate_row.cuh trade points, within a block or across a cluster.
//
// No inbox needs a barrier against being overwritten. A warp sends only after it has heard from
// every warp that it sends to, and those had by then read what it sent before.
#pragma once

#include "key.h"
#include "ptx.cuh"

namespace jaxfhe::cuda {

template <int kPointCount>
struct alignas(128) Inbox {
  double2 points[kPointCount];
  Arrival arrival;  // of the points from other blocks; one phase a step

  // Stores in the inbox that lies at this one's address in block `rank` of the cluster.
  JAXFHE_DEVICE void store_in_peer(int rank, int slot, double2 value) {
    const uint32_t inbox = peer_address(this, rank);
    peer_store(inbox + slot * sizeof(double2), value, inbox + offsetof(Inbox, arrival));
  }
};

using BandInbox = Inbox<304>;  // 256 points; the rest pads the transposes, which reuse it
using HomeInbox = Inbox<256>;

// One block's inboxes: for each level's digits, and for the product.
template <int kSms, int kLevels>
struct Inboxes {
  static constexpr bool kOverlap = false;
  BandInbox band[kLevels][kBands / kSms];
  HomeInbox home[kBands / kSms];
};
// A whole row with two levels has no room for a third set, so the product goes where the low digits
// were. Every warp has finished with those by the barrier at which it receives the high digits. One
// more barrier must come between reading the product and sending the next low digits.
template <>
struct Inboxes<1, 2> {
  static constexpr bool kOverlap = true;
  union {
    BandInbox band[2][kBands];
    HomeInbox home[kBands];
  };
  static_assert(sizeof home <= sizeof band[0]);
};

// Home threads write their points in order, but for a swap that spares the readers' banks.
JAXFHE_DEVICE constexpr int band_inbox_slot(int thread) { return thread ^ (thread >> 3 & 1); }

// The two all-to-alls between a row's warps. Every thread of the row calls each method.
template <int kSms>
class Exchange {
 public:
  static constexpr int kWarps = kBands / kSms;
  // Whether points for this block are stored plainly. Stores through the cluster take twice as
  // long.
  static constexpr bool kLocalStores = kSms <= 2;

  JAXFHE_DEVICE Exchange(BandInbox* bands, HomeInbox* homes, int thread)
      : bands_(bands), homes_(homes), thread_(thread), rank_(blockIdx.x % kSms) {}

  // Sends x[r] to band r; or from the second of two blocks to band r ^ 4, so that in both of them
  // the same registers stay and the same ones travel.
  JAXFHE_DEVICE void send_to_bands(const double2 (&x)[8], int level = 0) const {
    BandInbox* const bands = bands_ + level * kWarps;
    const int slot = band_inbox_slot(thread_);
#pragma unroll
    for (int r = 7; r >= 0; --r) {  // the slow, remote stores first
      if (kLocalStores && r < kWarps) {
        bands[r].points[slot] = x[r];
      } else {
        store_remotely(bands, r / kWarps ^ (kSms == 2 ? rank_ : 0), r % kWarps, slot, x[r]);
      }
    }
    expect(bands);
  }

  // Sends x[r] to quarter r / 2 of the polynomial that this half of the warp holds.
  JAXFHE_DEVICE void send_to_homes(const double2 (&x)[8]) const {
    const int polynomial = thread_ >> 4 & 1, slot = thread_ & ~16;
    if (!kLocalStores || (kSms == 2 && polynomial != rank_)) {
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        store_remotely(homes_, polynomial * (kSms / 2) + r / 2 / kWarps, r / 2 % kWarps,
                       slot + 16 * (r % 2), x[r]);
      }
    } else {
#pragma unroll
      for (int r = 0; r < 8; ++r)
        homes_[4 * polynomial % kWarps + r / 2].points[slot + 16 * (r % 2)] = x[r];
    }
    expect(homes_);
  }

  // These wait until the warp's inbox is full.
  JAXFHE_DEVICE double2* receive_band(int step, int level = 0) const {
    return receive(bands_ + level * kWarps, step);
  }
  JAXFHE_DEVICE double2* receive_home(int step) const { return receive(homes_, step); }

 private:
  template <class Box>
  static JAXFHE_DEVICE void store_remotely(Box* inboxes, int rank, int warp, int slot,
                                           double2 value) {
    const uint32_t inbox = peer_address(inboxes, rank) + warp * sizeof(Box);
    peer_store(inbox + slot * sizeof(double2), value, inbox + offsetof(Box, arrival));
  }

  template <class Box>
  JAXFHE_DEVICE void expect(Box* inboxes) const {
    if constexpr (kSms > 1) {
      constexpr int kBytes = (kBands - (kLocalStores ? kWarps : 0)) * 32 * sizeof(double2);
      if (threadIdx.x % 32 == 0) inboxes[threadIdx.x / 32].arrival.expect(kBytes);
    }
  }

  template <class Box>
  JAXFHE_DEVICE double2* receive(Box* inboxes, int step) const {
    if constexpr (kLocalStores) barrier_sync(1, 32 * kWarps);
    if constexpr (kSms > 1) inboxes[threadIdx.x / 32].arrival.wait_for_peers(step);
    return inboxes[threadIdx.x / 32].points;
  }

  BandInbox* const bands_;
  HomeInbox* const homes_;
  const int thread_, rank_;
};

}  // namespace jaxfhe::cuda
