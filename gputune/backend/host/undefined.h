// What a user's kernel does that C++ leaves undefined. The compiler's sanitizers find it, and call these handlers.
#pragma once

namespace gputune {

// The sanitizers' descriptions of a type, and of a place in the source.
struct CheckedType { unsigned short kind, info; };
struct Site {
    const char* file;
    unsigned line, column;
    const CheckedType *from, *to;  // of a conversion

    bool is_ours() const { return !__builtin_strncmp(file, __FILE__, sizeof __FILE__ - sizeof "undefined.h"); }
    void doubt(const char* what, bool goes_on = false) const { runtime->doubt(what, file, line, goes_on); }
};

}  // namespace gputune

#define GPUTUNE_HOOK(name, ...)                                    \
    void gputune##name(__VA_ARGS__) __asm__(#name);                \
    __attribute__((used, no_sanitize("thread"))) void gputune##name(__VA_ARGS__)
#define GPUTUNE_HANDLER(name, ...) GPUTUNE_HOOK(__ubsan_handle_##name, const gputune::Site& site, ##__VA_ARGS__)

GPUTUNE_HANDLER(type_mismatch_v1) { gputune::runtime->fail("a misaligned access on line", site.line); }
GPUTUNE_HANDLER(out_of_bounds) { gputune::runtime->fail("an index is outside a declared array on line", site.line); }
GPUTUNE_HANDLER(shift_out_of_bounds) { site.doubt("a shift by a negative count, or by the type's width or more"); }
GPUTUNE_HANDLER(divrem_overflow) { site.doubt("an integer division by zero, or one that overflows"); }

// It wraps, as the GPU's instructions do. But NVRTC takes `n + 1 > n` to be true, so a right output proves nothing.
#define GPUTUNE_OVERFLOW(name) \
    GPUTUNE_HANDLER(name##_overflow) { if (!site.is_ours()) site.doubt("a signed integer's overflow", true); }
GPUTUNE_OVERFLOW(add) GPUTUNE_OVERFLOW(sub) GPUTUNE_OVERFLOW(mul) GPUTUNE_OVERFLOW(negate)

// The thread sanitizer reports every access. Only the volatile ones are of interest.
#ifdef __SANITIZE_THREAD__
#define GPUTUNE_ACCESSES(bytes)                                                                              \
    GPUTUNE_HOOK(__tsan_read##bytes) {}                                                                      \
    GPUTUNE_HOOK(__tsan_write##bytes) {}                                                                     \
    GPUTUNE_HOOK(__tsan_volatile_read##bytes, void* at) { gputune::runtime->volatile_access(at, false); }    \
    GPUTUNE_HOOK(__tsan_volatile_write##bytes, void* at) { gputune::runtime->volatile_access(at, true); }
GPUTUNE_ACCESSES(1) GPUTUNE_ACCESSES(2) GPUTUNE_ACCESSES(4) GPUTUNE_ACCESSES(8) GPUTUNE_ACCESSES(16)
GPUTUNE_ACCESSES(_range) GPUTUNE_HOOK(__tsan_init) {} GPUTUNE_HOOK(__tsan_vptr_update) {}
#endif
