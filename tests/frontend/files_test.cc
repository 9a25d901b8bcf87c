// Models as people really save them, and the ones that must be refused.
#include <fmt/format.h>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ErrorKind;
namespace fs = std::filesystem;

testing::AssertionResult is_refused(const std::string& graph, ErrorKind kind, const Strings& words,
                                    int opset = 17) {
  return fails([&] { Model(graph, opset).compile(); }, kind, words);
}

class ExternalData : public testing::Test {
 protected:
  // The weight is 10 and 20, one byte in, so that it is misaligned.
  const std::string data = "?" + bytes_of(tensor_of({2}, {10, 20}));
  const Folder folder;

  static std::string model(const std::string& location) {
    return fmt::format(R"(<ir_version: 10, opset_import: ["" : 17]> model (float[2] x) => (y)
      <float[2] w = ["location": "{}", "offset": "1", "length": "8"]> {{ y = Add(x, w) }})",
                       location);
  }
  static void expect_runs(const fs::path& path, const fs::path& data_folder = {}) {
    const Plan plan = compile(path, {.model = {.data_folder = data_folder}});
    EXPECT_EQ(values_of(Session(plan).run(Tensors{tensor_of({2}, {1, 2})})[0]),
              (std::vector<double>{11, 22}));
  }
};

TEST_F(ExternalData, IsReadFromUnderTheModelsFolder) {
  folder.write("mes modèles/sub/poids é.bin", data);
  expect_runs(folder.write("mes modèles/m.onnxtxt", model("sub/poids é.bin")));
}

TEST_F(ExternalData, IsFoundBesideAModelThatIsLinkedFromElsewhere) {
  folder.write("real/m.data", data);
  fs::create_symlink(folder.write("real/m.onnxtxt", model("m.data")), folder / "link.onnxtxt");
  expect_runs(folder / "link.onnxtxt");
}

TEST_F(ExternalData, IsRefusedOutsideTheFolder) {
  const fs::path outside = folder.write("inner-too/w.bin", data);
  fs::create_directories(folder / "inner");
  fs::create_symlink(outside, folder / "inner/link.bin");
  for (const std::string& location : Strings{"../inner-too/w.bin", outside, "link.bin"}) {
    EXPECT_TRUE(fails([&] { compile(folder.write("inner/m.onnxtxt", model(location))); }, kInvalidModel,
                      {location, "outside"}));
  }
}

TEST_F(ExternalData, IsRefusedIfMissingOrCutShort) {
  const fs::path path = folder.write("m.onnxtxt", model("w.bin"));
  EXPECT_TRUE(fails([&] { compile(path); }, kIo, {"w.bin", "No such file"}));
  folder.write("w.bin", data.substr(0, 8));
  EXPECT_TRUE(fails([&] { compile(path); }, kInvalidModel, {"w.bin", "cut short"}));
}

// A cache as huggingface_hub lays it out, in the folder `hub`.
class HubCache : public ExternalData {
 protected:
  enum class Storage : uint8_t { kCopy, kBlob, kSharedBlob };
  using enum Storage;

  HubCache() { folder.write("hub/blobs/.huggingface-shared-blobs", "1\n"); }

  static void link(const fs::path& path, const fs::path& target) {
    fs::create_directories(path.parent_path());
    fs::remove(path);
    fs::create_symlink(target.lexically_relative(path.parent_path()), path);
  }

  // Gives the file's path in the snapshot.
  fs::path download(const std::string& repository, const std::string& name, const std::string& content,
                    Storage storage) const {
    const std::string pointer = fmt::format("hub/{}/snapshots/c0ffee/{}", repository, name);
    if (storage == kCopy) return folder.write(pointer, content);
    const std::string hash = fmt::format("ab{:x}", std::hash<std::string>()(pointer));
    const std::string blob = fmt::format("hub/{}/blobs/{}", repository, hash);
    if (storage == kBlob) {
      folder.write(blob, content);
    } else {
      link(folder / blob, folder.write("hub/blobs/ab/" + hash, content));
    }
    link(folder / pointer, folder / blob);
    return folder / pointer;
  }
};

