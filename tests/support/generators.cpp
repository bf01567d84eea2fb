#include "support/generators.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <sstream>

namespace fakequant::test {
namespace {

/// Repeated, it is a huge finite value in every real type.
constexpr unsigned char kPadding = 0x7B;
constexpr std::int64_t kMargin = 48;  // keeps any element type aligned to 16 bytes
constexpr const char* kTypeNames[] = {"half",  "bfloat16", "float", "double", "int8", "uint8",
                                      "int16", "uint16",   "int32", "uint32", "int64"};

/// Calls `use` with a zero of the type that stores an element.
template <class Use>
void with_stored_type(Type type, Use use) {
  if (type == Type::float32) return use(float{});
  if (type == Type::float64) return use(double{});
  if (type == Type::int8) return use(std::int8_t{});
  if (type == Type::uint8) return use(std::uint8_t{});
  if (type == Type::int16) return use(std::int16_t{});
  if (type == Type::int32) return use(std::int32_t{});
  if (type == Type::uint32) return use(std::uint32_t{});
  if (type == Type::int64) return use(std::int64_t{});
  use(std::uint16_t{});
}

std::int64_t bytes_of(Type type) {
  std::int64_t bytes = 0;
  with_stored_type(type, [&](auto zero) { bytes = sizeof zero; });
  return bytes;
}

/// The format of a 16-bit real type, or null.
const FloatFormat* format_of(Type type) {
  if (type == Type::half) return &reference::kHalf;
  return type == Type::bfloat16 ? &reference::kBfloat16 : nullptr;
}

Shape random_shape(Dice& dice, Size size) {
  const bool large = size == Size::large;
  const auto rank = large || !dice.one_in(4) ? dice.between(1, 4) : dice.between(0, max_rank);
  const std::int64_t room = large ? dice.between(70'000, 150'000) : dice.pick({40, 600, 5000});
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    const std::int64_t left = std::max<std::int64_t>(room / shape.elements(), 1);
    const std::int64_t extent =
        rank > 4 ? dice.between(1, 3) : dice.pick({1,  2,  3,  3,  5,  8,   9,   16,  27,   31,
                                                   32, 33, 48, 64, 96, 100, 256, 300, 1024, 1057});
    const bool fills = axis == rank - 1 && (large || dice.one_in(3));
    shape.push_back(fills ? left + 1 : std::min(extent, left));
  }
  if (rank > 1)
    std::swap(shape[shape.rank() - 1], shape[static_cast<int>(dice.between(0, rank - 1))]);
  return shape;
}

Granularity random_granularity(Dice& dice, int rank) {
  if (rank == 0 || dice.one_in(8)) return per_tensor();
  const auto axis = static_cast<int>(dice.between(-rank, rank - 1));
  const auto extent = [&] {
    return dice.pick({1, 2, 3, 4, 8, 9, 16, 16, 32, 32, 33, 64, 128, 1500});
  };
  if (dice.one_in(3)) return per_channel(axis);
  if (dice.one_in(5)) return per_token();
  if (!dice.one_in(3)) return per_group(dice.one_in(2) ? -1 : axis, extent());
  Shape block;
  for (auto axes = dice.between(1, std::min(rank, 3)); axes > 0; --axes) block.push_back(extent());
  return per_block(block);
}

Shape random_strides(Dice& dice, const Shape& shape) {
  std::vector<int> inward(static_cast<std::size_t>(shape.rank()));
  std::iota(inward.begin(), inward.end(), 0);
  if (!dice.one_in(3)) std::reverse(inward.begin(), inward.end());
  if (dice.one_in(3)) {
    for (int i = 1; i < shape.rank(); ++i) std::swap(inward[i], inward[dice.between(0, i)]);
  }
  const bool gaps = dice.one_in(3);
  Shape strides = shape;
  std::int64_t stride = gaps && dice.one_in(3) ? 2 : 1;
  for (const int axis : inward) {
    strides[axis] = gaps && dice.one_in(3) ? -stride : stride;
    stride = stride * shape[axis] + (gaps && dice.one_in(2) ? dice.between(1, 3) : 0);
  }
  return strides;
}

Buffer random_input(Dice& dice, Type type, const Shape& shape, Shape strides) {
  if (shape.rank() > 0 && dice.one_in(10)) {
    strides[static_cast<int>(dice.between(0, shape.rank() - 1))] = 0;
  }
  return {type, shape, strides, dice.between(0, 7)};
}

bool is_wide(const Format& format) { return format.highest() - format.lowest() >= 0x1p24; }

Scheme random_scheme(Dice& dice, const Format& format, int rank) {
  Scheme scheme{format, random_granularity(dice, rank)};
  scheme.rounding = static_cast<Rounding>(dice.between(0, 6));
  scheme.convention = dice.pick({Convention::onnx, Convention::pytorch});
  if (format.kind() != FormatKind::integer) return scheme;
  const bool centred = format.lowest() < 0 && format.highest() > 0;
  if (format.bits() == 1 || (is_wide(format) && !centred) || dice.one_in(2)) {
    scheme.symmetry = Symmetry::affine;
  }
  if (dice.one_in(2)) return scheme;
  const auto rare = static_cast<Convention>(dice.between(2, 8));
  const bool has_zero_point = rare != Convention::paddle && rare != Convention::megengine_tqt;
  if (!has_zero_point && centred) scheme.symmetry = Symmetry::symmetric;
  if (has_zero_point || centred) scheme.convention = rare;
  return scheme;
}

reference::Group random_group(Dice& dice, const Scheme& scheme) {
  const Format& format = scheme.format;
  const int shift = format.kind() == FormatKind::integer ? 2 - format.bits() : 0;
  const double mantissa = dice.one_in(3) ? 1 : static_cast<float>(dice.uniform(1, 2));
  reference::Group group{std::ldexp(mantissa, static_cast<int>(dice.between(-4, 2)) + shift)};
  if (scheme.symmetry == Symmetry::symmetric) {
    group.zero_point = reference::middle(scheme);
  } else if (!is_wide(format)) {
    group.zero_point = static_cast<double>(dice.between(format.codes().qmin, format.codes().qmax));
    if (scheme.convention == Convention::pytorch_float_zero_point ||
        scheme.convention == Convention::megengine_lsq) {
      group.zero_point = static_cast<float>(group.zero_point + dice.uniform(-2, 2));
    }
  }
  return group;
}

/// A point on a level, midway to the next or anywhere between; often near an end, or past it.
double random_position(Dice& dice, const Format& format) {
  const double part = dice.one_in(2) ? dice.uniform(0, 1) : dice.pick({0.0, 0.5, 0.5});
  const auto [qmin, qmax] = format.codes();
  if (format.kind() == FormatKind::integer) {
    const std::int64_t level =
        dice.one_in(4) ? dice.pick({qmin, qmax}) + dice.between(-3, 2) : dice.between(qmin, qmax);
    return static_cast<double>(level) + part;
  }
  if (dice.one_in(8)) return dice.pick({format.lowest(), format.highest()}) * (1 + part / 2);
  const std::int64_t code = dice.between(0, qmax - 1);
  const auto level = [&](std::int64_t at) {
    if (format.kind() == FormatKind::codebook) return double{format.codebook_levels()[at]};
    const double value = reference::decode(format.floating(), at);
    return std::isfinite(value) ? value : 0;
  };
  return level(code) + (level(code + 1) - level(code)) * part;
}

double random_value(Dice& dice, const Format& format, const reference::Group& group, Data data) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (data == Data::wild && dice.one_in(25)) {
    return dice.pick(
               {kInfinity, std::numeric_limits<double>::quiet_NaN(), 3e38, 1e12, 1e-40, 0.0}) *
           dice.pick({1, -1});
  }
  const double value = (random_position(dice, format) - group.zero_point) * group.scale;
  if (data == Data::finite && std::abs(value) > 6e4) return 6e4;
  return value *
         (dice.one_in(4) ? dice.pick({1 - 0x1p-23, 1 + 0x1p-23, 1 - 0x1p-52, 1 + 0x1p-52}) : 1);
}

