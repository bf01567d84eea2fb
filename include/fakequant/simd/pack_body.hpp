// Several registers side by side, as one lane type, so that one branch serves them all. scalar.hpp
// says what each function means.
//
// A function's instruction set cannot depend on a template argument. So pack.hpp includes this once
// for each set, in a namespace that has `Register` and `kRegisterBytes`, and with that set's
// attribute as FAKEQUANT_TARGET.

#define FAKEQUANT_UNARY(name) \
  FAKEQUANT_TARGET friend Pack name(const Pack& a) noexcept { return {kRaw, R::name(a.r[I])...}; }
#define FAKEQUANT_BINARY(name, primitive)                                    \
  FAKEQUANT_TARGET friend Pack name(const Pack& a, const Pack& b) noexcept { \
    return {kRaw, R::primitive(a.r[I], b.r[I])...};                          \
  }
#define FAKEQUANT_COMPARE(name, primitive)                                   \
  FAKEQUANT_TARGET friend Mask name(const Pack& a, const Pack& b) noexcept { \
    return {kRaw, R::primitive(a.r[I], b.r[I])...};                          \
  }
#define FAKEQUANT_TERNARY(name)                                                             \
  FAKEQUANT_TARGET friend Pack name(const Pack& a, const Pack& b, const Pack& c) noexcept { \
    return {kRaw, R::name(a.r[I], b.r[I], c.r[I])...};                                      \
  }

/// Marks the constructors that take registers.
enum Raw { kRaw };

// With a copy constructor of its own, a pack or a mask is passed through memory. In registers, it
// would be lost between a function that is built for the instruction set and one that is not.
#define FAKEQUANT_HOLDS(Self, Held)                                              \
  template <std::size_t>                                                         \
  using Part = const typename R::Held&;                                          \
  typename R::Held r[sizeof...(I)];                                              \
  Self() = default;                                                              \
  FAKEQUANT_TARGET Self(Raw /*tag*/, Part<I>... parts) noexcept : r{parts...} {} \
  FAKEQUANT_TARGET Self(const Self& other) noexcept : r{other.r[I]...} {}        \
  FAKEQUANT_TARGET Self& operator=(const Self& other) noexcept { /* NOLINT */    \
    ((r[I] = other.r[I]), ...);                                                  \
    return *this;                                                                \
  }

template <class T, std::size_t... I>
struct PackMask {
  using R = Register<T>;
  static constexpr int kStep = kRegisterBytes / sizeof(T);

  FAKEQUANT_HOLDS(PackMask, Mask)

  FAKEQUANT_TARGET static PackMask from_bitset(std::uint32_t bits) noexcept {
    return {kRaw, R::from_bitset(bits, I * kStep)...};
  }
  FAKEQUANT_TARGET friend std::uint32_t bitset(const PackMask& a) noexcept {
    return ((R::bitset(a.r[I]) << (I * kStep)) | ...);
  }
  FAKEQUANT_TARGET friend PackMask operator&(const PackMask& a, const PackMask& b) noexcept {
    return {kRaw, R::bit_and(a.r[I], b.r[I])...};
  }
  FAKEQUANT_TARGET friend PackMask operator|(const PackMask& a, const PackMask& b) noexcept {
    return {kRaw, R::bit_or(a.r[I], b.r[I])...};
  }
};

template <class T, std::size_t... I>
struct Pack : VectorLanes {
  using Element = T;
  using Mask = PackMask<T, I...>;
  using Doubles = Pack<double, 0>;  // one register of them
  using R = Register<T>;
  static constexpr int kStep = kRegisterBytes / sizeof(T);
  static constexpr int kWidth = kStep * sizeof...(I);
  /// AVX2 converts bfloat16 two registers at a time.
  static constexpr bool kPairsBFloat16 = kRegisterBytes == 32;
  /// Only AVX-512 narrows one register to bytes. The others need `to_low_bytes`.
  static constexpr bool kStoresBytes = kRegisterBytes == 64;

  FAKEQUANT_HOLDS(Pack, Type)

