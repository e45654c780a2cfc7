// Four schedulers and one load/store unit take the warps' walks through an SM, cycle by cycle.
#include <algorithm>
#include <deque>
#include <vector>
using std::max;
enum Unit { FMA, ALU, TENSOR, SPECIAL, SHARED, LOAD, STORE, BARRIER, CONTROL };
enum Reason { OTHER, ON_GLOBAL, ON_SHARED, ON_TENSOR, ON_SPECIAL, ON_BARRIER, ON_QUEUE, NO_WARP, REASONS, READY };
struct Op { int unit, busy, multiplies, stall, yields, writes, reads, waits, reuse, width, meets, source[3]; };
struct Step { float pc, passes, sectors, dram; };
struct Machine { double shared, l1, l2, miss, l2_bytes, dram_bytes, burst, tensor, special, barrier, branch, block, depth, conflict, wide, policy; };
struct Block { int live = 0, arrived = 0; double last = 0; };
struct Warp {
    const Step *at, *end;
    Block* block;
    double next, board[6] = {}, drained = 0, stored = 0;
    int next_reason = NO_WARP, board_reason[6] = {};
    bool parked = false;
};
struct Scheduler {
    std::vector<Warp*> warps;  // oldest first
    Warp* last = nullptr;
    double free[4] = {}, port = 0, multiplying = 0;
    std::deque<double> queue;
    int cached[3] = {-1, -1, -1};
};
struct Sm {
    const Op* ops;
    Machine m;
    int multiplies;
    Scheduler schedulers[4];
    double now = 0, lsu = 0, l2_in = 0, l2_port = 0, l2_out = 0, dram = 0, returned = 0;

    int obstacle(Scheduler& s, const Warp& w) {
        if (w.parked) return ON_BARRIER;
        if (w.next > now) return w.next_reason;
        const Op& op = ops[int(w.at->pc)];
        int latest = -1;
        for (int b = 0; op.waits >> b; ++b)
            if (op.waits >> b & 1 && w.board[b] > now && (latest < 0 || w.board[b] > w.board[latest])) latest = b;
        if (latest >= 0) return w.board_reason[latest];
        if (op.unit <= TENSOR) return s.free[op.unit] > now ? OTHER : READY;
        if (op.unit == SPECIAL) return s.free[SPECIAL] > now + 2 * op.busy ? ON_SPECIAL : READY;
        while (!s.queue.empty() && s.queue.front() <= now) s.queue.pop_front();
        return op.unit <= STORE && s.queue.size() >= m.depth ? ON_QUEUE : READY;
    }

    bool conflicts(Scheduler& s, const Warp& w, const Op& op) {
        int odd = 0, read = 0;
        for (int i = 0; i < 3; ++i) {
            const int r = op.source[i];
            if (r >= 0 && !(s.last == &w && s.cached[i] == r)) ++read, odd += r & 1;
            s.cached[i] = op.reuse >> i & 1 ? r : -1;
        }
        return read == 3 && odd % 3 == 0;
    }

    double memory(const Op& op, const Step& step, double start) {
        double passes = step.passes;
        if (op.unit == SHARED && m.wide && passes) passes = max(passes, op.width / 4.0);
        lsu = start + max(passes, 1.0);
        if (op.unit == SHARED || !passes) return lsu + m.shared;
        if (op.unit == STORE) {
            l2_out = max(l2_out, lsu) + step.sectors * 32 / m.l2_bytes;
            lsu = max(lsu, l2_out - m.miss);
            return l2_out;
        }
        double done = lsu + m.l1;
        if (step.sectors) {
            l2_in = max(l2_in, lsu - m.burst) + step.sectors * 32 / m.l2_bytes;
            l2_port = max(l2_port, lsu) + step.sectors * 32 / 64;
            dram = max(dram, lsu) + step.dram * 32 / m.dram_bytes;
            done = max({l2_in, l2_port, dram}) + (op.meets ? m.l2 : m.miss);
        }
        return returned = max(returned, done);  // loads come back in order
    }

