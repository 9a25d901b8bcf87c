#include "calibration/convolutions.h"

#include <cmath>
#include <numeric>
#include <ranges>

#include "ir/ops/elementwise.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"
#include "support/parallel.h"

namespace tilefuse::calibration {
namespace {

using ir::Function;
using ir::Node;
using ir::Value;
using enum ElementType;

constexpr float kLargestCode = 255;

// A first layer reads so few channels that codes would gain little, and its error reaches every other.
bool suits_codes(const Node& node) {
  constexpr int64_t kFewestChannels = 8;
  const auto* conv = node.op().as<ir::Conv>();
  const ir::Tensor* weight = conv ? node.input(1)->constant() : nullptr;
  return weight && weight->type == kFloat32 && weight->count() > 0 && !conv->transposed &&
         !conv->a.has_scale && !conv->b.has_scale &&
         node.input(0)->shape()[1].constant() >= kFewestChannels &&
         std::isfinite(squared_norm(Matrix::of(*weight).elements()));
}

// code = round(x / spread / scale) + zero, with a spread for each channel.
struct Coding {
  float scale;
  float zero;

  static Coding covering(float low, float high) {
    const float scale = (high - low) / kLargestCode;
    return {scale, std::nearbyint(-low / scale)};
  }
};

struct Image {
  const Value* value;
  std::vector<Node*> convolutions;
  std::optional<Coding> coding;  // None if it is always zero, or is not finite.
  // Of each channel.
  std::vector<float> spreads;
  std::vector<double> means;  // Of x / spread.
};

// Clipping the rare extremes gives all other values finer steps. This finds the balance with the least
// squared error, from a histogram.
Coding best_coding(std::span<const Matrix> samples, float low, float high) {
  static constexpr int kBins = 2048;
  static constexpr int kCuts = 64;
  const float width = (high - low) / kBins;
  std::vector<std::array<int64_t, kBins + 1>> counts(samples.size());
  parallel_for(std::ssize(samples), [&](int64_t index) {
    // Zero has a code of its own, so it has no error.
    for (const float x : samples[index].elements())
      counts[index][std::min(static_cast<int>((x - low) / width), kBins)] += x != 0 ? 1 : 0;
  });
  std::array<double, kBins + 1> total{};
  for (const auto& own : counts) std::ranges::transform(total, own, total.begin(), std::plus());

  const auto error_of = [&](float from, float to) {
    double error = 0;
    for (int bin = 0; bin <= kBins; ++bin) {
      const double x = std::min(low + (bin + 0.5) * width, double{high});
      const double clipped = std::max({from - x, x - to, 0.0});
      error += total[bin] * (clipped > 0 ? clipped * clipped : std::pow((to - from) / kLargestCode, 2) / 12);
    }
    return error;
  };
  const auto best_share = [&](const auto& error) {
    const auto shares = std::views::iota(0, kCuts) | std::views::transform([](int cut) {
                          return 1 - 0.9F * static_cast<float>(cut) / kCuts;
                        });
    return *std::ranges::min_element(shares, {}, error);
  };
  const float to = high * best_share([&](float share) { return error_of(low, high * share); });
  return Coding::covering(low * best_share([&](float share) { return error_of(low * share, to); }), to);
}

// A channel of small values would get few of the codes. So it is divided by a spread, which the weights take
// on. That makes their own rounding coarser, so it goes only part of the way.
std::vector<float> spreads_for(std::vector<float> peaks) {
  constexpr float kLeastShare = 1.0F / 64;  // Other images may show a channel larger than the samples did.
  const float largest = std::ranges::max(peaks);
  for (float& peak : peaks) peak = std::pow(std::max(peak / largest, kLeastShare), 2.0F / 3);
  return peaks;
}

void observe(Image& image, std::span<const Frontier> frontiers) {
  if (!frontiers.front().values.contains(image.value)) return;
  const int64_t channels = image.value->shape()[1].constant_term();
  std::vector<Matrix> samples;  // With a row for each channel of each image.
  std::vector<float> peaks(channels);
  for (const Frontier& frontier : frontiers) {
    const ir::Tensor& tensor = frontier.values.at(image.value);
    if (tensor.count() == 0) continue;
    const int64_t planes = tensor.shape[0] * channels;
    const Matrix& rows = samples.emplace_back(
        Matrix::copy_of(ir::TensorView::dense(tensor.type, {planes, tensor.count() / planes}, tensor.data)));
    for (int64_t row = 0; row < planes; ++row) {
      for (const float x : rows[row]) peaks[row % channels] = std::max(peaks[row % channels], std::abs(x));
    }
    if (!std::isfinite(squared_norm(rows.elements()))) return;
  }
  if (const float largest = std::ranges::max(peaks); largest < 1e-20F || largest > 1e20F) return;

  image.spreads = spreads_for(std::move(peaks));
  image.means.resize(channels);
  float low = 0;
  float high = 0;
  int64_t count = 0;
  for (const Matrix& rows : samples) {
    for (int64_t row = 0; row < rows.rows(); ++row) {
      scale(rows[row], 1 / image.spreads[row % channels]);
      image.means[row % channels] += std::reduce(rows[row].begin(), rows[row].end(), 0.0);
    }
    const auto [least, most] = std::ranges::minmax(rows.elements());
    low = std::min(low, least);
    high = std::max(high, most);
    count += std::ssize(rows.elements());
  }
  for (double& mean : image.means) mean *= static_cast<double>(channels) / static_cast<double>(count);
  image.coding = best_coding(samples, low, high);
}

// Calls `visit(weights, channel, first_output)` for each run of a convolution's weights that read one input
// channel.
void for_each_run(const Matrix& weight, int64_t channels, int64_t groups, const auto& visit) {
  const int64_t inputs = channels / groups;
  const int64_t outputs = weight.columns() / groups;
  for (int64_t row = 0; row < weight.rows(); ++row) {
    for (int64_t group = 0; group < groups; ++group)
      visit(weight[row].subspan(group * outputs, outputs), group * inputs + row % inputs, group * outputs);
  }
}

class Rewriter {
 public:
  Rewriter(ir::Graph& graph, std::vector<QuantizedLayer>& report) : graph_(graph), report_(report) {}

