#include <memory>
#include <thread>

#include "tests/testing.h"
#include "tilefuse/c_api.h"
#include "tilefuse/generator.h"

namespace tilefuse::test {
namespace {

constexpr const char* kDecoder = TILEFUSE_SOURCE_DIR "/tests/command/exports/llama.onnx";

testing::AssertionResult is(tilefuse_status expected, tilefuse_status status, std::string_view words = "") {
  const std::string_view message = tilefuse_last_error();
  if (status == expected && message.contains(words)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << message;
}

testing::AssertionResult is_refused(tilefuse_status status, std::string_view words) {
  return is(TILEFUSE_INVALID_ARGUMENT, status, words);
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_compile_file(model.path().c_str(), nullptr, &plan)));
    ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_session_create(plan, nullptr, &session)));
  }
  ~CApi() override {
    tilefuse_plan_free(plan);
    tilefuse_session_free(session);
  }

  std::vector<float> run(const tilefuse_tensor& input) {
    EXPECT_TRUE(is(TILEFUSE_OK, tilefuse_session_run(session, &input, 1, &outputs, &count)));
    const auto* first = static_cast<const float*>(outputs[0].data);
    return {first, first + outputs[0].shape[0] * outputs[0].shape[1]};
  }

  const Model model{"(float[n, 2] x) => (y) { twice = Add(x, x)  y = Concat<axis = 0>(x, twice) }"};
  std::array<float, 2> values{1, 2};
  const Shape shape{1, 2};
  const tilefuse_tensor x{TILEFUSE_FLOAT32, 2, shape.data(), values.data()};
  tilefuse_plan* plan = nullptr;
  tilefuse_session* session = nullptr;
  const tilefuse_tensor* outputs = nullptr;
  size_t count = 0;
};

TEST_F(CApi, APlanHasItsModelsMetadataAndStrings) {
  const Folder folder;
  const auto file = folder.write("m.onnxtxt", R"(<opset_import: ["" : 21], metadata_props: ["stride": "32"]>
      m (int64 i) => (y) <string[2] labels = {"cat", "dog"}> { y = Gather(labels, i) })");
  tilefuse_plan_free(std::exchange(plan, nullptr));
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_compile_file(file.c_str(), nullptr, &plan)));
  for (const auto& [key, expected] :
       {std::pair<const char*, const char*>{"stride", "32"}, {"other", nullptr}}) {
    const char* value = "";
    ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_plan_metadata(plan, key, &value)));
    EXPECT_STREQ(value, expected);
  }
  const char* const* strings = nullptr;
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_plan_strings(plan, &strings, &count)));
  EXPECT_EQ(std::vector<std::string>(strings, strings + count), (std::vector<std::string>{"cat", "dog"}));
}

TEST_F(CApi, ASavedPlanDescribesItself) {
  const Folder folder;
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_plan_save(plan, (folder / "m.plan").c_str())));
  tilefuse_plan_free(std::exchange(plan, nullptr));
  const tilefuse_option options[] = {{"verify_weights", "1"}, {}};
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_plan_load((folder / "m.plan").c_str(), options, &plan)));
  const tilefuse_tensor_info* const* infos = nullptr;
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_plan_outputs(plan, &infos, &count)));
  ASSERT_EQ(count, 1);
  EXPECT_STREQ(infos[0]->name, "y");
  EXPECT_EQ(infos[0]->type, TILEFUSE_FLOAT32);
  EXPECT_EQ(Shape(infos[0]->shape, infos[0]->shape + infos[0]->rank), (Shape{-1, 2}));
  EXPECT_STREQ(infos[0]->formulas[0], "2*n");
}

TEST_F(CApi, AnOutputMayBeTheNextInputAndOutlivesThePlan) {
  tilefuse_plan_free(std::exchange(plan, nullptr));
  EXPECT_EQ(run(x), (std::vector<float>{1, 2, 2, 4}));
  EXPECT_EQ(run(outputs[0]), (std::vector<float>{1, 2, 2, 4, 2, 4, 4, 8}));
}