template <class Agree>
Verdict compare(const Values& got, const Values& want, Agree agree) {
  std::ostringstream text;
  text.precision(17);
  if (got.size() != want.size()) text << got.size() << " values, not " << want.size();
  for (std::size_t i = 0; got.size() == want.size() && i < got.size(); ++i) {
    if ((std::isnan(got[i]) && std::isnan(want[i])) || agree(i)) continue;
    text << "value " << i << " of " << got.size() << " is " << got[i] << ", not " << want[i];
    break;
  }
  return {text.str()};
}

template <class Entry>
Values field_of(const std::vector<Entry>& entries, double Entry::*field) {
  Values values(entries.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = entries[i].*field;
  return values;
}

}  // namespace

std::int64_t Dice::between(std::int64_t least, std::int64_t most) {
  return least +
         static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(most - least + 1));
}

double Dice::uniform(double least, double most) {
  return least + (most - least) * (static_cast<double>(engine_() >> 11) * 0x1p-53);
}

double Dice::normal() {
  double sum = 0;
  for (int i = 0; i < 12; ++i) sum += uniform(-0.5, 0.5);
  return sum;
}

std::vector<float> Dice::normals(std::size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(normal());
  return values;
}

Buffer::Buffer(Type type, const Shape& shape, const Shape& strides, std::int64_t misalignment)
    : type_(type), shape_(shape), strides_(strides) {
  std::int64_t before = kMargin + misalignment;
  std::int64_t after = kMargin;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    (strides[axis] < 0 ? before : after) += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  origin_ = before * bytes_of(type);
  memory_.assign(static_cast<std::size_t>((before + after) * bytes_of(type)), kPadding);
}

