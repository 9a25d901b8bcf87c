// The plan loader behind its checksums, as if they had been made again after tampering. An input is a message
// of two fields: the metadata and the weights.
#include <google/protobuf/unknown_field_set.h>

#include "api/bridge.h"
#include "runtime/plan_metadata.h"
#include "tests/fuzz/harness.h"

namespace tilefuse::fuzz {

void try_input(std::string_view bytes) {
  google::protobuf::UnknownFieldSet parts;
  if (!parts.ParseFromString(bytes) || parts.field_count() != 2) return;
  for (const int index : {0, 1}) {
    if (parts.field(index).type() != google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) return;
  }
  // On the heap, where the sanitizer sees their end.
  const std::string_view stored = parts.field(1).length_delimited();
  const std::shared_ptr<std::byte> weights = allocate_bytes(std::ssize(stored));
  stored.copy(reinterpret_cast<char*>(weights.get()), stored.size());

  runtime::Shards shards;
  try {
    shards = runtime::decode_metadata(parts.field(0).length_delimited(),
                                      {weights, {weights.get(), stored.size()}}, api::find_device)
                 .shards;
  } catch (const Error&) {
    return;  // The loader makes an error of any kind the plan's fault.
  }
  exercise(shards);
}

}  // namespace tilefuse::fuzz
