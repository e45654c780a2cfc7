// Counts shared-memory bank conflicts and global sectors, by putting the lanes' accesses back together into requests.
#pragma once
#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "runtime.h"

namespace gputune {

struct Traffic { long long shared_requests, bank_conflicts, global_requests, global_sectors, fewest_sectors; };

class Tracer {
public:
    Traffic traffic = {};

    void note(int lane, int line, Address address, int bytes, bool is_store, bool active) {
        sites[{line, bytes, is_store}][lane].push_back(active ? address : 0);
    }

    // The nth access of each lane at one line of source is one request. Call this when a warp reaches a block barrier.
    void settle(Range shared) {
        for (const auto& [site, lanes] : sites) {
            size_t requests = 0;
            for (const auto& [lane, addresses] : lanes) requests = std::max(requests, addresses.size());
            for (size_t n = 0; n < requests; ++n) {
                Address in_shared[32] = {}, in_global[32] = {};
                for (const auto& [lane, addresses] : lanes) {
                    const Address at = n < addresses.size() ? addresses[n] : 0;
                    (at >= shared.begin && at < shared.end ? in_shared : in_global)[lane] = at;
                }
                count_shared(in_shared, std::get<1>(site));
                count_global(in_global, std::get<1>(site));
            }
        }
        sites.clear();
    }

private:
    std::map<std::tuple<int, int, bool>, std::map<int, std::vector<Address>>> sites;

    // Wide accesses are served 128 bytes of lanes at a time. Within such a phase, each further word in a bank is a
    // conflict.
    void count_shared(const Address (&lanes)[32], int bytes) {
        const int phase_lanes = 128 / std::max(bytes, 4);
        bool any = false;
        for (int first = 0; first < 32; first += phase_lanes) {
            std::set<Address> banks[32];
            size_t deepest = 0;
            for (int lane = first; lane < first + phase_lanes; ++lane)
                for (Address word = lanes[lane] / 4; lanes[lane] && word * 4 < lanes[lane] + bytes; ++word) {
                    banks[word % 32].insert(word);
                    deepest = std::max(deepest, banks[word % 32].size());
                }
            if (deepest) any = true, traffic.bank_conflicts += deepest - 1;
        }
        traffic.shared_requests += any;
    }

    void count_global(const Address (&lanes)[32], int bytes) {
        std::set<Address> sectors, distinct;
        for (Address at : lanes)
            if (at) sectors.insert(at / 32), distinct.insert(at);
        traffic.global_requests += !sectors.empty();
        traffic.global_sectors += sectors.size();
        traffic.fewest_sectors += (distinct.size() * bytes + 31) / 32;
    }
};

}  // namespace gputune