std::vector<std::int64_t> Buffer::byte_offsets() const {
  std::vector<std::int64_t> offsets{origin_};
  offsets.reserve(static_cast<std::size_t>(shape_.elements()));
  for (int axis = shape_.rank() - 1; axis >= 0; --axis) {
    const std::size_t inner = offsets.size();
    const std::int64_t stride = strides_[axis] * bytes_of(type_);
    offsets.resize(inner * shape_[axis]);
    for (std::size_t i = inner; i < offsets.size(); ++i) offsets[i] = offsets[i - inner] + stride;
  }
  return offsets;
}

void Buffer::assign(const Values& values) {
  const std::vector<std::int64_t> offsets = byte_offsets();
  const FloatFormat* format = format_of(type_);
  with_stored_type(type_, [&](auto stored) {
    using Stored = decltype(stored);
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      stored = format == nullptr ? static_cast<Stored>(values.at(i))
                                 : static_cast<Stored>(reference::encode(
                                       *format, reference::narrow(type_, values.at(i))));
      std::memcpy(&memory_[offsets[i]], &stored, sizeof stored);
    }
  });
}

Values Buffer::values() const {
  const std::vector<std::int64_t> offsets = byte_offsets();
  const FloatFormat* format = format_of(type_);
  Values values(offsets.size());
  with_stored_type(type_, [&](auto stored) {
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      std::memcpy(&stored, &memory_[offsets[i]], sizeof stored);
      values[i] = format == nullptr ? static_cast<double>(stored)
                                    : reference::decode(*format, static_cast<std::int64_t>(stored));
    }
  });
  return values;
}

bool Buffer::padding_is_intact() const {
  std::vector<unsigned char> rest(memory_.begin(), memory_.end());
  with_stored_type(type_, [&](auto stored) {
    for (const std::int64_t offset : byte_offsets())
      std::memset(&rest[offset], kPadding, sizeof stored);
  });
  return rest == std::vector<unsigned char>(rest.size(), kPadding);
}

Buffer dense_buffer(Type type, const Shape& shape) {
  Shape strides = shape;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = axis == shape.rank() - 1 ? 1 : strides[axis + 1] * shape[axis + 1];
  }
  return {type, shape, strides};
}

Buffer random_buffer(Dice& dice, Type type, const Buffer& usual) {
  const Shape& strides = usual.strides();
  const bool follows = !dice.one_in(3) && std::count(strides.begin(), strides.end(), 0) == 0;
  return {type, usual.shape(), follows ? strides : random_strides(dice, usual.shape()),
          dice.between(0, 7)};
}

Type companion_type(Dice& dice, Type type) {
  if (type == Type::float64 || !dice.one_in(3)) return type;
  return dice.pick({Type::half, Type::bfloat16, Type::float32});
}

Type code_type(Dice& dice, const Format& format) {
  for (;;) {
    const auto type = static_cast<Type>(dice.between(4, 10));
    const bool is_signed = static_cast<int>(type) % 2 == 0;
    const double count = std::exp2(8.0 * static_cast<double>(bytes_of(type)));
    const double lowest = is_signed ? -count / 2 : 0;
    if (lowest <= static_cast<double>(format.codes().qmin) &&
        static_cast<double>(format.codes().qmax) < lowest + count) {
      return type;
    }
  }
}

Format random_integer_format(Dice& dice, int most_bits) {
  if (dice.one_in(6)) {
    const std::int64_t qmin = dice.between(-130, 5);
    return IntFormat{qmin, qmin + dice.between(1, 260)};
  }
  const auto bits = static_cast<int>(dice.between(1, dice.one_in(2) ? 8 : most_bits));
  return dice.one_in(2) ? qint(bits) : quint(bits);
}

