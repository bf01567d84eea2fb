// Model folders and the indexes of sharded models.
#include <filesystem>
#include <string>
#include <vector>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

namespace {

namespace fs = std::filesystem;

const std::string kIndex = R"({"metadata": {"total_size": 24},
  "weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}})";

std::string save_named(const Scratch& scratch, const std::string& file, const Arguments& names) {
  fakequant::io::SafetensorsWriter writer;
  for (const std::string& name : names) writer.add(name, std::vector<float>{7, 1.5F});
  fs::create_directories(fs::path(scratch.path(file)).parent_path());
  writer.save(scratch.path(file));
  return scratch.path(file);
}

void save_shards(const Scratch& scratch) {
  save_named(scratch, "one.safetensors", {"a", "c"});
  save_named(scratch, "two.safetensors", {"b"});
}

json report_on(const std::string& path) {
  return report({path, "-f", "int4", "-g", "tensor", "-r", "floor", "--each-tensor"});
}

}  // namespace

TEST_CASE("a sharded model is read from its index or its folder, and counted once") {
  const Scratch scratch;
  save_shards(scratch);
  save_named(scratch, "consolidated.safetensors", {"a", "b", "c"});
  scratch.write("pytorch_model.bin.index.json", R"({"weight_map": {"a": "pytorch_model.bin"}})");
  const std::string index = scratch.write("model.safetensors.index.json", kIndex);
  const json whole = report_on(scratch.path("consolidated.safetensors"));
  for (const std::string& path : {index, scratch.path("")}) {
    const json all = report_on(path);
    CHECK(tensor_names(all) == Arguments{"a", "c", "b"});
    CHECK(all["total"]["schemes"] == whole["total"]["schemes"]);
  }
  CHECK_THAT(report_on(scratch.path(""))["notes"].dump(), ContainsSubstring("consolidated"));
}

TEST_CASE("the index decides which tensors belong to the model") {
  const Scratch scratch;
  save_shards(scratch);
  save_named(scratch, "two.safetensors", {"a", "b"});
  const json all = report_on(scratch.write("m.index.json", "\xef\xbb\xbf" + kIndex + "\r\n"));
  CHECK(tensor_names(all) == Arguments{"a", "c", "b"});
  CHECK(all["notes"] == json{"skipped a: it is in a shard but not in the index"});
}

TEST_CASE("other files beside the weights are passed over") {
  const Scratch scratch;
  save_named(scratch, "model/Model.SafeTensors", {"a", "b"});
  save_named(scratch, "model/checkpoint-1/model.safetensors", {"a", "b"});
  scratch.write("model/._Model.SafeTensors", "a resource fork");
  scratch.write("model/config.json", "{}");
  scratch.write("model/pytorch_model.bin", file_bytes(fixture("torch.pt")));
  const json all = report_on(scratch.path("model/"));
  CHECK(tensor_names(all) == Arguments{"a", "b"});
  CHECK(all["total"]["name"] == "model");
}

TEST_CASE("a folder of arrays is read, and so are the parts of a pipeline") {
  const Scratch scratch;
  const std::string unet = save_named(scratch, "unet/w.safetensors", {"a"});
  const std::string vae = save_named(scratch, "vae/w.safetensors", {"a"});
  CHECK(tensor_names(report_on(scratch.path(""))) == Arguments{unet + ":a", vae + ":a"});
  const std::string bytes = file_bytes(fixture("float32.npy"));
  const Arguments arrays{scratch.write("a.npy", bytes), scratch.write("b.NPY", bytes)};
  CHECK(tensor_names(report_on(scratch.path(""))) == arrays);
}

TEST_CASE("a Hugging Face cache is read through its links") {
  const Scratch scratch;
  save_named(scratch, "blobs/1", {"a", "c"});
  save_named(scratch, "blobs/2", {"b"});
  scratch.write("blobs/3", kIndex);
  save_named(scratch, "snapshots/abc/model.safetensors", {"old"});
  const std::string snapshot = scratch.path("snapshots/def/");
  fs::create_directory(snapshot);
  fs::create_symlink("../../blobs/1", snapshot + "one.safetensors");
  fs::create_symlink("../../blobs/2", snapshot + "two.safetensors");
  fs::create_symlink("../../blobs/3", snapshot + "model.safetensors.index.json");
  fs::create_symlink("../../blobs/absent", snapshot + "README.md");
  check_fails({scratch.path("")}, 1, "no main revision");
  fs::create_directory(scratch.path("refs"));
  scratch.write("refs/main", "def");
  for (const auto& path : {snapshot, snapshot + "model.safetensors.index.json", scratch.path("")}) {
    CHECK(tensor_names(report_on(path)) == Arguments{"a", "c", "b"});
  }
  check_fails({snapshot, "--json", snapshot + "model.safetensors.index.json"}, 1, "from this tool");
  CHECK(file_bytes(scratch.path("blobs/3")) == kIndex);
  fs::remove(scratch.path("blobs/2"));
  check_fails({snapshot}, 1, "two.safetensors: cannot open");
}

TEST_CASE("a bad index or folder is refused with the cause") {
  const Scratch scratch;
  scratch.write("pytorch_model.bin", file_bytes(fixture("torch.pt")));
  check_fails({scratch.path("")}, 1, "no .safetensors, .npy or .npz file");
  save_shards(scratch);
  const auto check_index = [&](const std::string& text, const std::string& cause) {
    check_fails({scratch.write("m.index.json", text)}, 1, cause);
  };
  check_index("", "empty");
  check_index(kIndex.substr(0, 50), "line 2");
  check_index("[1]", "no weight_map");
  check_index(R"({"weight_map": {"b": "one.safetensors"}})", "tensor \"b\" is not in");
  check_index(R"({"weight_map": {"a": "pytorch_model.bin"}})", "pickle");
  check_index(R"({"weight_map": {"a": "m.index.json"}})", "not a safetensors file");
  for (const std::string file : {"1", R"("")", R"("x/../../w")", R"("/w")"}) {
    check_index(R"({"weight_map": {"a": )" + file + "}}", "within the index's folder");
  }
  fs::resize_file(scratch.write("m.index.json", kIndex), (64 << 20) + 1);
  check_fails({scratch.path("m.index.json")}, 1, "limit of 64 MiB");
}
