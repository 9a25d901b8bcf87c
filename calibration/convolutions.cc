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

// code = round(x / scale) + zero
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
  std::vector<double> means;     // Of each channel.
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

void observe(Image& image, std::span<const Frontier> frontiers) {
  if (!frontiers.front().values.contains(image.value)) return;
  image.means.resize(image.value->shape()[1].constant_term());
  std::vector<Matrix> samples;  // With a row for each channel of each image.
  float low = 0;
  float high = 0;
  double pixels = 0;
  for (const Frontier& frontier : frontiers) {
    const ir::Tensor& tensor = frontier.values.at(image.value);
    if (tensor.count() == 0) continue;
    const int64_t planes = tensor.shape[0] * tensor.shape[1];
    const Matrix& rows = samples.emplace_back(Matrix::of(
        {ir::TensorView::dense(tensor.type, {planes, tensor.count() / planes}, tensor.data), tensor.owner}));
    for (int64_t row = 0; row < planes; ++row)
      image.means[row % tensor.shape[1]] += std::reduce(rows[row].begin(), rows[row].end(), 0.0);
    for (const float x : rows.elements()) {
      low = std::min(low, x);
      high = std::max(high, x);
    }
    pixels += static_cast<double>(tensor.shape[0] * rows.columns());
  }
  for (double& mean : image.means) mean /= pixels;
  const bool is_finite = std::ranges::all_of(image.means, [](double mean) { return std::isfinite(mean); });
  if (is_finite && high - low > 1e-20F && high - low < 1e20F) image.coding = best_coding(samples, low, high);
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
        {encode(x, *image.coding, origins),
         graph_.add(ir::Reshape{ir::Shape(x->rank(), 1)}, {number(image.coding->scale)})}};
    if (codes.encoding.has_zero_point) codes.parts.zero_point = number(image.coding->zero, kUint8);
    // A residual sum reads the codes too, so that the floats need never be stored.
    for (const auto& [node, operand] : sums)
      graph_.set_input(node, operand, codes.dequantize(graph_, node->origins));
    for (const Node* convolution : image.convolutions) rewrite(*convolution, codes, image.means);
  }

 private:
  Value* number(float value, ElementType type = kFloat32) {
    return graph_.add_constant(ir::Tensor::scalar(type, ir::Scalar::real(value)));
  }

  Value* encode(Value* x, Coding coding, const ir::Origins& origins) {
    // Rounding keeps the order of values, so a maximum can be taken of the codes.
    if (const auto* pool = x->producer_as<ir::Pool>(); pool && pool->pooling == ir::Pooling::kMax)
      return graph_.add(*pool, {encode(x->producer()->input(0), coding, origins)}, x->producer()->origins);
    const auto apply = [&](Function function, Value* a, float b) {
      return graph_.add(ir::Elementwise{function}, {a, number(b)}, origins);
    };
    x = graph_.add(ir::Elementwise{Function::kRound}, {apply(Function::kMul, x, 1 / coding.scale)}, origins);
    if (coding.zero != 0) x = apply(Function::kAdd, x, coding.zero);
    x = apply(Function::kMin, apply(Function::kMax, x, 0), kLargestCode);
    return graph_.add(ir::Elementwise{Function::kCast, kUint8}, {x}, origins);
  }

  void rewrite(const Node& node, const passes::QuantizedOperand& input, std::span<const double> means) {
    const ir::Tensor exact = *node.input(1)->constant();
    const passes::WeightFormat by_channel{"int8",         kInt8, kFloat32,
                                          exact.shape[0], false, {127, 126.5, 126, 125.5}};
    passes::QuantizedWeight weight = passes::round_to_nearest(exact, by_channel, false);
    weight.encoding.block.front() = ir::Encoding::kWhole;
    report_.push_back({node.origins.names(),
                       {exact.shape.begin(), exact.shape.end()},
                       ir::byte_count(exact.type, exact.shape),
                       weight.bytes(),
                       weight.relative_error,
                       std::string(weight.format)});

    passes::ConvNode conv = passes::ConvNode::of(node);
    conv.a = input;
    conv.b = {weight.encoding,
              {graph_.add_constant(weight.parts.codes), graph_.add_constant(weight.parts.scale)}};
    ir::Shape shape(node.output()->rank() - 1, 1);
    shape.front() = exact.shape[1];
    const Matrix lost = lost_means(exact, weight, conv.op.groups, means);
    Value* bias = graph_.add(ir::Reshape{shape}, {graph_.add_constant(lost.tensor())});
    graph_.replace(node.output(), graph_.add(ir::Elementwise{Function::kAdd},
                                             {conv.add_to(graph_, node.origins), bias}, node.origins));
  }

  // What rounding the weight takes from the mean of each output channel. The bias gives it back.
  static Matrix lost_means(const ir::Tensor& exact, const passes::QuantizedWeight& weight, int64_t groups,
                           std::span<const double> means) {
    const Matrix errors = Matrix::copy_of(exact);
    add_scaled(errors.elements(), -1,
               Matrix::of(weight.encoding.values({weight.parts.codes, weight.parts.scale})).elements());
    const int64_t inputs = std::ssize(means) / groups;
    const int64_t outputs = errors.columns() / groups;
    Matrix lost(1, errors.columns());
    for (int64_t row = 0; row < errors.rows(); ++row) {
      for (int64_t group = 0; group < groups; ++group) {
        add_scaled(lost[0].subspan(group * outputs, outputs),
                   static_cast<float>(means[group * inputs + row % inputs]),
                   errors[row].subspan(group * outputs, outputs));
      }
    }
    return lost;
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
