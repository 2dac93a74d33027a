#include "ops/executor.h"

#include <map>

#include "collectives/adasum.h"

namespace hpcdl {
namespace {

struct Fused {
  SpanList inputs;
  SpanList outputs;

  void add(Region input, Region output) {
    inputs.add(input);
    outputs.add(output);
  }
};

// Where consecutive blocks of rows start and end, in bytes.
std::vector<size_t> row_bounds(const std::vector<int64_t>& rows, size_t row_bytes) {
  std::vector<size_t> bounds{0};
  for (const int64_t count : rows) bounds.push_back(bounds.back() + count * row_bytes);
  return bounds;
}

std::vector<Region> allocate_result(Operation& operation, size_t index,
                                    const std::vector<int64_t>& rows) {
  Tensor& tensor = operation.tensors[index];
  const std::vector<size_t> bounds = row_bounds(rows, tensor.row_bytes());
  for (const int64_t count : rows) tensor.result_rows += count;
  const bool is_expected = tensor.expected_rows == tensor.result_rows;
  if (tensor.is_on_gpu()) {
    char* const data = is_expected ? tensor.output : operation.gpu->allocate(index, bounds.back());
    return split(Region(data, bounds.back()), bounds);
  }
  if (!is_expected) tensor.result = Buffer::for_result(bounds.back());
  char* const data = is_expected ? tensor.output : tensor.result.data();
  prefer_huge_pages(data, bounds.back());
  return split(Region(data, bounds.back()), bounds);
}

void allgather(const Side& side, Waiter& waiter, Operation& operation) {
  const Layout& layout = side.host.layout();
  const std::vector<Tensor>& tensors = operation.tensors;
  std::vector<int64_t> my_rows;
  for (const Tensor& tensor : tensors) my_rows.push_back(tensor.shape[0]);
  const std::vector<int64_t> all_rows = side.host.allgather_numbers(waiter, my_rows);

  SpanList inputs;
  std::vector<SpanList> lists(layout.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!side.takes(tensors[index])) continue;
    std::vector<int64_t> rows(layout.size());
    for (size_t member = 0; member < rows.size(); ++member) {
      rows[member] = all_rows[member * tensors.size() + index];
    }
    const std::vector<Region> blocks = allocate_result(operation, index, rows);
    inputs.add(Region(tensors[index].input, tensors[index].bytes()));
    for (size_t member = 0; member < rows.size(); ++member) lists[member].add(blocks[member]);
  }
  side.route.memory().copy(inputs.all(), lists[layout.me].all());
  side.route.allgather(waiter, regions_of(lists));
}

void alltoall(const Side& side, Waiter& waiter, Operation& operation) {
  const size_t members = side.host.layout().size();
  const auto one_each = [&](const std::vector<int64_t>& numbers) {
    return split(Region(numbers.data(), members * sizeof(int64_t)),
                 even_bounds(members, members, sizeof(int64_t)));
  };
  operation.received_splits.resize(members);
  side.host.alltoall(waiter, one_each(operation.splits), one_each(operation.received_splits));

  const Tensor& tensor = operation.tensors[0];
  side.route.alltoall(
      waiter,
      split(Region(tensor.input, tensor.bytes()), row_bounds(operation.splits, tensor.row_bytes())),
      allocate_result(operation, 0, operation.received_splits));
}

void reducescatter(const Side& side, Waiter& waiter, const Reduction& reduction,
                   const Tensor& tensor) {
  const Layout& layout = side.host.layout();
  const std::vector<Region> blocks =
      split(Region(tensor.input, tensor.bytes()),
            even_bounds(tensor.shape[0], layout.size(), tensor.row_bytes()));
  if (!side.on_gpu) prefer_huge_pages(tensor.output, blocks[layout.me].size());
  side.route_for(reduction).reducescatter(waiter, reduction, blocks,
                                          Region(tensor.output, blocks[layout.me].size()));
}

}  // namespace

Reduction reduction_of(const Operation& operation, const Tensor& tensor, size_t members) {
  const bool average = operation.op == ReduceOp::Average;
  DType dtype = tensor.dtype;
  if (average || operation.prescale != 1 || operation.postscale != 1) {
    if (dtype == DType::Int64) dtype = DType::WideInt64;
    if (dtype == DType::UInt64) dtype = DType::WideUInt64;
  }
  return {dtype, average ? ReduceOp::Sum : operation.op, operation.prescale, operation.postscale,
          average ? static_cast<int>(members) : 1};
}

size_t execute(const Side& side, Waiter& waiter, const std::vector<OperationPtr>& batch) {
  const Layout& layout = side.host.layout();
  std::map<Reduction, Fused> reductions;
  std::map<Reduction, std::vector<AdasumTensor>> adasums;
  std::map<size_t, Fused> broadcasts;  // by root
  size_t passes = 0;

  for (const OperationPtr& operation : batch) {
    const Kind kind = operation->kind;
    for (const Tensor& tensor : operation->tensors) {
      if (!side.takes(tensor)) continue;
      const Region input(tensor.input, tensor.bytes()), output(tensor.output, tensor.bytes());
      const Reduction reduction = reduction_of(*operation, tensor, layout.size());
      if ((kind == Kind::Allreduce || kind == Kind::Broadcast) && !side.on_gpu &&
          tensor.output != tensor.input) {
        prefer_huge_pages(tensor.output, tensor.bytes());
      }
      if (operation->op == ReduceOp::Adasum) {
        adasums[reduction].push_back({input, output});
      } else if (kind == Kind::Allreduce) {
        reductions[reduction].add(input, output);
      } else if (kind == Kind::Broadcast) {
        const auto root =
            std::lower_bound(layout.ranks.begin(), layout.ranks.end(), operation->peer);
        broadcasts[root - layout.ranks.begin()].add(input, output);
      } else if (kind == Kind::Reducescatter) {
        reducescatter(side, waiter, reduction, tensor);
        ++passes;
      } else {
        kind == Kind::Allgather ? allgather(side, waiter, *operation)
                                : alltoall(side, waiter, *operation);
        ++passes;
        break;  // that was the whole group
      }
    }
  }

  for (const auto& [reduction, fused] : reductions) {
    side.route_for(reduction).allreduce(waiter, reduction, fused.inputs.all(), fused.outputs.all());
  }
  for (const auto& [reduction, tensors] : adasums) {
    adasum(side.host, side.route, waiter, reduction, tensors, side.adasum_averages_nodes);
  }
  for (const auto& [root, fused] : broadcasts) {
    if (root == layout.me) side.route.memory().copy(fused.inputs.all(), fused.outputs.all());
    side.route.broadcast(waiter, fused.outputs.all(), root);
  }
  return passes + reductions.size() + adasums.size() + broadcasts.size();
}

}  // namespace hpcdl
