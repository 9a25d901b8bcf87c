#include "backend/cpu/conv/conv_kernel.h"

namespace tilefuse::cpu {

void InputDecoder::run(const Region& region, const Image& from, const Image& to, float* scratch) const {
  std::array inputs{from, from, from, from};
  std::ranges::copy(parameters, inputs.begin() + 1);
  apply(program, region, std::span(inputs).first(1 + parameters.size()), to, scratch);
}

ConvKernel::ConvKernel(const KernelContext& context, const ConvForm& form)
    : ImageKernel(context),
      form_(form),
      weight_(context, form.op.b, form.op.right<runtime::ValueId>(context.step.inputs)),
      decoder_{{input_program(form.op), context.simd}, std::vector<Image>(form.op.a.parameter_count())},
      epilogue_(form.op.epilogue, context.simd),
      leading_(form.op.epilogue),
      sides_(context.step.inputs.size() - form.op.operand_count()) {
  const size_t count = form.op.window.size();
  for (size_t axis = 0; axis < count; ++axis) axes_[kPixelAxes - count + axis] = {form.op, axis};
}

ScratchLayout ConvKernel::bind_tensors(const ir::Evaluation& tensors) {
  const ir::Conv& op = form_.op;
  const ir::TensorView& x = tensors.inputs[0];
  const ir::TensorView& result = tensors.output();
  output_ = Image::of(result);
  if (form_.gives_int32) output_.memory.type = ElementType::kFloat32;  // Its sums are moved as bits.
  result_bytes_ = ir::bytes_of(result.type, result.count());
  for (size_t i = 0; i < sides_.size(); ++i)
    sides_[i] = Image::of(tensors.inputs[op.operand_count() + i].broadcast_to(result.shape));

  input_.bind(x);
  for (size_t i = 0; i < decoder_.parameters.size(); ++i)
    decoder_.parameters[i] = Image::of(op.parameters(tensors.inputs)[i].broadcast_to(x.shape));
  decoder_.is_needed = !op.prologue.empty() || op.a.has_scale || !input_.layout().memory.has_float_rows();
  weight_.bind(op.right(tensors.inputs));

  const Pixel lengths = extents_of(result);
  const size_t first_spatial = kPixelAxes - op.window.size();
  for (size_t axis = 0; axis < kPixelAxes; ++axis) {
    int64_t own_length = input_.extents()[axis];
    int64_t pad = 0;
    if (axis >= first_spatial) {
      own_length = op.lengths[axis - first_spatial].evaluate(tensors.symbols);
      pad = op.pads[axis - first_spatial].evaluate(tensors.symbols);
    }
    axes_[axis].bind(input_.extents()[axis], lengths[axis], pad, /*repeats=*/own_length != lengths[axis]);
  }
  ScratchLayout scratch;
  scratch.take(std::max(decoder_.program.scratch_floats(), epilogue_.scratch_floats()));
  return scratch;
}

Pixel ConvKernel::place_counts() const {
  Pixel counts;
  std::ranges::transform(axes_, counts.begin(), &WindowAxis::places);
  return counts;
}

Box ConvKernel::reach_of(const Box& places) const {
  Box reach;
  std::ranges::transform(axes_, places, reach.begin(), &WindowAxis::reach_of);
  return reach;
}

Reading ConvKernel::reading_for(const Pixel& places, int64_t channels, double repeats) const {
  Reading reading{.channels = channels, .repeats = repeats};
  for (size_t axis = 0; axis < kPixelAxes; ++axis) {
    const WindowAxis& along = axes_[axis];
    const int64_t length = std::max<int64_t>(input_.extents()[axis], 1);
    const int64_t cuts = ceil_div(along.places(), places[axis]) - 1;
    reading.extents[axis] = std::min(along.span(places[axis]), length);
    reading.repeats *= 1 + static_cast<double>(cuts * along.halo()) / static_cast<double>(length);
  }
  return reading;
}

bool ConvKernel::pays_to_inline(const Reading& reading, int64_t input_channels, int64_t passes) const {
  return !form_.op.transposed && is_worth_recomputing(result_bytes_, reading) &&
         (!input_.is_computed() ||
          input_.would_inline(
              reading_for(reading.extents, input_channels, reading.repeats * static_cast<double>(passes))));
}

void ConvKernel::plan_pixels(const Reading& reading, ScratchLayout& scratch) {
  input_.plan(&reading, scratch);
  decoded_ = Image::dense(ElementType::kFloat32, reading.extents, reading.channels);
  decoded_offset_ = scratch.take(decoder_.is_needed ? decoded_.strides[0] * reading.extents[0] : 0);
}

Image ConvKernel::read_pixels(const Region& region, const Tile& tile) const {
  const Image stored = input_.read(region, tile);
  if (!decoder_.is_needed) return stored;
  const Image decoded = decoded_.holding(region, tile.scratch + decoded_offset_);
  decoder_.run(region, stored, decoded, tile.scratch);
  return decoded;
}

PixelRuns ConvKernel::results_of(const Box& places, const Image& to, const Pixel& residue) const {
  Pixel period;
  std::ranges::transform(axes_, period.begin(), &WindowAxis::period);
  return {places, to, sides_, period, residue};
}

EpilogueRows ConvKernel::upcoming_for(const PixelRuns& results, Range rows, Range channels) const {
  EpilogueRows upcoming{};
  if (result_bytes_ <= region_bytes() || is_inlined()) return upcoming;
  const PixelRuns::Run run = results.first_run(rows);
  ProgramInputs tensors;
  tensors.add(results.output(run, channels.begin));
  results.add_inputs(run, channels.begin, tensors);
  for (size_t count = 0; const Matrix& tensor : tensors.matrices()) {
    const int64_t bytes = tensor.element_bits / 8;
    if (tensor.column_stride == 1 && tensor.row_stride != 0 && count < upcoming.size())
      upcoming[count++] = {tensor.data, tensor.row_stride * bytes, channels.size * bytes};
  }
  return upcoming;
}

PostOps ConvKernel::post_ops_for(const PixelRuns& results, Range rows, Range channels) const {
  if (!leading_.rest().empty()) return {};
  const PixelRuns::Run run = results.first_run(rows);
  const Matrix to = results.output(run, channels.begin);
  if (run.rows.size < rows.size || !leading_.finish(to)) return {};
  ProgramInputs inputs;
  inputs.add(to);
  results.add_inputs(run, channels.begin, inputs);
  return leading_.suit(inputs) ? leading_.post_ops(inputs, to) : PostOps();
}

}  // namespace tilefuse::cpu