TEST_F(CApi, ItRunsIntoTheCallersMemory) {
  std::vector<float> result(4);
  const Shape square{2, 2};
  tilefuse_tensor y{TILEFUSE_FLOAT32, 2, shape.data(), result.data()};
  EXPECT_TRUE(is_refused(tilefuse_session_run_into(session, &x, 1, &y, 1), "its buffer is float32[1, 2]"));
  y.shape = square.data();
  EXPECT_TRUE(is(TILEFUSE_OK, tilefuse_session_run_into(session, &x, 1, &y, 1)));
  EXPECT_EQ(result, (std::vector<float>{1, 2, 2, 4}));
}

TEST_F(CApi, ABadTensorLeavesTheSessionUsable) {
  const Shape negative{-1, 2}, wide{1, 3};
  const std::pair<tilefuse_tensor, std::string_view> cases[] = {
      {{99, 2, shape.data(), x.data}, "input 0: 99 is no element type"},
      {{TILEFUSE_INT32, 2, shape.data(), x.data}, "int32"},
      {{x.type, 2, nullptr, x.data}, "shape is null"},
      {{x.type, 2, negative.data(), x.data}, "negative"},
      {{x.type, 2, wide.data(), x.data}, "'x'"},
      {{x.type, 2, shape.data(), nullptr}, "null"},
      {{x.type, 2, shape.data(), static_cast<char*>(x.data) + 1}, "aligned"}};
  for (const auto& [input, words] : cases)
    EXPECT_TRUE(is_refused(tilefuse_session_run(session, &input, 1, &outputs, &count), words));
  const tilefuse_tensor deep{x.type, 1000, shape.data(), x.data};
  EXPECT_TRUE(is(TILEFUSE_UNSUPPORTED, tilefuse_session_run(session, &deep, 1, &outputs, &count), "1000"));
  EXPECT_TRUE(is_refused(tilefuse_session_run(session, nullptr, 0, &outputs, &count), "input"));
  EXPECT_EQ(run(x), (std::vector<float>{1, 2, 2, 4}));
}

TEST_F(CApi, NoNullPointerIsFollowed) {
  tilefuse_generator* generator = nullptr;
  const tilefuse_tensor_info* const* infos = nullptr;
  const tilefuse_progress* const* progress = nullptr;
  const tilefuse_option no_value[] = {{"threads", nullptr}, {}};
  int64_t number = 0;
  int flag = 0;
  for (const tilefuse_status status : {tilefuse_load_plugin(nullptr),
                                       tilefuse_compile_file(nullptr, nullptr, &plan),
                                       tilefuse_compile_file("m", nullptr, nullptr),
                                       tilefuse_compile_bytes(nullptr, 5, nullptr, &plan),
                                       tilefuse_plan_load(nullptr, nullptr, &plan),
                                       tilefuse_plan_load("p", nullptr, nullptr),
                                       tilefuse_plan_save(nullptr, "p"),
                                       tilefuse_plan_save(plan, nullptr),
                                       tilefuse_plan_inputs(nullptr, &infos, &count),
                                       tilefuse_plan_inputs(plan, nullptr, &count),
                                       tilefuse_plan_outputs(plan, &infos, nullptr),
                                       tilefuse_session_create(nullptr, nullptr, &session),
                                       tilefuse_session_create(plan, no_value, &session),
                                       tilefuse_session_create(plan, nullptr, nullptr),
                                       tilefuse_session_run(nullptr, &x, 1, &outputs, &count),
                                       tilefuse_session_run(session, nullptr, 1, &outputs, &count),
                                       tilefuse_session_run(session, &x, 1, nullptr, &count),
                                       tilefuse_session_run_into(session, &x, 1, nullptr, 1),
                                       tilefuse_session_run_into(nullptr, &x, 1, &x, 1),
                                       tilefuse_generator_create(nullptr, nullptr, &generator),
                                       tilefuse_generator_add(nullptr, &number, 1, nullptr, &number),
                                       tilefuse_generator_cancel(nullptr, 0),
                                       tilefuse_generator_is_idle(nullptr, &flag),
                                       tilefuse_generator_step(nullptr, &progress, &count)}) {
    EXPECT_TRUE(is_refused(status, "is null"));
  }
  tilefuse_generator_free(nullptr);
}

