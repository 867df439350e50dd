// The types of arrays. NVRTC comes with no headers, so the kernels include none but their own.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};

// The widest load that a thread can make.
struct alignas(16) Chunk {
  u32 words[4];
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::Type;

constexpr int WARP = 32;
