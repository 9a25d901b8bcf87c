#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <ranges>

#include "cli/display.h"
#include "cli/python_package.h"
#include "cli/quantization.h"
#include "cli/verbs.h"
#include "support/text_options.h"
#include "tilefuse/operator.h"
#include "tilefuse/version.h"

namespace tilefuse::cli {
namespace {

constexpr int kBadUsage = 2;

// Runs `parse`, and has its failure reported as a malformed flag.
void parse_flag(const std::string& flag, const std::function<void()>& parse) {
  try {
    parse();
  } catch (const Error& error) {
    throw CLI::ValidationError(flag, error.what());
  }
}

std::vector<int64_t> parse_tokens(const std::string& flag, const std::string& text) {
  std::vector<int64_t> tokens;
  for (const auto part : std::views::split(text, ',')) {
    const std::string word = CLI::detail::trim_copy(std::string(part.begin(), part.end()));
    parse_flag(flag, [&] {
      with_context("each token is a number, as in 1,2,3",
                   [&] { tokens.push_back(parse_number<int64_t>(word)); });
    });
  }
  return tokens;
}

// CLI::Range lets NaN through.
CLI::Validator real_within(double low, double high) {
  const auto refuse_nan = [](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? fmt::format("{} is not a number", quote(text))
                                                          : "";
  };
  return CLI::Range(low, high) & CLI::Validator(refuse_nan, "");
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", [] {
      const std::vector<std::string> found = modules();
      return fmt::format("tilefuse {}\nplan format: {}\ninstruction set: {}\nmodules: {}", version(),
                         plan_format_version(), instruction_set(),
                         found.empty() ? "none" : fmt::to_string(fmt::join(found, ", ")));
    });
    app_.require_subcommand(0, 1);
    add_compile();
    add_run();
    add_inspect();
    add_compare();
    add_check();
    add_bench();
    add_generate();
    add_verb_of_package("chat", "Talk to a language model");
    add_verb_of_package("serve", "Serve a model over HTTP");
  }

  int execute(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kBadUsage;
    }
    if (names_checkpoint(arguments_.file))
      throw NeedsPackage(
          fmt::format("{} is no file, so it is taken for a checkpoint", quote(arguments_.file.string())));
    for (const std::string& library : plugins_) load_plugin(library);
    if (verb_) return verb_(arguments_);
    fmt::print(stderr, "{}", app_.help());
    return kBadUsage;
  }

 private:
  CLI::App& add_verb(const std::string& name, const std::string& description, int (*verb)(const Arguments&)) {
    CLI::App& added = *app_.add_subcommand(name, description)->callback([this, verb] { verb_ = verb; });
    add_repeated(added, "--plugin", "FILE", "A shared library of custom operators",
                 [this](const std::string& library) { plugins_.push_back(library); });
    return added;
  }

  void add_verb_of_package(const std::string& name, const std::string& description) {
    app_.add_subcommand(name, description)->preparse_callback([name](size_t) {
      throw NeedsPackage(fmt::format("the verb is {}", quote(name)));
    });
  }

  static void add_flag_of_package(CLI::App& verb, const std::string& flag, const std::string& description) {
    add_repeated(verb, flag, "NAME", description,
                 [flag](const std::string&) { throw NeedsPackage(fmt::format("{} is given", flag)); });
  }

  // A flag that may be repeated, and takes one value each time.
  static CLI::Option* add_repeated(CLI::App& verb, const std::string& flag, const std::string& form,
                                   const std::string& description,
                                   const std::function<void(const std::string&)>& take) {
    return verb.add_option_function<std::string>(flag, take, description)
        ->type_name(form)
        ->trigger_on_parse();
  }

  void add_dims(CLI::App& verb, const std::string& description) {
    add_repeated(verb, "--dim", "NAME=N", description, [this](const std::string& text) {
      CompileOptions parsed;
      parse_flag("--dim", [&] { set_option(parsed, "dim", text); });
      for (const auto& [name, size] : parsed.model.dims) arguments_.dims[name] = size;
    });
  }

  void add_inputs(CLI::App& verb) {
    add_repeated(verb, "-i,--input", "NAME=FILE",
                 "An input from a .npy or .pb file, or all at once as FILE.npz",
                 [this](const std::string& text) { arguments_.inputs.push_back(text); });
  }

  static CLI::Option* add_samples(CLI::App& verb, const std::string& flag, const std::string& purpose,
                                  std::vector<Sample>& samples) {
    return add_repeated(verb, flag, "PATH", purpose + ": a .npz file, or a folder of them",
                        [&samples](const std::string& path) { read_samples(path, samples); });
  }

  void add_threads(CLI::App& verb) {
    verb.add_option("--threads", arguments_.threads, "Threads for each rank [default: share out the cores]")
        ->check(CLI::Range(0, 4096));
  }

  void add_ranks(CLI::App& verb) {
    add_threads(verb);
    verb.add_option(
            "--ranks", arguments_.ranks,
            "Ranks to run in this process; {rank} in a path is replaced on each [default: the plan's]")
        ->check(CLI::Range(1, 256));
    verb.add_option("--timeout", arguments_.communicator.timeout_seconds,
                    "How long a rank waits for the others")
        ->type_name("SECONDS")
        ->capture_default_str()
        ->check(real_within(1e-3, 1e9));
  }

  void add_compile_flag(CLI::App& verb, const OptionInfo& option) {
    using enum OptionInfo::Kind;
    std::string flag = fmt::format("--{}{}", option.kind == kOnByDefault ? "no-" : "", option.name);
    std::ranges::replace(flag, '_', '-');
    const auto set = [this, flag, name = option.name](const std::string& value) {
      parse_flag(flag, [&] { set_option(arguments_.compile, name, value); });
      arguments_.has_compile_flags = true;
    };
    const std::string help(option.help);
    const std::string form(option.form);
    const bool is_on = option.kind == kOnByDefault;
    CLI::Option* added = option.kind == kList ? add_repeated(verb, flag, form, help, set)
                         : option.kind == kValue
                             ? verb.add_option_function<std::string>(flag, set, help)->type_name(form)
                             : verb.add_flag_callback(flag, [=] { set(is_on ? "0" : "1"); }, help);
    added->group("Compiling");
  }

  // All but --dim, which means something else to each verb.
  void add_compile_flags(CLI::App& verb) {
    for (const OptionInfo& option : compile_options()) {
      if (option.name != "dim") add_compile_flag(verb, option);
    }
    add_flag_of_package(verb, "--revision", "The revision of a checkpoint on the hub");
    add_flag_of_package(
        verb, "--tokenizer",
        "For samples of text, and for the plan to keep: a file, a folder or a name on the hub");
    add_samples(verb, "--calibration", "Typical inputs to quantize by",
                arguments_.compile.quantize.calibration)
        ->each([this](const std::string&) { arguments_.has_compile_flags = true; })
        ->group("Compiling");
  }

  void add_plan_or_model(CLI::App& verb) {
    verb.add_option("PLAN", arguments_.file, "A plan, or a model to compile in memory")
        ->required()
        ->type_name("FILE");
    add_compile_flags(verb);
  }

  void add_compile() {
    CLI::App& verb = add_verb("compile", "Compile an ONNX model into a plan", compile);
    verb.add_option("MODEL", arguments_.file, "An ONNX file")->required()->type_name("FILE");
    verb.add_option("-o,--output", arguments_.output, "The plan to write")->required()->type_name("PLAN");
    add_dims(verb, "Fix the size of a named axis");
    verb.add_flag("--explain", arguments_.explain, "Say what was fused, and why each near miss was not");
    verb.add_flag("--print-ir", arguments_.print_ir, "Print the optimized graph");
    add_repeated(verb, "--print-after", "NAME",
                 "Print the graph after each run of this pass, or after this stage",
                 [this](const std::string& name) { arguments_.print_after.push_back(name); });
    verb.add_flag("--time-passes", arguments_.time_passes, "Print the time that each pass took");
    add_compile_flags(verb);
  }

  void add_run() {
    CLI::App& verb = add_verb("run", "Run a plan on input files", run);
    add_inputs(verb);
    verb.add_option("-o,--output", arguments_.output, "A folder for the outputs [default: print a summary]")
        ->type_name("DIR");
    verb.add_option("--format", arguments_.format, "NAME.npy, or output_0.pb and so on")
        ->check(CLI::IsMember({"npy", "pb"}));
    add_ranks(verb);
    verb.add_option("--repeat", arguments_.repeat, "Run this many times, and keep the last result")
        ->check(CLI::Range(1, 1 << 30));
    verb.add_option("--seed", arguments_.seed, "For the draws of random operators [default: a fresh one]");
    CLI::Option* trace =
        verb.add_option("--trace", arguments_.trace, "Write a Perfetto trace of the last run")
            ->type_name("FILE");
    verb.add_flag("--reference", arguments_.reference,
                  "Run a model with no pass applied, on each op's plain definition")
        ->excludes(trace);
    add_plan_or_model(verb);
  }

  void add_inspect() {
    CLI::App& verb = add_verb("inspect", "Show a plan's inputs, outputs and steps", inspect);
    CLI::Option* json = verb.add_flag("--json", arguments_.json, "Print JSON");
    verb.add_flag("--dot", arguments_.dot, "Print a Graphviz graph")->excludes(json);
    verb.add_flag("--verify", arguments_.verify, "Also check the weights against their checksum");
    verb.add_option("--rank", arguments_.rank, "The rank of a tensor-parallel plan to show")
        ->check(CLI::Range(0, 255));
    add_dims(verb, "The size of a symbol, for the tiles and the bytes");
    add_plan_or_model(verb);
  }

  void add_compare() {
    CLI::App& verb = add_verb("compare", "Measure a plan's error against its model's reference run", compare);
    verb.add_option("MODEL", arguments_.file, "An ONNX file")->required()->type_name("FILE");
    verb.add_option("PLAN", arguments_.plan, "A plan compiled from it")->required()->type_name("FILE");
    verb.add_option("--data-folder", arguments_.compile.model.data_folder,
                    "Where the model's external data lies [default: beside its file]")
        ->type_name("DIR");
    add_flag_of_package(verb, "--tokenizer", "For samples of text: a file, a folder or a name on the hub");
    add_samples(verb, "--samples", "Inputs to measure the divergence on", arguments_.samples);
    add_inputs(verb);
    add_dims(verb, "The size of a symbol in the inputs that are made up");
    add_ranks(verb);
    verb.add_option("--seed", arguments_.seed,
                    "For the draws of random operators, in both runs [default: 0]");
    verb.add_option("--tolerance", arguments_.tolerance, "Fail if an output's relative error is larger")
        ->check(real_within(0, INFINITY));
  }

  void add_check() {
    CLI::App& verb =
        add_verb("check", "Compile and run folders in ONNX's test-data layout, and compare", check);
    verb.add_option("DIR", arguments_.folders, "Each holds model.onnx and test_data_set_*/")
        ->required()
        ->type_name("DIR");
    verb.add_option("--rtol", arguments_.rtol, "Relative tolerance")
        ->capture_default_str()
        ->check(real_within(0, INFINITY));
    verb.add_option("--atol", arguments_.atol, "Absolute tolerance")
        ->capture_default_str()
        ->check(real_within(0, INFINITY));
    add_threads(verb);
    add_compile_flags(verb);
  }

  void add_bench() {
    CLI::App& verb = add_verb("bench", "Time a plan", bench);
    add_inputs(verb);
    add_dims(verb, "The size of a symbol in the inputs that are made up");
    add_ranks(verb);
    verb.add_flag("--replay", arguments_.replay, "Time the replay of a captured run");
    verb.add_option("--seconds", arguments_.seconds, "How long to keep timing")
        ->capture_default_str()
        ->check(real_within(0, 86400));
    verb.add_flag("--profile", arguments_.profile, "Also time each step");
    verb.add_flag("--json", arguments_.json, "Print JSON");
    add_plan_or_model(verb);
  }

  void add_request(CLI::App& verb) {
    Request& request = arguments_.request;
    add_repeated(
        verb, "--prompt", "1,2,3", "The tokens of a prompt; several are generated at once",
        [this](const std::string& text) { arguments_.prompts.push_back(parse_tokens("--prompt", text)); })
        ->required();
    verb.add_option("--max-new-tokens", request.max_new_tokens, "[default: 256, or as many as fit]")
        ->check(CLI::Range(int64_t{0}, INT64_MAX));
    add_repeated(verb, "--stop", "1,2,3", "Tokens that end a sequence", [&request](const std::string& text) {
      std::ranges::copy(parse_tokens("--stop", text), std::back_inserter(request.stop_tokens));
    });
    verb.add_option("--temperature", request.temperature, "[default: 0, which takes the likeliest token]")
        ->check(real_within(0, 1e9));
    verb.add_option("--top-k", request.top_k, "Draw from this many of the likeliest tokens [default: all]")
        ->check(CLI::Range(0, INT32_MAX));
    verb.add_option("--top-p", request.top_p, "Draw from the fewest tokens that hold this share [default: 1]")
        ->check(real_within(1e-9, 1));
    verb.add_option("--min-p", request.min_p,
                    "Draw from the tokens that are this share as likely as the likeliest [default: 0]")
        ->check(real_within(0, 1));
    verb.add_option("--repetition-penalty", request.repetition_penalty,
                    "Divides the logits of the tokens so far [default: 1]");
    verb.add_option("--presence-penalty", request.presence_penalty,
                    "Is taken off the logits of the new tokens so far");
    verb.add_option("--frequency-penalty", request.frequency_penalty,
                    "The same, for each time that one has come");
    add_repeated(verb, "--logit-bias", "TOKEN=BIAS", "Is added to a token's logit",
                 [&request](const std::string& text) {
                   parse_flag("--logit-bias", [&] {
                     const auto [token, bias] = name_and_value(text, "TOKEN=BIAS");
                     request.logit_bias[parse_number<int64_t>(token)] = parse_number<double>(bias);
                   });
                 });
    verb.add_option_function<std::string>(
            "--allowed-tokens",
            [&request](const std::string& text) {
              request.allowed_tokens = parse_tokens("--allowed-tokens", text);
            },
            "Pick only from these")
        ->type_name("1,2,3");
    verb.add_option("--logprobs", request.logprobs,
                    "With --json: report each new token's log-probability, and this many of the likeliest");
    verb.add_option("--prompt-logprobs", request.prompt_logprobs, "The same for the prompt's tokens");
    verb.add_option("-n", request.n, "The sequences to make of each prompt [default: 1]");
    add_repeated(verb, "-i,--input", "NAME=FILE",
                 "An encoder's input from a .npy or .pb file, or all at once as FILE.npz",
                 [this](const std::string& text) { arguments_.inputs.push_back(text); });
    verb.add_option("--seed", request.seed,
                    "For each prompt's draws [default: a fresh one for each, which is reported]");
  }

  void add_generate() {
    CLI::App& verb = add_verb("generate", "Continue prompts with a decoder", generate);
    add_request(verb);
    const auto add_count = [&](const std::string& flag, int64_t& count, int least,
                               const std::string& description) {
      verb.add_option(flag, count, description)->capture_default_str()->check(CLI::Range(least, INT32_MAX));
    };
    GeneratorOptions& options = arguments_.generator;
    add_count("--speculate", options.speculate, 0,
              "Guess this many tokens from repeats, and verify them in one step");
    add_count("--kv-blocks", options.kv_blocks, 0,
              "The blocks in the cache's pool; 0 goes by the memory that is free");
    add_count("--kv-block-size", options.kv_block_size, 1, "The positions in a block");
    add_count("--max-sequences", options.max_sequences, 1, "More sequences than this wait their turn");
    add_count("--prompt-chunk", options.prompt_chunk, 1, "The tokens of prompts that one step takes");
    verb.add_flag_callback(
        "--no-prefix-cache", [&options] { options.prefix_cache = false; },
        "Compute every prompt in full, even if another starts alike");
    verb.add_option("--repeat", arguments_.repeat,
                    "Generate this many times with no prefix cache, and report the last")
        ->check(CLI::Range(1, 1 << 30));
    verb.add_flag("--json", arguments_.json, "Print JSON at the end, not tokens as they come");
    add_ranks(verb);
    add_plan_or_model(verb);
  }

  CLI::App app_{"An ahead-of-time compiler and runtime for ONNX models", "tilefuse"};
  Arguments arguments_;
  std::vector<std::string> plugins_;
  int (*verb_)(const Arguments&) = nullptr;
};

}  // namespace
}  // namespace tilefuse::cli

int main(int argc, char** argv) {
  using tilefuse::cli::complain;
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size then shows as a failed write, which is cleaned up.
  try {
    const int status = tilefuse::cli::Parser().execute(argc, argv);
    return std::fflush(stdout) == 0 ? status : complain("cannot write to standard output");
  } catch (const tilefuse::cli::NeedsPackage& need) {
    return hand_over(need, {argv, argv + argc});
  } catch (const std::exception& error) {
    return complain(tilefuse::cli::message_of(error));
  }
}
