#include "engine/executor.h"

#include <map>

#include "collectives/adasum.h"

namespace hpcdl {
namespace {

struct Fused {
  SpanList inputs;
  SpanList outputs;
};

Reduction reduction_of(const Operation& operation, const Tensor& tensor, size_t members) {
  const bool average = operation.op == ReduceOp::Average;
  return {tensor.dtype, average ? ReduceOp::Sum : operation.op, operation.prescale,
          operation.postscale, average ? static_cast<int>(members) : 1};
}

// Where consecutive blocks of rows start and end, in bytes.
std::vector<size_t> row_bounds(const std::vector<int64_t>& rows, size_t row_bytes) {
  std::vector<size_t> bounds{0};
  for (const int64_t count : rows) bounds.push_back(bounds.back() + count * row_bytes);
  return bounds;
}

std::vector<Region> allocate_result(Tensor& tensor, const std::vector<int64_t>& rows) {
  const std::vector<size_t> bounds = row_bounds(rows, tensor.row_bytes());
  for (const int64_t count : rows) tensor.result_rows += count;
  tensor.result = Buffer(bounds.back());
  return split(Region(tensor.result.data(), bounds.back()), bounds);
}

void allgather(Communicator& communicator, Waiter& waiter, std::vector<Tensor>& tensors) {
  const Layout& layout = communicator.layout();
  std::vector<int64_t> my_rows;
  for (const Tensor& tensor : tensors) my_rows.push_back(tensor.shape[0]);
  const std::vector<int64_t> all_rows = communicator.allgather_numbers(waiter, my_rows);

  std::vector<SpanList> lists(layout.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    std::vector<int64_t> rows(layout.size());
    for (size_t member = 0; member < rows.size(); ++member) {
      rows[member] = all_rows[member * tensors.size() + index];
    }
    const std::vector<Region> blocks = allocate_result(tensors[index], rows);
    blocks[layout.me].copy_from(tensors[index].input);
    for (size_t member = 0; member < rows.size(); ++member) lists[member].add(blocks[member]);
  }
  communicator.allgather(waiter, regions_of(lists));
}

void alltoall(Communicator& communicator, Waiter& waiter, Operation& operation) {
  const size_t members = communicator.layout().size();
  const auto one_each = [&](const std::vector<int64_t>& numbers) {
    return split(Region(numbers.data(), members * sizeof(int64_t)),
                 even_bounds(members, members, sizeof(int64_t)));
  };
  operation.received_splits.resize(members);
  communicator.alltoall(waiter, one_each(operation.splits), one_each(operation.received_splits));

  Tensor& tensor = operation.tensors[0];
  communicator.alltoall(
      waiter,
      split(Region(tensor.input, tensor.bytes()), row_bounds(operation.splits, tensor.row_bytes())),
      allocate_result(tensor, operation.received_splits));
}

void reducescatter(Communicator& communicator, Waiter& waiter, const Operation& operation) {
  const Layout& layout = communicator.layout();
  for (const Tensor& tensor : operation.tensors) {
    const std::vector<Region> blocks =
        split(Region(tensor.input, tensor.bytes()),
              even_bounds(tensor.shape[0], layout.size(), tensor.row_bytes()));
    communicator.reducescatter(waiter, reduction_of(operation, tensor, layout.size()), blocks,
                               Region(tensor.output, blocks[layout.me].size()));
  }
}

}  // namespace

size_t execute(Communicator& communicator, Waiter& waiter, const std::vector<OperationPtr>& batch) {
  const Layout& layout = communicator.layout();
  std::map<Reduction, Fused> reductions;
  std::map<Reduction, std::vector<AdasumTensor>> adasums;
  std::map<size_t, SpanList> broadcasts;  // by root
  size_t passes = 0;

  for (const OperationPtr& operation : batch) {
    if (operation->op == ReduceOp::Adasum) {
      for (const Tensor& tensor : operation->tensors) {
        adasums[reduction_of(*operation, tensor, layout.size())].push_back(
            {Region(tensor.input, tensor.bytes()), Region(tensor.output, tensor.bytes())});
      }
    } else if (operation->kind == Kind::Allreduce) {
      for (const Tensor& tensor : operation->tensors) {
        Fused& fused = reductions[reduction_of(*operation, tensor, layout.size())];
        fused.inputs.add(Region(tensor.input, tensor.bytes()));
        fused.outputs.add(Region(tensor.output, tensor.bytes()));
      }
    } else if (operation->kind == Kind::Broadcast) {
      const size_t root =
          std::lower_bound(layout.ranks.begin(), layout.ranks.end(), operation->peer) -
          layout.ranks.begin();
      for (const Tensor& tensor : operation->tensors) {
        const Region output(tensor.output, tensor.bytes());
        if (root == layout.me) output.copy_from(tensor.input);
        broadcasts[root].add(output);
      }
    } else if (operation->kind == Kind::Allgather) {
      allgather(communicator, waiter, operation->tensors);
      ++passes;
    } else if (operation->kind == Kind::Alltoall) {
      alltoall(communicator, waiter, *operation);
      ++passes;
    } else if (operation->kind == Kind::Reducescatter) {
      reducescatter(communicator, waiter, *operation);
      passes += operation->tensors.size();
    }
  }

  for (const auto& [reduction, fused] : reductions) {
    communicator.allreduce(waiter, reduction, fused.inputs.all(), fused.outputs.all());
  }
  for (const auto& [reduction, tensors] : adasums) adasum(communicator, waiter, reduction, tensors);
  for (const auto& [root, data] : broadcasts) communicator.broadcast(waiter, data.all(), root);
  return passes + reductions.size() + adasums.size() + broadcasts.size();
}

}  // namespace hpcdl
