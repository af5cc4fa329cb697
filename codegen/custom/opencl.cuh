// OpenCL C's types and built-in functions, for CUDA. `cuda.py` puts `lm_` before the names of the
// types that CUDA has too, with other meanings. Whatever is missing here fails to compile.

typedef unsigned char uchar;
typedef unsigned short lm_ushort;
typedef unsigned int lm_uint;
typedef unsigned long long lm_ulong;

#define __OPENCL_VERSION__ 120
#define cl_khr_fp64 1
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define HUGE_VALF INFINITY
#define FLT_MAX 0x1.fffffep127f
#define MAXFLOAT FLT_MAX
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffu
#define LONG_MAX 0x7fffffffffffffffll
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 0xffffffffffffffffull
#define M_E 2.718281828459045
#define M_PI 3.141592653589793
#define M_LN2 0.6931471805599453
#define M_LOG2E 1.4426950408889634
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define M_E_F ((float)M_E)
#define M_PI_F ((float)M_PI)
#define M_LN2_F ((float)M_LN2)
#define M_LOG2E_F ((float)M_LOG2E)
#define M_SQRT2_F ((float)M_SQRT2)
#define M_SQRT1_2_F ((float)M_SQRT1_2)

// Work items

#define LM_AXIS(name, v, beyond) \
    inline size_t name(lm_uint d) { return d == 0 ? v.x : d == 1 ? v.y : d == 2 ? v.z : beyond; }
LM_AXIS(get_local_id, threadIdx, 0)
LM_AXIS(get_group_id, blockIdx, 0)
LM_AXIS(get_local_size, blockDim, 1)
LM_AXIS(get_num_groups, gridDim, 1)
inline size_t get_global_id(lm_uint d) {
    return get_group_id(d) * get_local_size(d) + get_local_id(d);
}
inline size_t get_global_size(lm_uint d) { return get_num_groups(d) * get_local_size(d); }
inline size_t get_global_offset(lm_uint) { return 0; }
inline lm_uint get_work_dim() { return 3; }

enum { CLK_LOCAL_MEM_FENCE = 1, CLK_GLOBAL_MEM_FENCE = 2 };
inline void barrier(int) { __syncthreads(); }
inline void mem_fence(int) { __threadfence(); }
#define work_group_barrier barrier
#define read_mem_fence mem_fence
#define write_mem_fence mem_fence

// Half precision is for storage. Arithmetic on it is done in float.

struct lm_half {
    lm_ushort bits;
    lm_half() = default;
    lm_half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};
inline float vload_half(size_t at, const lm_half* p) { return p[at]; }
inline void vstore_half(float x, size_t at, lm_half* p) { p[at] = x; }
#define vstore_half_rte vstore_half

// Vectors

namespace lm {
template <class T> struct same { typedef T type; };
#define LM_LIKE(T) typename lm::same<T>::type
template <int Bytes> struct mask;
template <> struct mask<1> : same<signed char> {};
template <> struct mask<2> : same<short> {};
template <> struct mask<4> : same<int> {};
template <> struct mask<8> : same<long long> {};

template <class T, int N> struct lanes { T at[N]; };
template <class T> struct lanes<T, 2> { union { T at[2]; struct { T x, y; }; }; };
template <class T> struct lanes<T, 3> { union { T at[4]; struct { T x, y, z; }; }; };
template <class T> struct lanes<T, 4> { union { T at[4]; struct { T x, y, z, w; }; }; };

template <class T, int N> struct vec;
template <class T, int N> struct part;
template <class T, int N> struct picked {
    typedef part<T, N> writable;
    typedef const vec<T, N> value;
    static writable at(T* const* places) { return writable(places); }
};
template <class T> struct picked<T, 1> {
    typedef T& writable;
    typedef const T value;
    static T& at(T* const* places) { return *places[0]; }
};
#define LM_EACH _Pragma("unroll") for (int i = 0; i < N; i++)

template <class T, int N> struct alignas(sizeof(T) * (N + N % 2)) vec : lanes<T, N> {
    vec() = default;
    vec(T x) { LM_EACH this->at[i] = x; }
    template <class A, class B, class... More> vec(const A& a, const B& b, const More&... more) {
        append(0, a, b, more...);
    }
    void append(int) {}
    template <class... More> void append(int first, T x, const More&... more) {
        this->at[first] = x;
        append(first + 1, more...);
    }
    template <int M, class... More> void append(int first, const vec<T, M>& v, const More&... more) {
        for (int i = 0; i < M; i++) this->at[first + i] = v.at[i];
        append(first + M, more...);
    }
    template <int... I> typename picked<T, sizeof...(I)>::writable pick() {
        T* places[] = {this->at + I...};
        return picked<T, sizeof...(I)>::at(places);
    }
    template <int... I> typename picked<T, sizeof...(I)>::value pick() const {
        return vec(*this).template pick<I...>();
    }
#define LM_HALF(name, place)                                                   \
    typename picked<T, (N + 1) / 2>::writable name() {                         \
        T* places[(N + 1) / 2];                                                \
        for (int i = 0; i < (N + 1) / 2; i++) places[i] = this->at + (place);  \
        return picked<T, (N + 1) / 2>::at(places);                             \
    }                                                                          \
    typename picked<T, (N + 1) / 2>::value name() const { return vec(*this).name(); }
    LM_HALF(lo, i) LM_HALF(hi, (N + 1) / 2 + i) LM_HALF(even, 2 * i) LM_HALF(odd, 2 * i + 1)
};

// Some lanes of a vector. It holds their values, and passes assignments on.
template <class T, int N> struct part : vec<T, N> {
    T* places[N];
    explicit part(T* const* chosen) { LM_EACH this->at[i] = *(places[i] = chosen[i]); }
    void operator=(const vec<T, N>& v) const { LM_EACH *places[i] = v.at[i]; }
    void operator=(const part& v) const { LM_EACH *places[i] = v.at[i]; }
    template <int... I> typename picked<T, sizeof...(I)>::value pick() const {
        return vec<T, N>::template pick<I...>();
    }
    template <class U> void operator+=(const U& v) const { *this = *this + v; }
    template <class U> void operator-=(const U& v) const { *this = *this - v; }
    template <class U> void operator*=(const U& v) const { *this = *this * v; }
    template <class U> void operator/=(const U& v) const { *this = *this / v; }
};
}  // namespace lm

