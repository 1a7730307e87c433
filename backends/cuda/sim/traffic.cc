// Counts what a warp's accesses to memory would cost. runtime.cc follows it.
//
// Lanes run one after the other, so a *request* is put together from the n-th access that each makes
// at one place in the code. That is exact unless a lane skips some turns of a loop but not later ones.

#include <stdint.h>

#include <algorithm>
#include <array>
#include <unordered_map>
#include <vector>

struct Counts {
  int64_t mmas, shared_accesses, bank_conflicts, loads, uncoalesced_loads, stores, uncoalesced_stores;
};

namespace {

constexpr int WARP = 32, BANKS = 32, BANK_BYTES = 4, SECTOR_BYTES = 32;

enum Route { SHARED, LOAD, STORE };
using Request = std::array<uintptr_t, WARP>;  // with 0 for a lane that takes no part

struct Site {
  Route route;
  int bytes;
  std::array<size_t, WARP> made;
  std::vector<Request> requests;
};

Counts* counts;
std::unordered_map<uintptr_t, Site> sites;
std::vector<Site*> busy_sites;

void record(uintptr_t place, Route route, int lane, uintptr_t address, int bytes) {
  Site& site = sites[place * 4 + route];
  if (site.requests.empty()) site = {route, bytes}, busy_sites.push_back(&site);
  if (site.made[lane] == site.requests.size()) site.requests.push_back({});
  site.requests[site.made[lane]++][lane] = address;
}

// The distinct units of that many bytes in which some lanes' accesses start.
std::vector<uintptr_t> units(const uintptr_t* first, int lanes, int bytes) {
  std::vector<uintptr_t> found;
  for (int i = 0; i < lanes; i++)
    if (first[i]) found.push_back(first[i] / bytes);
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

// Shared memory serves as many lanes at a time as its banks have bytes for. Each further word that
// they want of one bank takes another pass.
int extra_passes(const Request& request, int bytes) {
  int width = std::max(bytes, BANK_BYTES), lanes = BANKS * BANK_BYTES / width, extra = 0;
  for (int first = 0; first < WARP; first += lanes) {
    int wanted[BANKS] = {}, most = 1;
    for (uintptr_t unit : units(&request[first], lanes, width))
      most = std::max(most, ++wanted[unit % lanes]);
    extra += most - 1;
  }
  return extra;
}

// Whether it touches over twice the sectors that its bytes would fill.
bool is_uncoalesced(const Request& request, int bytes) {
  size_t needed = (units(&request[0], WARP, bytes).size() * bytes - 1) / SECTOR_BYTES + 1;
  return units(&request[0], WARP, SECTOR_BYTES).size() > 2 * needed;
}

// For when all lanes of a warp have come to one place.
void settle_requests() {
  for (Site* site : busy_sites) {
    for (const Request& request : site->requests) {
      if (site->route == SHARED)
        counts->shared_accesses++, counts->bank_conflicts += extra_passes(request, site->bytes);
      else if (site->route == LOAD)
        counts->loads++, counts->uncoalesced_loads += is_uncoalesced(request, site->bytes);
      else
        counts->stores++, counts->uncoalesced_stores += is_uncoalesced(request, site->bytes);
    }
    site->requests.clear();
  }
  busy_sites.clear();
}

}  // namespace