Format random_named_float(Dice& dice) {
  return dice.pick({float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, float8_e5m2fnuz, float6_e3m2fn,
                    float6_e2m3fn, float4_e2m1fn});
}

Format random_float_format(Dice& dice) {
  if (dice.one_in(3)) return random_named_float(dice);
  const auto exponent = static_cast<int>(dice.between(1, 8));
  const auto mantissa = static_cast<int>(dice.between(0, dice.one_in(4) ? 23 - exponent : 4));
  auto specials = static_cast<FloatSpecials>(dice.between(0, 3));
  if (exponent == 8) specials = FloatSpecials::ieee;
  if (exponent + mantissa == 1) specials = FloatSpecials::none;
  FloatFormat format{exponent, mantissa, specials};
  if (exponent < 8 && dice.one_in(4)) format.bias += static_cast<int>(dice.between(-3, 5));
  return format;
}

Format random_codebook(Dice& dice) {
  if (dice.one_in(4)) return nf4;
  std::vector<float> levels(dice.pick({2, 3, 4, 7, 8, 9, 16, 17, 33, 100, 255, 256}));
  double level = std::round(dice.uniform(-0.6, 0.1) * static_cast<double>(levels.size())) / 8;
  for (float& entry : levels) {
    entry = static_cast<float>(level);
    level += dice.one_in(2) ? 0.125 : dice.uniform(0.01, 0.25);
  }
  return Codebook(levels);
}

std::string Problem::label() const {
  return to_string(scheme) + " on " + to_string(shape()) + " " +
         kTypeNames[static_cast<int>(x.type())] + " with strides " + to_string(x.strides());
}

std::vector<reference::Outcome> Problem::outcomes() const {
  const Values values = x.values();
  std::vector<reference::Outcome> all(values.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    all[i] = reference::quantize(scheme, x.type(), values[i], params[group[i]],
                                 noise.empty() ? 0 : noise[i]);
  }
  return all;
}

Problem random_problem(Dice& dice, const Format& format, Size size, Data data) {
  const Shape shape = random_shape(dice, size);
  const Scheme scheme = random_scheme(dice, format, shape.rank());
  const Type type = dice.pick(
      {Type::half, Type::bfloat16, Type::float32, Type::float32, Type::float32, Type::float64});
  const Buffer x = random_input(dice, type, shape, random_strides(dice, shape));
  const Shape dy_strides = random_buffer(dice, type, x).strides();
  Problem problem{scheme,
                  x,
                  random_input(dice, companion_type(dice, type), shape, dy_strides),
                  reference::groups(scheme.granularity, shape),
                  {}};
  problem.params.resize(reference::grid(scheme.granularity, shape).elements());
  for (reference::Group& group : problem.params) group = random_group(dice, scheme);

  Values values(problem.group.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = random_value(dice, format, problem.params[problem.group[i]], data);
  }
  problem.x.assign(values);
  for (double& value : values) value = dice.uniform(-2, 2);
  problem.dy.assign(values);
  return problem;
}

Values column(const std::vector<reference::Outcome>& outcomes, double reference::Outcome::*field) {
  return field_of(outcomes, field);
}

Values column(const std::vector<reference::Group>& groups, double reference::Group::*field) {
  return field_of(groups, field);
}

Values passed(const std::vector<reference::Outcome>& outcomes, Values dy) {
  for (std::size_t i = 0; i < dy.size(); ++i) dy[i] = outcomes.at(i).inside ? dy[i] : 0;
  return dy;
}

std::ostream& operator<<(std::ostream& out, const Verdict& verdict) {
  return out << (verdict ? "no difference" : verdict.difference);
}

Verdict same_bits(const Values& got, const Values& want) {
  return compare(got, want, [&](std::size_t i) {
    return got[i] == want[i] && std::signbit(got[i]) == std::signbit(want[i]);
  });
}

Verdict same_values(const Values& got, const Values& want) {
  return compare(got, want, [&](std::size_t i) { return got[i] == want[i]; });
}

Verdict within(const Values& got, const Values& want, const Values& magnitudes, double tolerance) {
  return compare(got, want, [&](std::size_t i) {
    return std::abs(got[i] - want[i]) <= tolerance * std::abs(magnitudes.at(i));
  });
}

}  // namespace fakequant::test