TEST_F(HubCache, DataIsFoundHoweverItAndTheModelAreStored) {
  fs::create_directory_symlink(folder / "hub", folder / "linked");
  int count = 0;
  for (const Storage of_model : {kCopy, kBlob, kSharedBlob}) {
    for (const Storage of_data : {kCopy, kBlob, kSharedBlob}) {
      for (const std::string subfolder : {"", "onnx/fp32/"}) {
        const std::string repository = fmt::format("models--owner--{}", count++);
        SCOPED_TRACE(repository);
        const fs::path path = download(repository, subfolder + "m.onnxtxt", model("./sub/m.data"), of_model);
        download(repository, subfolder + "sub/m.data", data, of_data);
        expect_runs(path);
        expect_runs(folder / "linked" / path.lexically_relative(folder / "hub"));
        link(folder / "project/m.onnxtxt", path);
        expect_runs(folder / "project/m.onnxtxt");
        expect_runs(folder.write("elsewhere/m.onnxtxt", model("sub/m.data")), path.parent_path());
      }
    }
  }
}

TEST_F(HubCache, DataOfAnotherRepositoryOrFolderIsRefused) {
  const fs::path secret = folder.write("secret", data);
  const fs::path other = download("models--other--name", "w", data, kBlob);
  const fs::path shared = download("models--other--name", "shared", data, kSharedBlob);
  for (const Storage storage : {kCopy, kBlob, kSharedBlob}) {
    const std::string repository = fmt::format("models--owner--{}", std::to_underlying(storage));
    const fs::path snapshot = download(repository, "above", data, storage).parent_path() / "onnx";
    const fs::path blobs = folder / "hub" / repository / "blobs";
    link(snapshot / "to_secret", secret);
    link(snapshot / "to_other", other);
    link(snapshot / "to_store", fs::canonical(shared));
    link(blobs / "forged", secret);
    link(snapshot / "to_forged", blobs / "forged");
    for (const std::string& location : Strings{"to_secret", "to_other", "to_store", "to_forged", "../above",
                                               shared, other.lexically_relative(snapshot)}) {
      const fs::path path = download(repository, "onnx/m.onnxtxt", model(location), storage);
      EXPECT_TRUE(fails([&] { compile(path); }, kInvalidModel, {"outside"}))
          << repository << ": " << location;
    }
    const fs::path path = download(repository, "m.onnxtxt", model(fs::canonical(shared).filename()), storage);
    EXPECT_TRUE(fails([&] { compile(path); }, kIo, {"No such file"}));
  }
}

TEST_F(HubCache, AnImitationGivesNoWayOut) {
  const fs::path path = download("archive", "m.onnxtxt", model("w"), kCopy);
  link(folder / "hub/archive/blobs", folder.write("private/key", data).parent_path());
  link(path.parent_path() / "w", folder / "hub/archive/blobs/key");
  EXPECT_TRUE(fails([&] { compile(path); }, kInvalidModel, {"outside"}));

  const fs::path unmarked = download("models--owner--name", "m.onnxtxt", model("w"), kBlob);
  download("models--owner--name", "w", data, kSharedBlob);
  fs::remove(folder / "hub/blobs/.huggingface-shared-blobs");
  EXPECT_TRUE(fails([&] { compile(unmarked); }, kInvalidModel, {"outside"}));
}