TEST_F(CApi, EachFailureHasItsStatusAndEachThreadItsMessage) {
  tilefuse_plan* other = nullptr;
  const auto compile_with = [&](const char* name, const char* value) {
    const tilefuse_option options[] = {{name, value}, {}};
    return tilefuse_compile_file(model.path().c_str(), options, &other);
  };
  EXPECT_TRUE(is_refused(compile_with("colour", "1"), "no option 'colour'; the options are 'activations'"));
  EXPECT_TRUE(is_refused(compile_with("split_k", "2x"), "'split_k': '2x' is not an integer"));
  EXPECT_TRUE(is_refused(compile_with("fuse", "maybe"), "'maybe' is none of"));
  EXPECT_TRUE(is_refused(compile_with("dim", "m=2"), "no input has an axis named 'm'"));
  EXPECT_TRUE(is(TILEFUSE_INVALID_MODEL, tilefuse_compile_bytes("\xFF\xFF", 2, nullptr, &other),
                 "not an ONNX model"));
  EXPECT_TRUE(is(TILEFUSE_INVALID_PLAN, tilefuse_plan_load(model.path().c_str(), nullptr, &other)));
  EXPECT_TRUE(is(TILEFUSE_IO, tilefuse_plan_load("missing", nullptr, &other), "missing"));
  EXPECT_EQ(other, nullptr);
  std::jthread([] { EXPECT_STREQ(tilefuse_last_error(), ""); });
}

TEST_F(CApi, ASessionTakesASeed) {
  const Model noise("(float[n, 2] x) => (y) { y = RandomUniformLike(x) }");
  tilefuse_plan_free(std::exchange(plan, nullptr));
  tilefuse_session_free(std::exchange(session, nullptr));
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_compile_file(noise.path().c_str(), nullptr, &plan)));
  const tilefuse_option options[] = {{"seed", "7"}, {}};
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_session_create(plan, options, &session)));
  const Tensor expected = Session(noise.compile(), {.seed = 7}).run(Tensors{normal(shape)}).front();
  EXPECT_TRUE(std::ranges::equal(run(x), expected.elements<float>()));
}

TEST_F(CApi, ItGeneratesWhatCppDoesWithTheSeedThatItReports) {
  const std::string bytes = read_file(kDecoder);
  const tilefuse_option paged[] = {{"paged_kv", "true"}, {}};
  tilefuse_plan_free(std::exchange(plan, nullptr));
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_compile_bytes(bytes.data(), bytes.size(), paged, &plan)));
  tilefuse_generator* generator = nullptr;
  ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_generator_create(plan, nullptr, &generator)));
  const std::unique_ptr<tilefuse_generator, void (*)(tilefuse_generator*)> owner(generator,
                                                                                 tilefuse_generator_free);

  const Shape prompt{5, 9, 100};
  const tilefuse_option request[] = {{"max_new_tokens", "6"}, {"temperature", "0.75"}, {}};
  int64_t sequence = -1;
  EXPECT_TRUE(is_refused(tilefuse_generator_add(generator, nullptr, 0, request, &sequence), "empty"));
  ASSERT_TRUE(
      is(TILEFUSE_OK, tilefuse_generator_add(generator, prompt.data(), prompt.size(), request, &sequence)));
  Shape tokens;
  uint64_t seed = 0;
  const tilefuse_progress* const* progress = nullptr;
  for (int is_idle = 0; tilefuse_generator_is_idle(generator, &is_idle) == TILEFUSE_OK && !is_idle;) {
    ASSERT_TRUE(is(TILEFUSE_OK, tilefuse_generator_step(generator, &progress, &count)));
    ASSERT_EQ(count, 1);
    tokens.insert(tokens.end(), progress[0]->tokens, progress[0]->tokens + progress[0]->token_count);
    EXPECT_EQ(progress[0]->finish, tokens.size() == 6 ? TILEFUSE_FINISH_LENGTH : TILEFUSE_UNFINISHED);
    EXPECT_EQ(progress[0]->has_seed, 1);
    EXPECT_EQ(progress[0]->error, nullptr);
    seed = progress[0]->seed;
  }

  Generator same(compile(kDecoder, {.paged_kv = true}));
  same.add({.prompt = prompt, .max_new_tokens = 6, .temperature = 0.75, .seed = seed});
  Shape expected;
  while (!same.is_idle()) expected.push_back(same.step().at(0).tokens.at(0));
  EXPECT_EQ(tokens, expected);
}

}  // namespace
}  // namespace tilefuse::test
