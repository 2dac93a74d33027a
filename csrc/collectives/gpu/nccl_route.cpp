#include "collectives/gpu/nccl_route.h"

#include <cmath>

namespace hpcdl {
namespace {

// Places for `pieces` in `window`, `stride` bytes apart, as NCCL's equal blocks need them.
template <class Bytes>
std::vector<Region> padded(char* window, size_t stride, const std::vector<Region>& pieces,
                           Bytes bytes) {
  std::vector<Region> places;
  for (const Region& piece : pieces)
    places.emplace_back(window + places.size() * stride, bytes(piece.size()));
  return places;
}

}  // namespace

std::optional<NcclRoute::Wire> NcclRoute::wire_for(const Reduction& reduction) {
  using nccl::Op;
  using nccl::Type;
  const Op op = reduction.op == ReduceOp::Min       ? Op::Min
                : reduction.op == ReduceOp::Max     ? Op::Max
                : reduction.op == ReduceOp::Product ? Op::Product
                                                    : Op::Sum;
  const auto as = [&](Type type, Op wire_op, size_t numbers = 1) {
    return Wire{type, wire_op, numbers, Form::Partial, reduction, reduction};
  };
  const DType dtype = reduction.dtype, partial = info(dtype).partial;
  if (partial == DType::Bool) return as(Type::UInt8, means_any(reduction.op) ? Op::Max : Op::Min);
  if (partial == DType::Int64) return as(Type::Int64, op);
  if (partial == DType::UInt64) return as(Type::UInt64, op);
  if (op == Op::Min || op == Op::Max) return std::nullopt;  // NCCL would drop a NaN
  const Type real =
      partial == DType::Float32 || partial == DType::Complex64 ? Type::Float32 : Type::Float64;
  if (partial == DType::Complex64 || partial == DType::Complex128) {
    return op == Op::Sum ? std::optional(as(real, op, 2)) : std::nullopt;
  }
  if (dtype == partial || op != Op::Sum) return as(real, op);

  // 16-bit sums travel in 16 bits. An average is divided first, so that it cannot overflow.
  Wire wire{dtype == DType::Float16 ? Type::Float16 : Type::BFloat16,
            op,
            1,
            Form::Tensor,
            {dtype, reduction.op, reduction.prescale},
            {dtype, reduction.op, 1, reduction.postscale}};
  (reduction.prescale < 1 ? wire.after : wire.before).divisor = reduction.divisor;
  // A sum that shrinks afterwards could overflow although the result fits.
  if (dtype == DType::Float16 && std::abs(wire.after.postscale) < wire.after.divisor) {
    return as(real, op);
  }
  return wire;
}

void NcclRoute::allreduce(Waiter& waiter, const Reduction& reduction, Region input, Region output) {
  const std::optional<Wire> wire = wire_for(reduction);
  if (!wire) return fallback_.allreduce(waiter, reduction, input, output);
  const bool as_it_is =
      wire->before.prescale == 1 && (wire->form == Form::Partial || wire->before.divisor == 1);
  const size_t length = memory_.tensor_window(reduction.dtype);
  for (size_t at = 0; at < input.size(); at += length) {
    const Region in = input.slice(at, length), out = output.slice(at, length);
    const size_t bytes = wire->bytes(in.size());
    char* target = bytes == out.size() ? out.contiguous() : nullptr;
    if (!target) target = window();
    const char* source = as_it_is && bytes == in.size() ? in.contiguous() : nullptr;
    if (!source) {
      memory_.convert(wire->before, Form::Tensor, in, wire->form, Region(target, bytes));
      source = target;
    }
    communicator_->run([&](const nccl::Library& nccl, nccl::Comm comm) {
      return nccl.AllReduce(source, target, wire->count(in.size()), wire->type, wire->op, comm,
                            stream());
    });
    memory_.convert(wire->after, wire->form, Region(target, bytes), Form::Tensor, out);
  }
}

void NcclRoute::reducescatter(Waiter& waiter, const Reduction& reduction,
                              const std::vector<Region>& blocks, Region output) {
  const std::optional<Wire> wire = wire_for(reduction);
  if (!wire) return fallback_.reducescatter(waiter, reduction, blocks, output);
  const size_t length = memory_.tensor_window(reduction.dtype, blocks.size());
  for (size_t at = 0, end = longest(blocks); at < end; at += length) {
    const std::vector<Region> pieces = slices(blocks, at, length);
    const size_t stride = wire->bytes(longest(pieces));
    char* const data = window();
    const std::vector<Region> places =
        padded(data, stride, pieces, [&](size_t bytes) { return wire->bytes(bytes); });
    memory_.convert(wire->before, Form::Tensor, joined(pieces).all(), wire->form,
                    joined(places).all());
    communicator_->run([&](const nccl::Library& nccl, nccl::Comm comm) {
      return nccl.ReduceScatter(data, data + me_ * stride, wire->count(longest(pieces)), wire->type,
                                wire->op, comm, stream());
    });
    memory_.convert(wire->after, wire->form, places[me_], Form::Tensor, output.slice(at, length));
  }
}

void NcclRoute::allgather(Waiter&, const std::vector<Region>& blocks) {
  const size_t length = std::max<size_t>(1, memory_.window_bytes() / blocks.size() / 16) * 16;
  for (size_t at = 0, end = longest(blocks); at < end; at += length) {
    std::vector<Region> pieces = slices(blocks, at, length);
    const size_t stride = round_up(longest(pieces), 16);  // NCCL is slow on unaligned blocks
    char* const data = memory_.scratch(Scratch::Partials,
                                       std::max(memory_.window_bytes(), stride * blocks.size()));
    std::vector<Region> places = padded(data, stride, pieces, [](size_t bytes) { return bytes; });
    memory_.copy(pieces[me_], places[me_]);
    communicator_->run([&](const nccl::Library& nccl, nccl::Comm comm) {
      return nccl.AllGather(data + me_ * stride, data, stride, nccl::Type::UInt8, comm, stream());
    });
    pieces[me_] = places[me_] = {};
    memory_.copy(joined(places).all(), joined(pieces).all());
  }
}

void NcclRoute::broadcast(Waiter&, Region data, size_t root) {
  for (size_t at = 0; at < data.size(); at += memory_.window_bytes()) {
    const Region piece = data.slice(at, memory_.window_bytes());
    char* const place = piece.contiguous() ? piece.contiguous() : window();
    if (root == me_) memory_.copy(piece, Region(place, piece.size()));
    communicator_->run([&](const nccl::Library& nccl, nccl::Comm comm) {
      return nccl.Broadcast(place, place, piece.size(), nccl::Type::UInt8, static_cast<int>(root),
                            comm, stream());
    });
    if (root != me_) memory_.copy(Region(place, piece.size()), piece);
  }
}

void NcclRoute::alltoall(Waiter&, const std::vector<Region>& sends,
                         const std::vector<Region>& receives) {
  memory_.copy(sends[me_], receives[me_]);
  communicator_->run([&](const nccl::Library& nccl, nccl::Comm comm) {
    nccl.check(nccl.GroupStart());
    // An error inside a group is reported at its end.
    for (size_t member = 0; member < sends.size(); ++member) {
      if (member == me_) continue;
      const int peer = static_cast<int>(member);
      if (const char* source = sends[member].contiguous()) {
        nccl.Send(source, sends[member].size(), nccl::Type::UInt8, peer, comm, stream());
      }
      if (char* target = receives[member].contiguous()) {
        nccl.Recv(target, receives[member].size(), nccl::Type::UInt8, peer, comm, stream());
      }
    }
    return nccl.GroupEnd();
  });
}

}  // namespace hpcdl