#define LM_GENERIC template <class T, int N> inline
#define LM_VEC const lm::vec<T, N>&
#define LM_MASK typename lm::mask<sizeof(T)>::type
#define LM_MAP(R, element) { lm::vec<R, N> r; LM_EACH r.at[i] = element; return r; }
#define LM_UNARY(name, R, element) LM_GENERIC lm::vec<R, N> name(LM_VEC a) LM_MAP(R, element)
// Either operand may be a scalar.
#define LM_BINARY(name, R, element)                                                   \
    LM_GENERIC lm::vec<R, N> name(LM_VEC a, LM_VEC b) LM_MAP(R, element)              \
    LM_GENERIC lm::vec<R, N> name(LM_VEC a, LM_LIKE(T) b) { return name(a, lm::vec<T, N>(b)); } \
    LM_GENERIC lm::vec<R, N> name(LM_LIKE(T) a, LM_VEC b) { return name(lm::vec<T, N>(a), b); }
#define LM_ARITHMETIC(op)                                                             \
    LM_BINARY(operator op, T, a.at[i] op b.at[i])                                     \
    template <class T, int N, class U> inline lm::vec<T, N>& operator op##=(          \
        lm::vec<T, N>& a, const U& b) { return a = a op b; }
#define LM_COMPARISON(op) LM_BINARY(operator op, LM_MASK, -(a.at[i] op b.at[i]))
LM_ARITHMETIC(+) LM_ARITHMETIC(-) LM_ARITHMETIC(*) LM_ARITHMETIC(/) LM_ARITHMETIC(%)
LM_ARITHMETIC(&) LM_ARITHMETIC(|) LM_ARITHMETIC(^) LM_ARITHMETIC(<<) LM_ARITHMETIC(>>)
LM_COMPARISON(<) LM_COMPARISON(<=) LM_COMPARISON(>) LM_COMPARISON(>=)
LM_COMPARISON(==) LM_COMPARISON(!=) LM_COMPARISON(&&) LM_COMPARISON(||)
LM_UNARY(operator-, T, -a.at[i])
LM_UNARY(operator~, T, ~a.at[i])
LM_UNARY(operator!, LM_MASK, -!a.at[i])

#define LM_REINTERPRET(name, R)                                            \
    template <class T> inline R as_##name(T x) {                           \
        static_assert(sizeof(T) == sizeof(R), "as_ needs equal sizes");    \
        R r;                                                               \
        memcpy(&r, &x, sizeof r);                                          \
        return r;                                                          \
    }
#define LM_VECTOR(name, R, N)                                              \
    typedef lm::vec<R, N> lm_##name##N;                                    \
    LM_REINTERPRET(name##N, lm_##name##N)                                  \
    template <class T> inline lm_##name##N convert_##name##N(const lm::vec<T, N>& a) { \
        lm_##name##N r;                                                    \
        for (int i = 0; i < N; i++) r.at[i] = (R)a.at[i];                  \
        return r;                                                          \
    }