TEST(Files, WhatIsNoModelIsNamed) {
  const Folder folder;
  const std::string whole = read_file(TILEFUSE_SOURCE_DIR "/tests/command/exports/bert.onnx");
  for (const auto& [contents, word] : std::vector<std::pair<std::string, std::string>>{
           {"", "empty"},
           {whole.substr(0, 700), "cut short"},
           {"some text", "not an ONNX model"},
           {"<!doctype html>", "a web page"},
           {std::string("\x14\0\0\0ORTM", 8), ".ort format"},
           {"GGUF\x03", "a GGUF file"},
           {std::string("\x02\0\0\0\0\0\0\0{}", 10), "a safetensors file"},
           {"version https://git-lfs.github.com/spec/v1\n", "LFS"}}) {
    EXPECT_TRUE(fails([&] { compile(folder.write("m.onnx", contents)); }, kInvalidModel, {"m.onnx", word}));
  }
  EXPECT_TRUE(fails([&] { compile(folder / "."); }, kIo, {"folder"}));
  EXPECT_TRUE(is_refused("(float[1] x) => (y) { y = Neg(x }", kInvalidModel, {"model.onnxtxt", "line"}));
}

TEST(Files, TextFromAWindowsEditorIsRead) {
  const Folder folder;
  const auto path = folder.write("m.onnxtxt",
                                 "\xEF\xBB\xBF<ir_version: 8, opset_import: [\"\" : 17]>\r\ng (float[1] x) "
                                 "=> (y) {\r\n y = Neg(x)\r\n}\r\n");
  EXPECT_EQ(compile(path).report().steps.size(), 1);
}

TEST(Files, NodesMayBeUnsortedAndStoredShapesStale) {
  const Model model(
      "(float[n] x) => (float[1] y) <float[1] a> { y = Abs(a)  unread = acme.Wobble(x)  a = Neg(x) }");
  EXPECT_EQ(values_of(model.run({tensor_of({2}, {3, -4})})[0]), (std::vector<double>{3, 4}));
}

TEST(Files, EveryOpsetInRangeIsTaken) {
  const std::string graph =
      "(float[1, 2] x) => (y) <float[2, 1] w = {1, 2}> { p = MatMul(x, w)  y = LeakyRelu<alpha = 0.5>(p) }";
  for (int opset = 1; opset <= 28; ++opset) {
    EXPECT_EQ(values_of(Model(graph, opset).run({tensor_of({1, 2}, {2, -3})})[0]), std::vector<double>{-2});
  }
  EXPECT_TRUE(is_refused(graph, kUnsupported, {"opset 0"}, 0));
  EXPECT_TRUE(is_refused(graph, kUnsupported, {"opset 29"}, 29));
}

TEST(Files, AnInitializerAmongTheInputsIsAConstantUnlessKept) {
  const Model model("(float[1] x, float[1] w = {5}) => (y) { y = Add(x, w) }");
  EXPECT_EQ(values_of(model.run({tensor_of({1}, {1})})[0]), std::vector<double>{6});
  const Plan kept = model.compile({.model = {.keep_inputs = {"w"}}});
  EXPECT_EQ(values_of(Session(kept).run(Tensors{tensor_of({1}, {1}), tensor_of({1}, {2})})[0]),
            std::vector<double>{3});
  EXPECT_TRUE(fails([&] { model.compile({.model = {.keep_inputs = {"v"}}}); }, kInvalidArgument, {"'v'"}));
}

TEST(Files, OnlyAxesWithARealNameAreTiedTogether) {
  const auto graph = [](const std::string& axis) {
    return fmt::format("(float[{0}] a, float[{0}] b) => (y) {{ y = Concat<axis = 0>(a, b) }}", axis);
  };
  const Tensors in{normal({2}), normal({5})};
  for (const std::string unknown : {"?", "None", "-1"})
    EXPECT_EQ(Model(graph(unknown)).run(in)[0].shape(), Shape{7});
  EXPECT_TRUE(fails([&] { Model(graph("n")).run(in); }, kInvalidArgument, {"'b'", "[5]", "n 2"}));
  EXPECT_EQ(Model(graph("n")).compile({.model = {.dims = {{"n", 4}}}}).outputs()[0].shape[0].size, 8);
  EXPECT_TRUE(fails([&] { Model(graph("n")).compile({.model = {.dims = {{"m", 4}}}}); }, kInvalidArgument,
                    {"'m'", "'n'"}));
}

