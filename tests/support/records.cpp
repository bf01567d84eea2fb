#include "support/records.hpp"

#include <Eigen/Core>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "fakequant/io/safetensors.hpp"

namespace fakequant::test {
namespace {

constexpr double kSumTolerance = 1e-5;

std::filesystem::path record_path(const std::string& peer) {
  const char* folder = std::getenv("FAKEQUANT_RECORDS");
  return std::filesystem::path(folder != nullptr ? folder : FAKEQUANT_TEST_DIR "/peers/records") /
         (peer + ".safetensors");
}

/// Reads a tensor that is stored as one of the listed types.
template <class T, class... Others>
std::vector<double> read_as(io::SafetensorsReader& reader, const io::TensorInfo& tensor) {
  if constexpr (sizeof...(Others) > 0) {
    if (tensor.dtype != detail::stored_dtype<T>()) return read_as<Others...>(reader, tensor);
  }
  return widened(reader.read<T>(tensor.name));
}

std::map<std::string, Array<double>> read_arrays(io::SafetensorsReader& reader, std::size_t index) {
  const std::string prefix = std::to_string(index) + "/";
  std::map<std::string, Array<double>> arrays;
  for (const io::TensorInfo& tensor : reader.tensors()) {
    if (tensor.name.compare(0, prefix.size(), prefix) != 0) continue;
    arrays[tensor.name.substr(prefix.size())] = {
        read_as<float, double, Eigen::half, Eigen::bfloat16, std::int8_t, std::uint8_t,
                std::int16_t, std::uint16_t, std::int32_t, std::uint32_t, std::int64_t>(reader,
                                                                                        tensor),
        tensor.shape};
  }
  return arrays;
}

std::variant<double, std::string> attribute_of(const nlohmann::json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>() ? 1.0 : 0.0;
  return value.get<double>();
}

template <class Fields>
const auto& field(const Fields& fields, const std::string& name) {
  const auto found = fields.find(name);
  if (found == fields.end()) throw std::out_of_range("the case has no field named " + name);
  return found->second;
}

/// Checks that `agree(i)` holds for every element, and shows the first for which it does not.
template <class Agree>
void check_each(const std::vector<double>& got, const std::vector<double>& want, Agree agree) {
  REQUIRE(got.size() == want.size());
  std::size_t differing = 0;
  std::ostringstream first;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (agree(i) || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (differing++ == 0) {
      first << std::setprecision(17) << "element " << i << " of " << got.size() << " is " << got[i]
            << ", not " << want[i];
    }
  }
  INFO(first.str());
  CHECK(differing == 0);
}

}  // namespace

std::string Case::label() const {
  std::ostringstream text;
  text << std::setprecision(9) << origin;
  for (const auto& [name, value] : attributes) {
    text << ' ' << name << '=';
    std::visit([&](const auto& held) { text << held; }, value);
  }
  return text.str();
}

bool Case::has(const std::string& name) const {
  return arrays.count(name) != 0 || attributes.count(name) != 0;
}

double Case::real(const std::string& name) const {
  return std::get<double>(field(attributes, name));
}

std::int64_t Case::integer(const std::string& name) const {
  return static_cast<std::int64_t>(real(name));
}

std::string Case::text(const std::string& name) const {
  return std::get<std::string>(field(attributes, name));
}

const Array<double>& Case::stored(const std::string& name) const { return field(arrays, name); }

std::vector<Case> cases(const std::string& peer, const std::string& op) {
  io::SafetensorsReader reader(record_path(peer));
  const auto record = nlohmann::json::parse(reader.metadata().at("record"));
  std::vector<Case> found;
  for (std::size_t index = 0; index < record.at("cases").size(); ++index) {
    const nlohmann::json& entry = record.at("cases")[index];
    if (entry.at("op").get<std::string>() != op) continue;
    Case& added = found.emplace_back();
    added.origin =
        detail::join({peer, " seed ", record.at("seed").dump(), " case ", index, " ", op});
    added.arrays = read_arrays(reader, index);
    for (const auto& item : entry.at("attributes").items()) {
      added.attributes[item.key()] = attribute_of(item.value());
    }
  }
  INFO("cases of " << op << " in " << record_path(peer));
  REQUIRE(!found.empty());
  return found;
}

void check_equal(const std::vector<double>& got, const std::vector<double>& want, Zeros zeros) {
  check_each(got, want, [&](std::size_t i) {
    return got[i] == want[i] &&
           (zeros == Zeros::alike || std::signbit(got[i]) == std::signbit(want[i]));
  });
}

void check_close(const std::vector<double>& got, const std::vector<double>& want,
                 const std::vector<double>& magnitudes) {
  REQUIRE(magnitudes.size() == want.size());
  check_each(got, want, [&](std::size_t i) {
    return std::abs(got[i] - want[i]) <= kSumTolerance * std::abs(magnitudes[i]);
  });
}

}  // namespace fakequant::test