  FAKEQUANT_TARGET explicit Pack(T element) noexcept : r{((void)I, R::broadcast(element))...} {}

  /// They also load and store some other reals and integers.
  template <class Source>
  FAKEQUANT_TARGET static Pack load(const Source* from) noexcept {
    if constexpr (std::is_same_v<Source, MixedBFloat16>) {
      return {kRaw, R::load_of_two(from + I / 2 * 2 * kStep, I % 2 == 1)...};
    } else {
      return {kRaw, R::load(from + I * kStep)...};
    }
  }
  template <class Target>
  FAKEQUANT_TARGET void store(Target* to) const noexcept {
    if constexpr (kPairsBFloat16 &&
                  (std::is_same_v<Target, BFloat16> || std::is_same_v<Target, MixedBFloat16>)) {
      ((I % 2 == 0 ? R::store_two(to + I * kStep, r[I], r[I | 1]) : void()), ...);
    } else {
      (R::store(to + I * kStep, r[I]), ...);
    }
  }
#if defined(FAKEQUANT_STREAMS)
  FAKEQUANT_TARGET void stream(T* to) const noexcept { (R::stream(to + I * kStep, r[I]), ...); }
#endif
  FAKEQUANT_TARGET static Pack from_bits(BitsOf<T> bits) noexcept {
    return {kRaw, ((void)I, R::from_bits(bits))...};
  }

  FAKEQUANT_BINARY(operator+, add)
  FAKEQUANT_BINARY(operator-, subtract)
  FAKEQUANT_BINARY(operator*, multiply)
  FAKEQUANT_BINARY(operator/, divide)
  FAKEQUANT_COMPARE(operator<, less)
  FAKEQUANT_COMPARE(operator<=, less_equal)
  FAKEQUANT_COMPARE(operator==, equal)
  FAKEQUANT_BINARY(min, min)
  FAKEQUANT_BINARY(max, max)
  FAKEQUANT_BINARY(bit_and, bit_and)
  FAKEQUANT_BINARY(bit_or, bit_or)
  FAKEQUANT_BINARY(bit_subtract, bit_subtract)
  FAKEQUANT_TERNARY(fma)
  FAKEQUANT_TERNARY(add_product)
  FAKEQUANT_UNARY(shift_to_exponent)
  FAKEQUANT_UNARY(shift_from_exponent)
  FAKEQUANT_UNARY(round_half_even)
  FAKEQUANT_UNARY(floor)
  FAKEQUANT_UNARY(ceil)
  FAKEQUANT_UNARY(trunc)
  FAKEQUANT_UNARY(round_to_float)

  FAKEQUANT_TARGET friend Mask operator>(const Pack& a, const Pack& b) noexcept { return b < a; }
  FAKEQUANT_TARGET friend Mask operator>=(const Pack& a, const Pack& b) noexcept { return b <= a; }
  FAKEQUANT_TARGET friend Mask is_nan(const Pack& a) noexcept {
    return {kRaw, R::unordered(a.r[I], a.r[I])...};
  }
  FAKEQUANT_TARGET friend Pack select(const Mask& mask, const Pack& a, const Pack& b) noexcept {
    return {kRaw, R::select(mask.r[I], a.r[I], b.r[I])...};
  }
  FAKEQUANT_TARGET friend Pack keep(const Mask& mask, const Pack& a) noexcept {
    return {kRaw, R::bit_and(mask.r[I], a.r[I])...};
  }
  FAKEQUANT_TARGET friend Pack nan_where(const Mask& mask, const Pack& a) noexcept {
    return {kRaw, R::bit_or(mask.r[I], a.r[I])...};
  }
  FAKEQUANT_TARGET friend Pack count_up(const Mask& mask, const Pack& a) noexcept {
    return {kRaw, R::bit_subtract(a.r[I], mask.r[I])...};  // a set lane is -1
  }
  FAKEQUANT_TARGET friend Pack select_by_sign(const Pack& sign, const Pack& a,
                                              const Pack& b) noexcept {
    return {kRaw, R::select(R::sign_mask(sign.r[I]), a.r[I], b.r[I])...};
  }
  FAKEQUANT_TARGET friend Pack lookup(const float* table, int size, const Pack& index) noexcept {
    return {kRaw, R::lookup(table, size, index.r[I])...};
  }
  FAKEQUANT_TARGET friend Pack pick_of_eight(const float* eight, const Pack& index) noexcept {
    return {kRaw, R::pick_of_eight(eight, index.r[I])...};
  }

