#include "dataset.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <utility>

namespace fashion {
namespace {

namespace fs = std::filesystem;

constexpr std::uint32_t label_magic = 0x801;
constexpr std::uint32_t image_magic = 0x803;
constexpr std::uint32_t max_items = 1'000'000;

/// An IDX file, past its magic number. zlib reads gzipped and plain files alike.
class IdxFile {
 public:
  IdxFile(fs::path path, std::uint32_t magic)
      : path_(std::move(path)), file_(gzopen(path_.string().c_str(), "rb"), gzclose) {
    if (!file_) fail("cannot be opened");
    if (read_word() != magic) fail("does not start like the IDX file that its name promises");
  }

  std::uint32_t read_word() {
    std::array<std::uint8_t, 4> bytes{};
    read(bytes.data(), bytes.size());
    std::uint32_t word = 0;
    for (const std::uint8_t byte : bytes) word = word << 8U | byte;
    return word;
  }

  std::uint32_t read_count() {
    const std::uint32_t count = read_word();
    if (count == 0 || count > max_items) {
      fail("announces " + std::to_string(count) + " items; 1 to " + std::to_string(max_items) +
           " are supported");
    }
    return count;
  }

  /// Reads the rest of the file. Reaching its end is what makes zlib verify the checksum.
  void read_body(std::uint8_t* bytes, std::size_t size) {
    read(bytes, size);
    if (gzgetc(file_.get()) != -1) fail("holds more data than its header announces");
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status != Z_OK) fail("is cut short or damaged");
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::runtime_error(path_.string() + " " + cause);
  }

 private:
  void read(std::uint8_t* bytes, std::size_t size) {
    if (gzfread(bytes, 1, size, file_.get()) != size) fail("is cut short or damaged");
  }

  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Some archivers unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
fs::path find_file(const fs::path& folder, const std::string& stem, const std::string& kind) {
  const std::string name = stem + "-" + kind;
  for (const std::string& candidate : {name + ".gz", name, stem + "." + kind}) {
    if (fs::is_regular_file(folder / candidate)) return folder / candidate;
  }
  throw std::runtime_error("found no " + name + "[.gz] in " + folder.string() +
                           "; name the folder of Fashion-MNIST with --data");
}

MatrixOf<std::uint8_t> load_images(const fs::path& path) {
  IdxFile file(path, image_magic);
  const std::uint32_t count = file.read_count();
  const std::uint32_t height = file.read_word();
  const std::uint32_t width = file.read_word();
  if (height != image_side || width != image_side) {
    file.fail("holds " + std::to_string(height) + "x" + std::to_string(width) +
              " images, not 28x28");
  }
  MatrixOf<std::uint8_t> pixels(count, pixel_count);
  file.read_body(pixels.data(), pixels.size());
  return pixels;
}

Labels load_labels(const fs::path& path, Eigen::Index image_count) {
  IdxFile file(path, label_magic);
  const std::uint32_t count = file.read_count();
  if (count != image_count) {
    file.fail("holds " + std::to_string(count) + " labels for " + std::to_string(image_count) +
              " images");
  }
  Labels labels(count);
  file.read_body(labels.data(), labels.size());
  const int largest = *std::max_element(labels.begin(), labels.end());
  if (largest >= class_count) file.fail("holds the label " + std::to_string(largest) + ", past 9");
  return labels;
}

}  // namespace

Dataset load_dataset(const fs::path& folder, const std::string& part) {
  Dataset data;
  data.pixels = load_images(find_file(folder, part + "-images", "idx3-ubyte"));
  data.labels = load_labels(find_file(folder, part + "-labels", "idx1-ubyte"), data.pixels.rows());
  return data;
}

}  // namespace fashion
