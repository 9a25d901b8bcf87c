#include "cli/npy.h"

#include <zip.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::cli {
namespace {

constexpr std::string_view kMagic = kNpyFiles.magic;

struct TypeCode {
  ElementType type;
  std::string_view code;
};

using enum ElementType;
constexpr std::array<TypeCode, 12> kTypeCodes{{{kBool, "b1"},
                                               {kInt8, "i1"},
                                               {kInt16, "i2"},
                                               {kInt32, "i4"},
                                               {kInt64, "i8"},
                                               {kUint8, "u1"},
                                               {kUint16, "u2"},
                                               {kUint32, "u4"},
                                               {kUint64, "u8"},
                                               {kFloat16, "f2"},
                                               {kFloat32, "f4"},
                                               {kFloat64, "f8"}}};

[[noreturn]] void refuse(std::string_view why) { fail(ErrorKind::kInvalidArgument, "{}", why); }

// The header is a Python dict. This gives the text from one key's value on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t position = header.find(key);
  const size_t start =
      position == header.npos ? position : header.find_first_not_of("'\": ", position + key.size());
  if (start == header.npos) refuse(fmt::format("its header has no {}", key));
  return header.substr(start);
}

std::vector<int64_t> parse_shape(std::string_view text) {
  if (!text.starts_with('(') || !text.contains(')')) refuse("its header's shape is malformed");
  text = text.substr(1, text.find(')') - 1);
  std::vector<int64_t> shape;
  // Python 2 wrote an L after each size.
  for (size_t start = 0; (start = text.find_first_not_of(", L")) != text.npos;) {
    const std::string_view digits = text.substr(start, text.find_first_of(", L", start) - start);
    if (shape.emplace_back(to_number<int64_t>(digits).value_or(-1)) < 0)
      refuse("its header's shape is malformed");
    text.remove_prefix(start + digits.size());
  }
  return shape;
}

// Copies elements whose first axis varies fastest into row-major order.
void copy_from_fortran_order(std::string_view data, const Tensor& tensor) {
  const size_t width = bits_of(tensor.type()) / 8;
  for (size_t source = 0; source < tensor.element_count(); ++source) {
    size_t target = 0;
    size_t rest = source;
    for (const int64_t size : tensor.shape())
      target = target * size + std::exchange(rest, rest / size) % size;
    std::memcpy(tensor.bytes().data() + target * width, data.data() + source * width, width);
  }
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

void require_size(std::string_view type, size_t width, const std::vector<int64_t>& shape,
                  std::string_view data) {
  auto needed = static_cast<double>(width);
  for (const int64_t size : shape) needed *= static_cast<double>(size);
  if (needed != static_cast<double>(data.size()))
    refuse(fmt::format("{}{} takes {:.0f} bytes, but it holds {}", type, format_list(shape), needed,
                       data.size()));
}

// NumPy keeps each str as a fixed number of code points, with zeros after its end. A path is the standard
// library's one converter between those and UTF-8.
Tensor number_strings(std::string_view descriptor, const std::vector<int64_t>& shape, std::string_view data,
                      Strings& strings) {
  const size_t length =
      descriptor.starts_with("<U") ? to_number<uint32_t>(descriptor.substr(2)).value_or(0) : 0;
  if (length == 0) refuse(fmt::format("its elements are {}, but the model takes strings", quote(descriptor)));
  require_size("str", length * sizeof(char32_t), shape, data);
  const Tensor numbers(kInt64, shape);
  for (int64_t& number : numbers.elements<int64_t>()) {
    std::u32string points(length, 0);
    data.remove_prefix(data.copy(reinterpret_cast<char*>(points.data()), length * sizeof(char32_t)));
    points.resize(points.find_last_not_of(U'\0') + 1);
    if (std::ranges::any_of(points,
                            [](char32_t point) { return point > 0x10FFFF || point >> 11 == 0xD800 >> 11; }))
      refuse("one of its strings is not Unicode");
    number = strings.number_of(std::filesystem::path(points).native());
  }
  return numbers;
}

void write_array(const std::filesystem::path& path, std::string_view code, const std::vector<int64_t>& shape,
                 std::span<const std::byte> data) {
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{}, ", size);
  std::string header =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}), }}", code, sizes);
  // Version 1.0: two bytes of version and two of length, then a header that ends on a 64-byte boundary.
  constexpr int64_t kPreamble = std::ssize(kMagic) + 4;
  header.resize(round_up(kPreamble + std::ssize(header) + 1, 64) - kPreamble, ' ');
  header.back() = '\n';
  const std::array<char, 4> version_and_length{1, 0, static_cast<char>(header.size() & 0xFF),
                                               static_cast<char>(header.size() >> 8)};

  AtomicFile file(path);
  file.write(kMagic);
  file.write(std::as_bytes(std::span(version_and_length)));
  file.write(header);
  file.write(data);
  file.commit();
}

}  // namespace

