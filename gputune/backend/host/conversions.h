// Casts and implicit conversions of a float that is out of the integer's range. A GPU saturates them.
//
// C++ cannot overload these. But the sanitizer calls a handler just before each, which leaves the GPU's result in a
// slot, and the assembler follows each of x86's four converting instructions with a look at its slot.
#pragma once

#if defined(__x86_64__) && !defined(__clang__)
// By whether the float has 64 bits, and then the instruction's result. An empty slot says that 0 becomes 0.
__attribute__((used)) static struct { unsigned long long operand, result; } gputune_slots[2][2] __asm__("gputune_slots");

// The code around it may rely on every other register, on the flags, and on 128 bytes below the stack.
__asm__(R"(
.local gputune_saved
.comm gputune_saved, 16, 16
.macro gputune_convert kind, slot, from, to
    movaps %xmm15, gputune_saved(%rip)
    mov\kind \from, %xmm15
    cvtt\kind\()2si %xmm15, \to
    lea -128(%rsp), %rsp
    pushfq
    ucomi\kind gputune_slots+16*\slot(%rip), %xmm15
    jne .Lgputune\@
    mov gputune_slots+16*\slot+8(%rip), \to
    xorps %xmm15, %xmm15
    movups %xmm15, gputune_slots+16*\slot(%rip)
.Lgputune\@:
    popfq
    lea 128(%rsp), %rsp
    movaps gputune_saved(%rip), %xmm15
.endm
.macro gputune_replace name, kind, slot
    .macro \name operands:vararg
        gputune_convert \kind, \slot, \operands
    .endm
.endm
.irp prefix, cvtt, vcvtt
    gputune_replace \prefix\()ss2sil, ss, 0
    gputune_replace \prefix\()ss2siq, ss, 1
    gputune_replace \prefix\()sd2sil, sd, 2
    gputune_replace \prefix\()sd2siq, sd, 3
.endr
)");

namespace gputune {

// A GPU makes an integer of 8 or 16 bits from the low bits of one of 32.
template <class From>
void saturate(From x, int bits, bool is_signed) {
    unsigned long long result;
    if (bits < 64) result = is_signed ? whole<int>(x, rz) : whole<unsigned>(x, rz);
    else result = is_signed ? whole<long long>(x, rz) : whole<unsigned long long>(x, rz);
    // x86 converts to signed integers only. It takes a wider one, or else sets the top bit apart.
    if (bits == 64 && !is_signed && x > 0) x -= From(1ull << 63), result ^= 1ull << 63;
    auto& slot = gputune_slots[sizeof(From) == 8][bits + !is_signed > 32];
    if (x != x) x = __builtin_huge_val();  // a NaN on either side passes for equal
    __builtin_memcpy(&slot.operand, &x, sizeof x);
    slot.result = result;
}

}  // namespace gputune

GPUTUNE_HANDLER(float_cast_overflow, unsigned long long value) {
    const int bits = 1 << site.to->info / 2, is_signed = site.to->info % 2;
    if (bits > 64 || site.from->info > 64) site.doubt("a conversion of a float that is out of the integer's range");
    if (site.from->info == 32) gputune::saturate(__uint_as_float(value), bits, is_signed);
    else gputune::saturate(__longlong_as_double(value), bits, is_signed);
}
#else
GPUTUNE_HANDLER(float_cast_overflow) { site.doubt("a conversion of a float that is out of the integer's range"); }
#endif
