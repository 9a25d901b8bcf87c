#include "tilefuse/compile.h"

#include "api/bridge.h"
#include "api/compiling.h"
#include "frontend/onnx/tensor_proto.h"
#include "frontend/onnx/value_proto.h"
#include "ir/graph/remarks.h"
#include "support/error.h"
#include "support/mapped_files.h"
#include "support/text.h"

namespace tilefuse {
namespace {

// The model's files are mapped, since one that is being quantized need not fit in memory.
Plan compile_mapped(frontend::ModelSource model, const CompileOptions& options, MappedFiles& files) {
  frontend::ImportState state;
  return api::compile_source(std::move(model), options, state, {files.opener(), [&] {
                                                                  files.check_unchanged();
                                                                  return files.paths();
                                                                }});
}

}  // namespace

Plan api::compile_source(frontend::ModelSource model, const CompileOptions& options,
                         frontend::ImportState& state, const ModelFiles& files) {
  ir::Remarks remarks;
  const auto report_remarks = [&] {
    if (!options.on_remark) return;
    for (const ir::Remark& remark : remarks.all())
      options.on_remark({remark.fusion, remark.nodes, remark.obstacle});
  };
  runtime::Shards shards;
  try {
    shards = run_pipeline(std::move(model), options, files.open, state, remarks);
  } catch (const Error&) {
    files.verify();  // A change would be the real cause.
    report_remarks();
    throw;
  }
  std::vector<std::filesystem::path> paths = files.verify();
  report_remarks();
  return Plan(std::make_shared<const Plan::Impl>(std::move(shards), state.model, std::move(paths)));
}

ir::Graph api::read_graph(frontend::ModelSource source, const ModelOptions& options, const FileOpener& open,
                          frontend::ImportState& state, const frontend::ImportOptions& changes) {
  for (const Dims* sizes : {&options.dims, &options.optional_dims, &options.hints}) check_dims(*sizes);
  if (!options.data_folder.empty()) {
    source.external = {};
    source.external.add_folder(options.data_folder);
  }
  source.external.open_with(open);
  for (const auto& [location, content] : options.data_files)
    source.external.add_file(location, {std::make_shared<const Tensor>(content), content.bytes()});
  frontend::ImportOptions importing{options.dims, options.keep_inputs, options.shapes, options.optional_dims};
  for (const auto& [name, tensor] : options.initializers)
    importing.initializers[name] = {view_of(tensor), std::make_shared<const Tensor>(tensor)};
  importing.hints = options.hints;
  importing.fixed_inputs = changes.fixed_inputs;
  for (const auto& [name, shape] : changes.shapes) importing.shapes[name] = shape;
  return frontend::import_model(source, importing, state);
}

int newest_opset() { return frontend::kNewestOpset; }

Plan compile(const std::filesystem::path& model, const CompileOptions& options) {
  MappedFiles files;
  return compile_mapped(frontend::ModelSource::of_file(model, files.opener()), options, files);
}

Plan compile(std::span<const std::byte> model, const CompileOptions& options) {
  MappedFiles files;
  return compile_mapped(api::source_of(model), options, files);
}

Tensor read_onnx_tensor(const std::filesystem::path& path) {
  // A copy, so as not to keep all of a file of external data.
  const ir::Tensor stored = frontend::read_tensor_file(path);
  return api::to_public(stored.cast(stored.type));
}

std::optional<std::vector<Tensor>> read_onnx_value(
    const std::filesystem::path& path, const ValueInfo& value,
    const std::function<int64_t(std::string_view)>& number_of) {
  const std::optional<std::vector<ir::Tensor>> stored = frontend::read_value_file(path, value, number_of);
  if (!stored) return std::nullopt;
  std::vector<Tensor> tensors;
  for (const ir::Tensor& tensor : *stored) tensors.push_back(api::to_public(tensor.cast(tensor.type)));
  return tensors;
}

void write_onnx_tensor(const std::filesystem::path& path, const std::string& name, const Tensor& tensor) {
  frontend::write_tensor_file(path, name, {api::view_of(tensor)});
}

}  // namespace tilefuse