bool is_npy(const std::filesystem::path& path) { return file_starts_with(path, kMagic); }
bool is_npz(const std::filesystem::path& path) {
  return file_starts_with(path, "PK\x03\x04") || file_starts_with(path, "PK\x05\x06");
}

Tensor parse_npy(std::string_view bytes, Strings* strings) {
  constexpr size_t kLengthOffset = 8;
  if (!bytes.starts_with(kMagic) || bytes.size() < kLengthOffset + sizeof(uint32_t))
    refuse("it is not a .npy array, or is cut short");
  const size_t length_bytes = bytes[kMagic.size()] == 1 ? 2 : 4;
  uint32_t header_length = 0;
  std::memcpy(&header_length, bytes.data() + kLengthOffset, length_bytes);
  const std::string_view header = bytes.substr(kLengthOffset + length_bytes, header_length);
  std::string_view data = bytes.substr(kLengthOffset + length_bytes + header.size());

  std::string_view descriptor = value_of(header, "descr");
  descriptor = descriptor.substr(0, descriptor.find_first_of("'\""));
  const std::vector<int64_t> shape = parse_shape(value_of(header, "shape"));
  std::optional<Tensor> numbers;
  if (strings) {
    numbers = number_strings(descriptor, shape, data, *strings);
    descriptor = "<i8";
    data = as_text(numbers->bytes());
  }
  const auto* entry =
      std::ranges::find(kTypeCodes, descriptor.substr(descriptor.empty() ? 0 : 1), &TypeCode::code);
  if (entry == kTypeCodes.end()) {
    refuse(fmt::format(
        "its elements, {}, are not plain numbers; for bfloat16 and smaller types, use a .pb file or float64",
        quote(descriptor)));
  }
  const size_t width = bits_of(entry->type) / 8;
  require_size(name_of(entry->type), width, shape, data);

  Tensor tensor(entry->type, shape);
  if (value_of(header, "fortran_order").starts_with("True")) {
    copy_from_fortran_order(data, tensor);
  } else {
    std::memcpy(tensor.bytes().data(), data.data(), data.size());
  }
  if (descriptor.starts_with('>')) {
    for (size_t i = 0; i < data.size(); i += width) std::ranges::reverse(tensor.bytes().subspan(i, width));
  }
  return tensor;
}

std::map<std::string, Tensor> read_npz(const std::filesystem::path& path, Strings& strings) {
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(path.c_str(), ZIP_RDONLY, nullptr),
                                                         zip_discard);
  if (!archive) refuse("the archive is damaged or cut short");
  std::map<std::string, Tensor> arrays;
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    zip_stat_t entry;
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive.get(), index, 0),
                                                                 zip_fclose);
    if (!file || zip_stat_index(archive.get(), index, 0, &entry) != 0) refuse(zip_strerror(archive.get()));
    std::string_view name = entry.name;
    if (name.ends_with(".npy")) name.remove_suffix(4);
    with_context("its array " + quote(name), [&] {
      // Asking for one byte more reaches the end, where the checksum is compared.
      const auto size = static_cast<int64_t>(std::min<uint64_t>(entry.size, uint64_t{1} << 60));
      const std::shared_ptr<std::byte> bytes = allocate_bytes(size + 1);
      if (zip_fread(file.get(), bytes.get(), size + 1) != size ||
          zip_fread(file.get(), bytes.get() + size, 1) != 0) {
        refuse("it is damaged");
      }
      arrays.emplace(name, parse_npy(as_text({bytes.get(), static_cast<size_t>(size)}),
                                     strings.are_in(std::string(name)) ? &strings : nullptr));
    });
  }
  return arrays;
}

bool numpy_has(ElementType type) { return std::ranges::contains(kTypeCodes, type, &TypeCode::type); }

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  write_array(path, std::ranges::find(kTypeCodes, tensor.type(), &TypeCode::type)->code, tensor.shape(),
              tensor.bytes());
}

void write_npy(const std::filesystem::path& path, const Tensor& numbers, const Strings& strings) {
  std::vector<std::u32string> texts;
  size_t length = 1;
  for (const int64_t number : numbers.elements<int64_t>())
    length = std::max(length,
                      texts.emplace_back(std::filesystem::path(strings.text_of(number)).u32string()).size());
  std::u32string points;
  for (const std::u32string& text : texts) points.append(text).append(length - text.size(), 0);
  write_array(path, fmt::format("U{}", length), numbers.shape(), std::as_bytes(std::span(points)));
}

}  // namespace tilefuse::cli
