// The steps that need the other ranks.
#pragma once

#include "backend/cpu/collectives/process_group.h"
#include "backend/cpu/queue.h"

namespace tilefuse::cpu {

// For AllReduce and MatMulAllReduce.
std::unique_ptr<LoadedStep> make_all_reduce(const KernelContext& context, ProcessGroup& group);
std::unique_ptr<LoadedStep> make_all_gather(const KernelContext& context, ProcessGroup& group);

// The matmul of a MatMulAllReduce, as if it were a step of its own. Its result is no value of the plan, so
// `outputs` does not tell its type.
std::optional<runtime::Step> product_of(const runtime::Step& step);

}  // namespace tilefuse::cpu