    void issue(Scheduler& s, Warp& w) {
        const Step& step = *w.at++;
        const Op& op = ops[int(step.pc)];
        double read = now + 4, done = now + 6;
        int reason = OTHER, read_reason = OTHER;
        if (op.unit <= TENSOR) {
            s.free[op.unit] = now + op.busy + conflicts(s, w, op) * m.conflict;
            if (op.multiplies == multiplies) s.multiplying = now + op.busy;
            if (op.unit == TENSOR) done = now + m.tensor, reason = read_reason = ON_TENSOR;
        } else if (op.unit == SPECIAL) {
            const double start = max(now, s.free[SPECIAL]);
            s.free[SPECIAL] = start + op.busy;
            read = start + 4, done = start + m.special, reason = read_reason = ON_SPECIAL;
        } else if (op.unit <= STORE) {
            const double start = max({now, s.port, lsu});
            s.queue.push_back(start);
            read = (s.port = max({now, s.port, lsu - op.busy}) + op.busy) + 6;
            done = memory(op, step, start), w.drained = lsu;
            if (op.unit == STORE) w.stored = done;
            reason = op.unit == SHARED ? ON_SHARED : ON_GLOBAL, read_reason = ON_QUEUE;
        }
        if (op.writes < 6 && done > w.board[op.writes]) w.board[op.writes] = done, w.board_reason[op.writes] = reason;
        if (op.reads < 6 && read > w.board[op.reads]) w.board[op.reads] = read, w.board_reason[op.reads] = read_reason;
        w.next = now + max(op.stall, 1 + op.yields), w.next_reason = OTHER, s.last = &w;
        if (op.unit == CONTROL && op.meets) w.next = max(w.next, w.stored) + m.l2, w.next_reason = ON_BARRIER;
        Block& block = *w.block;
        if (w.at == w.end) --block.live, s.warps.erase(std::find(s.warps.begin(), s.warps.end(), &w));
        else if (w.at->pc != step.pc + 1) w.next += m.branch;
        if (op.unit == BARRIER) w.parked = true, ++block.arrived, block.last = max({block.last, now, w.drained});
        if (!block.arrived || block.arrived < block.live) return;
        block.arrived = 0;
        for (Scheduler& each : schedulers)
            for (Warp* other : each.warps)
                if (other->block == &block) other->parked = false, other->next = block.last + m.barrier, other->next_reason = ON_BARRIER;
    }

    void cycle(Scheduler& s, double* lost) {
        const int count = s.warps.size();
        const int last = std::find(s.warps.begin(), s.warps.end(), s.last) - s.warps.begin();
        Warp* chosen = m.policy < 2 && last < count && obstacle(s, *s.last) == READY ? s.last : nullptr;
        for (int i = 0; i < count && !chosen; ++i) {
            Warp* w = s.warps[m.policy == 0 ? i : m.policy == 1 ? count - 1 - i : (last + 1 + i) % count];
            if (obstacle(s, *w) == READY) chosen = w;
        }
        if (s.multiplying <= now && !(chosen && ops[int(chosen->at->pc)].multiplies == multiplies)) {
            if (!count) lost[NO_WARP] += 1;
            for (Warp* w : s.warps) {
                const int reason = obstacle(s, *w);
                lost[int(w->at->pc) * REASONS + (reason == READY ? OTHER : reason)] += 1.0 / count;
            }
        }
        if (chosen) issue(s, *chosen);
    }
};

extern "C" double simulate(const Op* ops, const Step* steps, const long* spans, const Machine* m, double* lost,
                           int warps, int blocks, int resident, int multiplies) {
    Sm sm{ops, *m, multiplies};
    std::vector<Block> slots(resident);
    std::deque<Warp> all;
    for (int started = 0, running = 1; running; ++sm.now) {
        running = 0;
        for (int slot = 0; slot < resident; ++slot) {
            if (!slots[slot].live && started < blocks) {
                slots[slot] = {warps}, ++started;
                for (int w = 0; w < warps; ++w) {
                    const long* span = spans + 2 * ((started - 1) * warps + w);
                    all.push_back({steps + span[0], steps + span[1], &slots[slot], sm.now + m->block});
                    sm.schedulers[(slot * warps + w) % 4].warps.push_back(&all.back());
                }
            }
            running += slots[slot].live;
        }
        for (Scheduler& s : sm.schedulers) sm.cycle(s, lost);
    }
    return max(sm.now, sm.l2_out);
}
