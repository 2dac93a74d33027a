#include "collectives/adasum.h"

#include "kernels/adasum.h"

namespace hpcdl {
namespace {

// `shards` holds a row for each member; `bounds` cut a row into tensors. Row 0 gets the result.
template <class T>
void walk_tree(Communicator& communicator, Waiter& waiter, T* shards,
               const std::vector<size_t>& bounds) {
  const size_t members = communicator.layout().size();
  std::vector<Products> products;
  for (size_t stride = 1; stride < members; stride *= 2) {
    const auto for_each_pair = [&](auto visit) {
      for (size_t left = 0; left + stride < members; left += 2 * stride) {
        for (size_t tensor = 0; tensor + 1 < bounds.size(); ++tensor) {
          T* const a = shards + left * bounds.back() + bounds[tensor];
          visit(a, a + stride * bounds.back(), bounds[tensor + 1] - bounds[tensor]);
        }
      }
    };
    products.clear();
    for_each_pair([&](T* a, T* b, size_t count) { products.push_back(dot_products(a, b, count)); });
    const Region sums(products.data(), products.size() * sizeof(Products));
    communicator.allreduce(waiter, {DType::Float64, ReduceOp::Sum}, sums, sums);
    auto whole = products.begin();
    for_each_pair([&](T* a, T* b, size_t count) { adasum_into(a, b, count, *whole++); });
  }
}

// Everybody's shard for this member, a row each.
Buffer collect_shards(Communicator& communicator, Waiter& waiter,
                      const std::vector<SpanList>& inputs) {
  const size_t members = inputs.size();
  std::vector<Buffer> packed;
  std::vector<Region> sends;
  for (const SpanList& input : inputs) {
    char* data = input.all().contiguous();
    if (!data) input.all().copy_to(data = packed.emplace_back(input.size()).data());
    sends.emplace_back(data, input.size());
  }
  const size_t row_bytes = inputs[communicator.layout().me].size();
  Buffer shards(members * row_bytes);
  communicator.alltoall(
      waiter, sends,
      split(Region(shards.data(), shards.size()), even_bounds(members, members, row_bytes)));
  return shards;
}

}  // namespace

void adasum(Communicator& communicator, Waiter& waiter, const Reduction& reduction,
            const std::vector<AdasumTensor>& tensors) {
  const size_t members = communicator.layout().size();
  const size_t me = communicator.layout().me;
  const size_t unit = element_bytes(reduction.dtype, Form::Tensor);
  const size_t partial_unit = element_bytes(reduction.dtype, Form::Partial);

  // Each tensor is cut on its own, so that its bits do not depend on what it is fused with.
  std::vector<SpanList> inputs(members), outputs(members);
  std::vector<size_t> bounds{0};
  for (const AdasumTensor& tensor : tensors) {
    const std::vector<size_t> cuts = even_bounds(tensor.input.size() / unit, members, unit);
    for (size_t member = 0; member < members; ++member) {
      inputs[member].add(tensor.input.slice(cuts[member], cuts[member + 1] - cuts[member]));
      outputs[member].add(tensor.output.slice(cuts[member], cuts[member + 1] - cuts[member]));
    }
    bounds.push_back(inputs[me].size() / unit);
  }

  const Buffer received = collect_shards(communicator, waiter, inputs);
  const size_t elements = members * bounds.back();
  const Buffer widened(partial_unit == unit ? 0 : elements * partial_unit);
  char* const shards = partial_unit == unit ? received.data() : widened.data();
  const char* const source = received.data();
  reduce({reduction, Form::Tensor, Form::Partial, &source, 1, shards, elements});

  if (reduction.dtype == DType::Float64) {
    walk_tree(communicator, waiter, reinterpret_cast<double*>(shards), bounds);
  } else {
    walk_tree(communicator, waiter, reinterpret_cast<float*>(shards), bounds);
  }

  write_result(reduction, shards, outputs[me].all());
  communicator.allgather(waiter, regions_of(outputs));
}

}  // namespace hpcdl