#define LM_TYPE(name, R)                                                   \
    LM_REINTERPRET(name, R)                                                \
    template <class T> inline R convert_##name(T x) { return (R)x; }       \
    LM_VECTOR(name, R, 2) LM_VECTOR(name, R, 3) LM_VECTOR(name, R, 4)      \
    LM_VECTOR(name, R, 8) LM_VECTOR(name, R, 16)
LM_TYPE(char, signed char) LM_TYPE(uchar, uchar) LM_TYPE(short, short) LM_TYPE(ushort, lm_ushort)
LM_TYPE(int, int) LM_TYPE(uint, lm_uint) LM_TYPE(long, long long) LM_TYPE(ulong, lm_ulong)
LM_TYPE(float, float) LM_TYPE(double, double)

#define LM_MOVE(N)                                                                     \
    template <class T> inline lm::vec<T, N> vload##N(size_t at, const T* p) {          \
        lm::vec<T, N> r;                                                               \
        for (int i = 0; i < N; i++) r.at[i] = p[at * N + i];                           \
        return r;                                                                      \
    }                                                                                  \
    template <class T> inline void vstore##N(const lm::vec<T, N>& v, size_t at, T* p) { \
        for (int i = 0; i < N; i++) p[at * N + i] = v.at[i];                           \
    }
LM_MOVE(2) LM_MOVE(3) LM_MOVE(4) LM_MOVE(8) LM_MOVE(16)

// Functions of scalars that CUDA lacks

#define LM_FLOATING(T)                                                                 \
    inline T mad(T a, T b, T c) { return fma(a, b, c); }                               \
    inline T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x == 0 ? x : 0; }             \
    inline T step(T edge, T x) { return x < edge ? 0 : 1; }                            \
    inline T degrees(T x) { return x * (T)(180 / M_PI); }                              \
    inline T radians(T x) { return x * (T)(M_PI / 180); }                              \
    inline T powr(T x, T y) { return x < 0 ? (T)NAN : pow(x, y); }                     \
    inline T pown(T x, int n) { return pow(x, (T)n); }                                 \
    inline T sincos(T x, T* c) { *c = cos(x); return sin(x); }                         \
    inline T dot(T a, T b) { return a * b; }                                           \
    inline T native_recip(T x) { return 1 / x; }                                       \
    inline T native_divide(T a, T b) { return a / b; }
LM_FLOATING(float) LM_FLOATING(double)
#define native_exp exp
#define native_exp2 exp2
#define native_log log
#define native_log2 log2
#define native_sin sin
#define native_cos cos
#define native_tan tan
#define native_sqrt sqrt
#define native_rsqrt rsqrt
#define native_powr powr

inline int mul24(int a, int b) { return __mul24(a, b); }
inline int mad24(int a, int b, int c) { return __mul24(a, b) + c; }
inline int mul_hi(int a, int b) { return __mulhi(a, b); }
inline lm_uint mul_hi(lm_uint a, lm_uint b) { return __umulhi(a, b); }
inline lm_ulong mul_hi(lm_ulong a, lm_ulong b) { return __umul64hi(a, b); }
inline long long mul_hi(long long a, long long b) { return __mul64hi(a, b); }
#define LM_INTEGER(T, U)                                                               \
    inline T clz(T x) { return __clzll((U)x) - (64 - 8 * sizeof x); }                  \
    inline T popcount(T x) { return __popcll((U)x); }                                  \
    inline T rotate(T x, T n) {                                                        \
        const int last = 8 * sizeof x - 1;                                             \
        return (U)x << (n & last) | (U)x >> (-n & last);                               \
    }
LM_INTEGER(signed char, uchar) LM_INTEGER(uchar, uchar)
LM_INTEGER(short, lm_ushort) LM_INTEGER(lm_ushort, lm_ushort)
LM_INTEGER(int, lm_uint) LM_INTEGER(lm_uint, lm_uint)
LM_INTEGER(long long, lm_ulong) LM_INTEGER(lm_ulong, lm_ulong)

// The same functions of vectors

#define LM_1(f) LM_UNARY(f, T, f(a.at[i]))
#define LM_2(f) LM_BINARY(f, T, f(a.at[i], b.at[i]))
#define LM_TEST(f) LM_UNARY(f, LM_MASK, f(a.at[i]) ? -1 : 0)
#define LM_3(f) LM_GENERIC lm::vec<T, N> f(LM_VEC a, LM_VEC b, LM_VEC c) \
    LM_MAP(T, f(a.at[i], b.at[i], c.at[i]))
