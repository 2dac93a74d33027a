#include "collectives/gpu/gpu_memory.h"

namespace hpcdl {

char* GpuMemory::transferable(Region region) const {
  char* const data = region.contiguous();
  const auto holds = [&](const auto& entry) { return entry.second.contains(data); };
  return std::any_of(scratch_.begin(), scratch_.end(), holds) ? data : nullptr;
}

void GpuMemory::abandon() {
  for (auto& [use, buffer] : scratch_) buffer.abandon();
}

void GpuMemory::copy(Region source, Region target) {
  pieces_.clear();
  for_each_pair(source, 1, target, 1, [&](const char* from, char* to, size_t bytes) {
    if (from != to) pieces_.push_back({from, to, bytes});
  });
  if (!pieces_.empty()) gpu_->enter()->copy(stream_, pieces_.data(), pieces_.size());
}

void GpuMemory::convert(const Reduction& reduction, Form from, Region source, Form to,
                        Region target) {
  const bool scales = (from == Form::Tensor && reduction.prescale != 1) ||
                      (to == Form::Tensor && (reduction.postscale != 1 || reduction.divisor != 1));
  if (!scales && source.size() == target.size()) return copy(source, target);
  pieces_.clear();
  for_each_pair(source, element_bytes(reduction.dtype, from), target,
                element_bytes(reduction.dtype, to),
                [&](const char* input, char* output, size_t elements) {
                  pieces_.push_back({input, output, elements});
                });
  gpu_->enter()->convert(stream_, reduction, from, to, pieces_.data(), pieces_.size());
}

void GpuMemory::combine(const Reduction& reduction, const char* lower, const char* higher,
                        char* target, size_t bytes) {
  gpu_->enter()->combine(stream_, reduction, lower, higher, target,
                         bytes / element_bytes(reduction.dtype, Form::Partial));
}

std::vector<Products> GpuMemory::dot_products(Waiter& waiter, DType dtype,
                                              const std::vector<VectorPair>& pairs) {
  const auto tiles_of = [](const VectorPair& pair) {
    return round_up(pair.elements, kDotTile) / kDotTile;
  };
  size_t tiles = 0;
  for (const VectorPair& pair : pairs) tiles += tiles_of(pair);
  auto* tile = reinterpret_cast<Products*>(products_.at_least(tiles * sizeof(Products)));
  gpu_->enter()->dot_products(stream_, dtype, pairs.data(), pairs.size(), tile);
  settle(waiter);

  std::vector<Products> products;
  for (const VectorPair& pair : pairs) {
    Products& sum = products.emplace_back();
    for (const Products* end = tile + tiles_of(pair); tile < end; ++tile) sum += *tile;
  }
  return products;
}

void GpuMemory::blend(DType dtype, const std::vector<VectorPair>& pairs) {
  gpu_->enter()->blend(stream_, dtype, pairs.data(), pairs.size());
}

void GpuMemory::order_keys(const Reduction& reduction, bool encodes, Region partials) {
  const size_t unit = element_bytes(reduction.dtype, Form::Partial);
  gpu_->enter()->order_keys(stream_, unit, reduction.op, encodes, partials.contiguous(),
                            partials.size() / unit);
}

char* GpuMemory::zeros(size_t bytes) {
  char* const data = scratch(Scratch::Zeros, bytes);
  gpu_->enter()->zero(stream_, data, bytes);
  return data;
}

}  // namespace hpcdl