  template <std::size_t... J>
  FAKEQUANT_TARGET void tally(const PackMask<T, J...>& mask) noexcept {
    ((r[0] = R::bit_subtract(r[0], mask.r[J])), ...);
  }

  template <bool Highest>
  FAKEQUANT_TARGET T extreme_lane() const noexcept {
    typename R::Type all = r[0];
    ((all = I == 0 ? all : R::template extreme<Highest>(all, r[I])), ...);
    return R::template extreme_lane<Highest>(all);
  }

  /// Lane i is `four[indices[i]]`.
  FAKEQUANT_TARGET static Pack pick_of_four(const float* four,
                                            const std::int32_t* indices) noexcept {
    return {kRaw, R::pick_of_four(four, indices + I * kStep)...};
  }
  /// Lane i is the lowest, or the highest, of the i-th `kStep` floats, which must be finite.
  template <bool Highest>
  FAKEQUANT_TARGET static Pack extreme_of_each(const float* from) noexcept {
    return {kRaw, R::template extreme_of_each<Highest>(from + I * kStep * kStep)...};
  }

  /// Lane i is (a + c) + (b + d), for the i-th four doubles a, b, c and d.
  FAKEQUANT_TARGET static Pack sum_of_fours(const double* from) noexcept {
    return {kRaw, R::sum_of_fours(from + 4 * I * kStep)...};
  }

  /// Each two float lanes a and b that lie `Distance` apart become a + b and a - b.
  template <int Distance>
  FAKEQUANT_TARGET Pack butterfly() const noexcept {
    if constexpr (Distance < kStep) {
      constexpr std::uint32_t kUpper = 0xFFFFU / ((1U << Distance) + 1) << Distance;
      const auto upper = R::from_bitset(kUpper, 0);
      const auto signs = R::select(upper, R::broadcast(-1), R::broadcast(1));
      return {kRaw, R::add_product(R::template partner<Distance>(r[I]), r[I], signs)...};
    } else {
      constexpr std::size_t kApart = Distance / kStep;
      return {kRaw, ((I & kApart) == 0 ? R::add(r[I], r[I ^ kApart])
                                       : R::subtract(r[I ^ kApart], r[I]))...};
    }
  }

  template <class Body, class... Arguments>
  FAKEQUANT_TARGET __attribute__((flatten, noinline)) static auto outlined(
      const Arguments&... arguments) noexcept {
    return Body::run(arguments...);
  }
};

#undef FAKEQUANT_UNARY
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_COMPARE
#undef FAKEQUANT_TERNARY
#undef FAKEQUANT_HOLDS

template <class T, std::size_t... I>
Pack<T, I...> pack_of(std::index_sequence<I...>);

template <std::size_t Bytes>
struct RegistersFor {
  static_assert(Bytes <= kRegisterBytes || Bytes % kRegisterBytes == 0,
                "fakequant: these lanes would be wider than their loop expects");
  using Indices = std::make_index_sequence<(Bytes + kRegisterBytes - 1) / kRegisterBytes>;
};

struct Isa {
  static constexpr int kBytes = kRegisterBytes;

  /// So many lanes, or one register if that has more.
  template <class T, int Width>
  using Lanes = decltype(pack_of<T>(typename RegistersFor<Width * sizeof(T)>::Indices()));

  template <class Body, class... Arguments>
  FAKEQUANT_TARGET __attribute__((flatten, noinline)) static void enter(
      Arguments... arguments) noexcept {
    Body::template run<Isa>(arguments...);
  }
};
