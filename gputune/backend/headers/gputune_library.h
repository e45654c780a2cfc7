// The templates of C++'s library that device code uses.
#pragma once

#ifdef __CUDACC_RTC__
#include <gputune_libcudacxx.h>

#include <cuda/std/array>
#include <cuda/std/limits>
#include <cuda/std/tuple>
#include <cuda/std/type_traits>
#include <cuda/std/utility>

// One by one: after `using namespace std`, libcu++'s abs and sqrt would clash with NVRTC's. It has move and forward too.
#define GPUTUNE_NAME(name) using ::cuda::std::name;
#define GPUTUNE_VALUE(name) GPUTUNE_NAME(name) GPUTUNE_NAME(name##_v)
#define GPUTUNE_TYPE(name) GPUTUNE_NAME(name) GPUTUNE_NAME(name##_t)
#define GPUTUNE_ABLE(name) GPUTUNE_VALUE(is_##name) GPUTUNE_VALUE(is_trivially_##name) GPUTUNE_VALUE(is_nothrow_##name)
namespace std {
GPUTUNE_NAME(array) GPUTUNE_NAME(numeric_limits) GPUTUNE_NAME(pair) GPUTUNE_NAME(make_pair) GPUTUNE_NAME(tuple)
GPUTUNE_NAME(make_tuple) GPUTUNE_NAME(tie) GPUTUNE_NAME(forward_as_tuple) GPUTUNE_NAME(tuple_cat)
GPUTUNE_NAME(get) GPUTUNE_NAME(ignore) GPUTUNE_NAME(swap) GPUTUNE_NAME(exchange) GPUTUNE_NAME(declval)
GPUTUNE_NAME(as_const) GPUTUNE_NAME(integer_sequence) GPUTUNE_NAME(index_sequence) GPUTUNE_NAME(make_integer_sequence)
GPUTUNE_NAME(make_index_sequence) GPUTUNE_NAME(index_sequence_for) GPUTUNE_NAME(integral_constant)
GPUTUNE_NAME(bool_constant) GPUTUNE_NAME(true_type) GPUTUNE_NAME(false_type) GPUTUNE_NAME(void_t)
GPUTUNE_NAME(nullptr_t) GPUTUNE_NAME(byte)
GPUTUNE_VALUE(is_same) GPUTUNE_VALUE(is_void) GPUTUNE_VALUE(is_null_pointer) GPUTUNE_VALUE(is_integral)
GPUTUNE_VALUE(is_floating_point) GPUTUNE_VALUE(is_arithmetic) GPUTUNE_VALUE(is_signed) GPUTUNE_VALUE(is_unsigned)
GPUTUNE_VALUE(is_array) GPUTUNE_VALUE(is_enum) GPUTUNE_VALUE(is_union) GPUTUNE_VALUE(is_class)
GPUTUNE_VALUE(is_function) GPUTUNE_VALUE(is_pointer) GPUTUNE_VALUE(is_reference) GPUTUNE_VALUE(is_lvalue_reference)
GPUTUNE_VALUE(is_rvalue_reference) GPUTUNE_VALUE(is_member_pointer) GPUTUNE_VALUE(is_fundamental)
GPUTUNE_VALUE(is_scalar) GPUTUNE_VALUE(is_object) GPUTUNE_VALUE(is_compound) GPUTUNE_VALUE(is_const)
GPUTUNE_VALUE(is_volatile) GPUTUNE_VALUE(is_trivial) GPUTUNE_VALUE(is_trivially_copyable)
GPUTUNE_VALUE(is_standard_layout) GPUTUNE_VALUE(is_pod) GPUTUNE_VALUE(is_empty) GPUTUNE_VALUE(is_polymorphic)
GPUTUNE_VALUE(is_abstract) GPUTUNE_VALUE(is_final) GPUTUNE_VALUE(is_aggregate) GPUTUNE_VALUE(is_base_of)
GPUTUNE_VALUE(is_convertible) GPUTUNE_VALUE(is_invocable) GPUTUNE_VALUE(is_invocable_r) GPUTUNE_VALUE(conjunction)
GPUTUNE_VALUE(disjunction) GPUTUNE_VALUE(negation) GPUTUNE_VALUE(alignment_of) GPUTUNE_VALUE(rank) GPUTUNE_VALUE(extent)
GPUTUNE_ABLE(constructible) GPUTUNE_ABLE(default_constructible) GPUTUNE_ABLE(copy_constructible)
GPUTUNE_ABLE(move_constructible) GPUTUNE_ABLE(assignable) GPUTUNE_ABLE(copy_assignable) GPUTUNE_ABLE(move_assignable)
GPUTUNE_ABLE(destructible)
GPUTUNE_TYPE(enable_if) GPUTUNE_TYPE(conditional) GPUTUNE_TYPE(decay) GPUTUNE_TYPE(common_type)
GPUTUNE_TYPE(underlying_type) GPUTUNE_TYPE(invoke_result) GPUTUNE_TYPE(make_signed) GPUTUNE_TYPE(make_unsigned)
GPUTUNE_TYPE(aligned_storage) GPUTUNE_NAME(tuple_element_t) GPUTUNE_TYPE(remove_cv) GPUTUNE_TYPE(remove_const)
GPUTUNE_TYPE(remove_volatile) GPUTUNE_TYPE(remove_reference) GPUTUNE_TYPE(remove_pointer) GPUTUNE_TYPE(remove_extent)
GPUTUNE_TYPE(remove_all_extents) GPUTUNE_TYPE(add_cv) GPUTUNE_TYPE(add_const) GPUTUNE_TYPE(add_volatile)
GPUTUNE_TYPE(add_pointer) GPUTUNE_TYPE(add_lvalue_reference) GPUTUNE_TYPE(add_rvalue_reference)
#if __cplusplus >= 201703
GPUTUNE_NAME(apply) GPUTUNE_NAME(tuple_size_v)
#endif
#if __cplusplus >= 202002
GPUTUNE_TYPE(remove_cvref) GPUTUNE_TYPE(type_identity)
#endif
}
#else
#include <array>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>
#endif
