// Mutates any Protocol Buffers message field by field, without its schema, so that lengths stay right and
// most mutants get past the parser.
#include <google/protobuf/unknown_field_set.h>

#include <array>
#include <random>
#include <string>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

using Field = google::protobuf::UnknownField;
using Message = google::protobuf::UnknownFieldSet;

class Mutator {
 public:
  Mutator(unsigned seed, const std::string& whole) : random_(seed) { collect(whole, 1); }

  std::string mutated(const std::string& bytes, uint64_t path = 1) {
    Message message;
    if (!message.ParseFromString(bytes) || message.empty() || below(40) == 0) return scrambled(bytes);
    const int index = pick_field(message);
    Field& field = *message.mutable_field(index);
    const size_t choice = below(16);
    if (choice == 0) {
      message.DeleteSubrange(index, 1);
    } else if (choice == 1) {
      message.AddField(Field(field));
    } else if (choice == 2) {
      message.AddVarint(static_cast<int>(1 + below(12)), changed(0));  // Fields at their default are absent.
    } else if (field.type() == Field::TYPE_VARINT) {
      field.set_varint(changed(field.varint()));
    } else if (field.type() == Field::TYPE_LENGTH_DELIMITED) {
      path = extended(path, field);
      const std::string content(field.length_delimited());
      field.set_length_delimited(choice < 6 ? namesake(path) : mutated(content, path));
    } else {
      return scrambled(bytes);
    }
    std::string result;
    return message.SerializeToString(&result) ? result : bytes;
  }

 private:
  static uint64_t extended(uint64_t path, const Field& field) { return path * 31 + field.number(); }
  size_t below(size_t limit) { return random_() % limit; }

  void collect(const std::string& bytes, uint64_t path) {
    Message message;
    if (!message.ParseFromString(bytes)) return;
    for (int i = 0; i < message.field_count(); ++i) {
      const Field& field = message.field(i);
      if (field.type() != Field::TYPE_LENGTH_DELIMITED) continue;
      const std::string content(field.length_delimited());
      contents_.emplace_back(extended(path, field), content);
      collect(content, extended(path, field));
    }
  }

  // Of two, mostly the longer, which holds more to change.
  int pick_field(const Message& message) {
    const auto length = [&](int index) {
      const Field& field = message.field(index);
      return field.type() == Field::TYPE_LENGTH_DELIMITED ? field.length_delimited().size() : 0;
    };
    const auto one = static_cast<int>(below(message.field_count()));
    const auto other = static_cast<int>(below(message.field_count()));
    return length(one) > length(other) ? one : other;
  }

  // What the same field holds elsewhere: another operand's name, say, or another node's operator.
  std::string namesake(uint64_t path) {
    std::vector<const std::string*> found;
    for (const auto& [where, content] : contents_) {
      if (where == path) found.push_back(&content);
    }
    return found.empty() ? "" : *found[below(found.size())];
  }

  uint64_t changed(uint64_t number) {
    const uint64_t power = uint64_t{1} << below(64);
    const std::array choices{number + 1, number - 1, 2 * number, -number, below(4),
                             below(28),  power,      power - 1,  -power};
    return choices[below(choices.size())];
  }

  static std::string scrambled(std::string bytes) {
    const size_t size = bytes.size();
    bytes.resize(size + 8);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
    return bytes;
  }

  std::minstd_rand random_;
  std::vector<std::pair<uint64_t, std::string>> contents_;  // Of every field, with a hash of its path.
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  const std::string original(data, data + size);
  return Mutator(seed, original).mutated(original).copy(reinterpret_cast<char*>(data), max_size);
}