  void rewrite(const Image& image) {
    // An earlier rewrite may have replaced the value.
    Value* x = image.convolutions.front()->input(0);
    std::vector<ir::Use> sums;
    std::ranges::copy_if(x->uses(), std::back_inserter(sums), [](const ir::Use& use) {
      const auto* elementwise = use.node->op().as<ir::Elementwise>();
      return elementwise && elementwise->function == Function::kAdd;
    });
    const ir::Origins origins = x->producer() ? x->producer()->origins : image.convolutions.front()->origins;
    passes::QuantizedOperand codes{
        {true, ir::Axes(x->rank(), ir::Encoding::kWhole), kFloat32, image.coding->zero != 0},
        {encode(x, image, origins),
         graph_.add(ir::Reshape{ir::Shape(x->rank(), 1)}, {number(image.coding->scale)})}};
    if (codes.encoding.has_zero_point) codes.parts.zero_point = number(image.coding->zero, kUint8);
    // A residual sum reads the codes too, so that the floats need never be stored.
    for (const auto& [node, operand] : sums)
      graph_.set_input(node, operand, decode(codes.parts.codes, image, node->origins));
    for (const Node* convolution : image.convolutions) rewrite(*convolution, codes, image);
  }

 private:
  Value* number(float value, ElementType type = kFloat32) {
    return graph_.add_constant(ir::Tensor::scalar(type, ir::Scalar::real(value)));
  }

  // A constant that broadcasts along the channels of an image of this rank.
  Value* by_channel(const Matrix& values, size_t rank) {
    ir::Shape shape(rank - 1, 1);
    shape.front() = values.columns();
    return graph_.add(ir::Reshape{shape}, {graph_.add_constant(values.tensor())});
  }

  static Matrix steps_of(const Image& image) {
    Matrix steps(1, std::ssize(image.spreads));
    add_scaled(steps[0], image.coding->scale, image.spreads);
    return steps;
  }

  Value* encode(Value* x, const Image& image, const ir::Origins& origins) {
    // Rounding keeps the order of values, so a maximum can be taken of the codes.
    if (const auto* pool = x->producer_as<ir::Pool>();
        pool && pool->pooling == ir::Pooling::kMax && pool->axis > 1)
      return graph_.add(*pool, {encode(x->producer()->input(0), image, origins)}, x->producer()->origins);
    const auto apply = [&](Function function, const ir::Values& operands) {
      return graph_.add(ir::Elementwise{function}, operands, origins);
    };
    const Matrix factors = steps_of(image);
    for (float& factor : factors[0]) factor = 1 / factor;
    x = apply(Function::kRound, {apply(Function::kMul, {x, by_channel(factors, x->rank())})});
    if (image.coding->zero != 0) x = apply(Function::kAdd, {x, number(image.coding->zero)});
    x = apply(Function::kMin, {apply(Function::kMax, {x, number(0)}), number(kLargestCode)});
    return graph_.add(ir::Elementwise{Function::kCast, kUint8}, {x}, origins);
  }