LM_1(exp) LM_1(exp2) LM_1(exp10) LM_1(expm1) LM_1(log) LM_1(log2) LM_1(log10) LM_1(log1p)
LM_1(sin) LM_1(cos) LM_1(tan) LM_1(asin) LM_1(acos) LM_1(atan) LM_1(sinh) LM_1(cosh) LM_1(tanh)
LM_1(asinh) LM_1(acosh) LM_1(atanh) LM_1(erf) LM_1(erfc) LM_1(sqrt) LM_1(rsqrt) LM_1(cbrt)
LM_1(fabs) LM_1(floor) LM_1(ceil) LM_1(trunc) LM_1(rint) LM_1(round) LM_1(sign)
LM_1(degrees) LM_1(radians) LM_1(native_recip) LM_1(clz) LM_1(popcount)
LM_2(min) LM_2(max) LM_2(fmin) LM_2(fmax) LM_2(fmod) LM_2(pow) LM_2(powr) LM_2(atan2) LM_2(hypot)
LM_2(copysign) LM_2(step) LM_2(native_divide) LM_2(mul_hi) LM_2(rotate)
LM_3(fma) LM_3(mad)
LM_TEST(isnan) LM_TEST(isinf) LM_TEST(isfinite)

// Functions of either

template <class T, class U> inline auto clamp(const T& x, const U& low, const U& high) {
    return min(max(x, low), high);
}
template <class T, class U> inline auto mix(const T& a, const T& b, const U& t) {
    return a + (b - a) * t;
}
template <class T, class U> inline auto smoothstep(const U& low, const U& high, const T& x) {
    auto t = clamp((x - low) / (high - low), 0.0f, 1.0f);
    return t * t * (3.0f - 2.0f * t);
}
template <class T> inline T select(T a, T b, long long choose) { return choose ? b : a; }
template <class T, int N, class U>
inline lm::vec<T, N> select(LM_VEC a, LM_VEC b, const lm::vec<U, N>& choose)
    LM_MAP(T, (LM_MASK)choose.at[i] < 0 ? b.at[i] : a.at[i])
LM_GENERIC int any(LM_VEC a) { int r = 0; LM_EACH r |= a.at[i] < 0; return r; }
LM_GENERIC int all(LM_VEC a) { int r = 1; LM_EACH r &= a.at[i] < 0; return r; }
LM_GENERIC T dot(LM_VEC a, LM_VEC b) { T r = 0; LM_EACH r += a.at[i] * b.at[i]; return r; }
LM_GENERIC lm::vec<T, N> cross(LM_VEC a, LM_VEC b)
    LM_MAP(T, i == 3 ? 0 : a.at[(i + 1) % 3] * b.at[(i + 2) % 3] - a.at[(i + 2) % 3] * b.at[(i + 1) % 3])
template <class T> inline auto length(const T& a) { return sqrt(dot(a, a)); }
template <class T, class U> inline auto distance(const T& a, const U& b) { return length(a - b); }
template <class T> inline auto normalize(const T& a) { auto n = length(a); return a / (n ? n : 1); }
#define fast_length length
#define fast_distance distance
#define fast_normalize normalize

// Atomics

template <class T> inline T* lm_plain(volatile T* p) { return const_cast<T*>(p); }
// CUDA adds and exchanges 64-bit integers only as unsigned ones.
template <class T> inline T* lm_bits(volatile T* p) { return lm_plain(p); }
inline lm_ulong* lm_bits(volatile long long* p) { return (lm_ulong*)lm_plain(p); }
#define LM_ATOMIC(name, call)                                                              \
    template <class T> inline T atomic_##name(volatile T* p, LM_LIKE(T) x) { return call; } \
    template <class T> inline T atom_##name(volatile T* p, LM_LIKE(T) x) { return call; }
LM_ATOMIC(add, atomicAdd(lm_bits(p), x)) LM_ATOMIC(sub, atomicAdd(lm_bits(p), 0 - x))
LM_ATOMIC(xchg, atomicExch(lm_bits(p), x)) LM_ATOMIC(and, atomicAnd(lm_bits(p), x))
LM_ATOMIC(or, atomicOr(lm_bits(p), x)) LM_ATOMIC(xor, atomicXor(lm_bits(p), x))
LM_ATOMIC(min, atomicMin(lm_plain(p), x)) LM_ATOMIC(max, atomicMax(lm_plain(p), x))
template <class T> inline T atomic_inc(volatile T* p) { return atomic_add(p, 1); }
template <class T> inline T atomic_dec(volatile T* p) { return atomic_sub(p, 1); }
template <class T> inline T atomic_cmpxchg(volatile T* p, LM_LIKE(T) expected, LM_LIKE(T) x) {
    return atomicCAS(lm_bits(p), expected, x);
}
#define atom_inc atomic_inc
#define atom_dec atomic_dec
#define atom_cmpxchg atomic_cmpxchg
