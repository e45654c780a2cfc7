// Finds threads that talk through volatile memory. That needs them to run side by side, and here they take turns.
#pragma once
#include <unordered_map>

namespace gputune {

class VolatileAccesses {
public:
    // Returns what the kernel relies on, or null.
    const char* note(const void* address, int lane, bool is_store) {
        Place& place = places[address];
        if (place.turn != turn) place = {turn};
        (is_store ? place.writers : place.readers) |= 1u << lane;
        place.reads = is_store ? 0 : place.reads + 1;
        if ((is_store ? place.readers : place.writers) & ~(1u << lane))
            return "lanes that share volatile memory with no __syncwarp between them";
        return place.reads > MOST_READS ? "a thread that waits in a loop for another" : nullptr;
    }

    // Call this whenever a warp's lanes start a turn.
    void forget() {
        ++turn;
        if (places.size() > MOST_KEPT) places = {};
    }

private:
    static constexpr int MOST_READS = 1 << 20, MOST_KEPT = 1 << 16;
    struct Place { long long turn; unsigned readers, writers; int reads; };
    std::unordered_map<const void*, Place> places;
    long long turn = 0;
};

}  // namespace gputune
