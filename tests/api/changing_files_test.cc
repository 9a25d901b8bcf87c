// Another process may overwrite a model's files at any time.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

class ChangingFiles : public testing::Test {
 protected:
  static constexpr int64_t kCount = 4096;

  const Folder folder;
  const Tensor weights = normal({kCount});
  const std::filesystem::path data = folder.write("w.bin", bytes_of(weights));
  const std::filesystem::path model =
      folder.write("model.onnxtxt", R"(<ir_version: 10, opset_import: ["" : 17]>
        model (float[4096] x) => (y) <float[4096] w = ["location": "w.bin"]> { y = Mul(x, w) })");
  const Tensors ones{tensor_of({kCount}, std::vector(kCount, 1.0))};
};

TEST_F(ChangingFiles, AChangeWhileCompilingIsAnError) {
  for (const int64_t count : {int64_t{0}, kCount + 1}) {
    folder.write("w.bin", bytes_of(weights));
    const auto overwrite = [&](std::string_view stage, double /*fraction*/) {
      if (stage == "optimizing") folder.write("w.bin", bytes_of(normal({count})));
    };
    EXPECT_TRUE(
        fails([&] { compile(model, {.on_progress = overwrite}); }, ErrorKind::kIo, {"w.bin", "changed"}));
  }
}

TEST_F(ChangingFiles, APlanAndAReferenceKeepWhatTheyHaveRead) {
  const Plan plan = compile(model);
  const Reference reference(model);
  EXPECT_EQ(plan.sources(), (std::vector{model, std::filesystem::canonical(data)}));
  EXPECT_EQ(reference.sources(), plan.sources());
  for (const int64_t count : {kCount, int64_t{0}}) {
    folder.write("w.bin", bytes_of(normal({count})));
    EXPECT_EQ(values_of(Session(plan).run(ones)[0]), values_of(weights));
    EXPECT_EQ(values_of(reference.run(ones)[0]), values_of(weights));
  }
}

TEST_F(ChangingFiles, AFaultInTheProgramsOwnMappingStillEndsIt) {
  compile(model);
  const auto read_past_the_end = [&] {
    const int file = open(folder.write("empty", "").c_str(), O_RDONLY);
    _exit(*static_cast<volatile char*>(mmap(nullptr, 1, PROT_READ, MAP_PRIVATE, file, 0)));
  };
  // AddressSanitizer has a handler of its own, which exits.
  EXPECT_DEATH(read_past_the_end(), "");
}

}  // namespace
}  // namespace tilefuse::test