  Value* decode(Value* codes, const Image& image, const ir::Origins& origins) {
    Value* x = graph_.add(ir::Elementwise{Function::kCast, kFloat32}, {codes}, origins);
    if (image.coding->zero != 0)
      x = graph_.add(ir::Elementwise{Function::kSub}, {x, number(image.coding->zero)}, origins);
    return graph_.add(ir::Elementwise{Function::kMul}, {x, by_channel(steps_of(image), x->rank())}, origins);
  }

  void rewrite(const Node& node, const passes::QuantizedOperand& input, const Image& image) {
    passes::ConvNode conv = passes::ConvNode::of(node);
    const Matrix exact = Matrix::copy_of(*node.input(1)->constant());
    const int64_t channels = std::ssize(image.spreads);
    for_each_run(exact, channels, conv.op.groups,
                 [&](std::span<float> run, int64_t channel, int64_t) { scale(run, image.spreads[channel]); });
    const passes::WeightFormat by_column{"int8",       kInt8, kFloat32,
                                         exact.rows(), false, {127, 126.5, 126, 125.5}};
    passes::QuantizedWeight weight = passes::round_to_nearest(exact.tensor(), by_column, false);
    weight.encoding.block.front() = ir::Encoding::kWhole;
    report_.push_back({node.origins.names(),
                       {exact.rows(), exact.columns()},
                       ir::byte_count(kFloat32, exact.tensor().shape),
                       weight.bytes(),
                       weight.relative_error,
                       std::string(weight.format)});

    // The bias gives back what rounding the weight takes from the mean of each output channel.
    add_scaled(exact.elements(), -1,
               Matrix::of(weight.encoding.values({weight.parts.codes, weight.parts.scale})).elements());
    const Matrix lost(1, exact.columns());
    for_each_run(exact, channels, conv.op.groups,
                 [&](std::span<float> errors, int64_t channel, int64_t output) {
                   add_scaled(lost[0].subspan(output, errors.size()),
                              static_cast<float>(image.means[channel]), errors);
                 });

    conv.a = input;
    conv.b = {weight.encoding,
              {graph_.add_constant(weight.parts.codes), graph_.add_constant(weight.parts.scale)}};
    const ir::Values terms{conv.add_to(graph_, node.origins), by_channel(lost, node.output()->rank())};
    graph_.replace(node.output(), graph_.add(ir::Elementwise{Function::kAdd}, terms, node.origins));
  }

  ir::Graph& graph_;
  std::vector<QuantizedLayer>& report_;
};

std::vector<Image> images_in(ir::Graph& model, passes::Exclusions excluded) {
  std::vector<Image> images;
  std::unordered_map<const Value*, size_t> positions;
  for (Node* node : model.sorted_nodes()) {
    if (!suits_codes(*node) || passes::is_excluded(*node, excluded)) continue;
    const auto [found, is_new] = positions.try_emplace(node->input(0), images.size());
    if (is_new) images.push_back({node->input(0)});
    images[found->second].convolutions.push_back(node);
  }
  return images;
}

}  // namespace

void quantize_convolutions(ir::Graph& model, passes::Exclusions excluded, std::span<const Sample> samples,
                           const Host& host, std::vector<QuantizedLayer>& report) {
  ir::Remarks remarks;
  passes::PassManager manager(remarks);
  passes::fold_batch_norms(model, manager);

  std::vector<Image> images = images_in(model, excluded);
  Sweep sweep(model, host, "measuring ranges");
  std::ranges::stable_sort(images, {}, [&](const Image& image) { return sweep.position_of(image.value); });
  Frontiers frontiers = sweep.start(samples);
  for (Image& image : images) {
    sweep.run(sweep.next(image.value), frontiers);
    observe(image, frontiers);
  }
  Rewriter rewriter(model, report);
  for (const Image& image : images) {
    if (image.coding) rewriter.rewrite(image);
  }
}

}  // namespace tilefuse::calibration