TEST(Functions, NestAndBindTheirAttributes) {
  const Model model(R"((float[1] x) => (y) { [outer] a = local.Twice<slope = 0.5>(x)  y = local.Leaky(a) }
    <domain: "local", opset_import: ["" : 17, "local" : 1]>
    Twice<slope>(x) => (y) { [one] a = local.Leaky<alpha: float = @slope>(x)  y = local.Leaky<alpha: float = @slope>(a) }
    <domain: "local", opset_import: ["" : 17]>
    Leaky<alpha: float = 0.25>(x) => (y) { [act] y = LeakyRelu<alpha: float = @alpha>(x) })");
  EXPECT_EQ(values_of(model.run({tensor_of({1}, {-32})})[0]), std::vector<double>{-2});
  EXPECT_EQ(model.compile().report().steps[0].nodes[0], "outer/one/act");
}

TEST(Functions, MayNotCallThemselves) {
  EXPECT_TRUE(is_refused(R"((float[1] x) => (y) { y = local.Loop(x) }
    <domain: "local", opset_import: ["local" : 1]> Loop(x) => (y) { y = local.Loop(x) })",
                         kInvalidModel, {"'Loop'", "calls itself"}));
}

TEST(Refusals, AllThatIsUnsupportedIsListedAtOnce) {
  EXPECT_TRUE(is_refused(R"((float[2] x, int64[2000] shape, complex64[1] z) => (b, c, d, z) {
      a = acme.Frobnicate(x)  b = acme.Wobble(a)  c = Relu<slope = 1>(x)  [shaper] d = Reshape(x, shape) })",
                         kUnsupported,
                         {"acme.Frobnicate", "acme.Wobble", "'slope'", "'shaper'", "COMPLEX64"}));
  EXPECT_TRUE(is_refused("(float[2] x) => (y) { y = Relu(x, x) }", kUnsupported, {"input 1"}));
  EXPECT_TRUE(is_refused("(float[2] x) => (y) { y, z = Relu(x) }", kUnsupported, {"output 1"}));
}

TEST(Refusals, BrokenGraphsNameTheFault) {
  EXPECT_TRUE(is_refused("(float[2] x) => (y) { a = Neg(y)  y = Neg(a) }", kInvalidModel, {"cycle"}));
  EXPECT_TRUE(is_refused("(float[2] x) => (y) { y = Add(x, nowhere) }", kInvalidModel, {"'nowhere'"}));
  EXPECT_TRUE(is_refused("(float[2] x) => (y) { y = Neg(x)  y = Abs(x) }", kInvalidModel, {"'y'", "twice"}));
  EXPECT_TRUE(is_refused("(float[n, 25] a, float[24, 3] b) => (y) { [mm] y = MatMul(a, b) }", kInvalidModel,
                         {"'mm'", "25", "24"}));
  EXPECT_TRUE(
      is_refused("(float[2] a, int32[2] b) => (y) { y = Add(a, b) }", kInvalidModel, {"float32", "int32"}));
  EXPECT_TRUE(is_refused("(float[2] x) => (y) <float[2] w = {1}> { y = Add(x, w) }", kInvalidModel,
                         {"'w'", "1 elements"}));
}

TEST(Refusals, HugeTensorsAreNeverAllocated) {
  for (const int64_t size : {int64_t{1} << 20, int64_t{1} << 31}) {
    EXPECT_TRUE(is_refused(fmt::format("(float[1] x) => (y) <int64[3] s = {{{0}, {0}, {0}}}> {{ z = "
                                       "ConstantOfShape(s)  y = Add(z, x) }}",
                                       size),
                           kOutOfMemory, {"bytes"}));
  }
}

}  // namespace
}  // namespace tilefuse::test
