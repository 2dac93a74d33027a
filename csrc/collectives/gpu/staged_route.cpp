#include "collectives/gpu/staged_route.h"

namespace hpcdl {

// Smaller than the other routes' windows: the first and the last copy overlap with nothing.
constexpr size_t kWindowsPerStage = 8;

StagedRoute::StagedRoute(Communicator& host, GpuMemory& memory)
    : host_(host),
      memory_(memory),
      window_bytes_(std::max(round_up(memory.window_bytes() / kWindowsPerStage, kCacheLine),
                             kCacheLine * host.layout().size())),
      slots_(memory.gpu(), GpuBuffer::Kind::Pinned) {}

// A slot has a window for inputs and one for outputs, each shared by `parts` regions. The stream's
// order keeps a slot from being filled before it has been emptied.
void StagedRoute::pipeline(Waiter& waiter, const Regions& inputs, const Regions& outputs,
                           size_t parts, const HostWork& work, size_t at_least) {
  const size_t piece = window_bytes_ / parts / kCacheLine * kCacheLine;
  const size_t end = std::max({longest(inputs), longest(outputs), at_least});
  char* const slots = slots_.at_least(4 * window_bytes_);
  const auto slot = [&](size_t at, bool for_outputs, const Regions& pieces) {
    return Region(slots + (at / piece % 2 * 2 + for_outputs) * window_bytes_,
                  bounds_of(pieces).back());
  };
  const auto download = [&](size_t at) {
    const Regions pieces = slices(inputs, at, piece);
    memory_.copy(joined(pieces).all(), slot(at, false, pieces));
    return memory_.record();
  };

  Gpu::EventPtr next = end > 0 ? download(0) : nullptr;
  for (size_t at = 0; at < end; at += piece) {
    const Gpu::EventPtr arrived = next;
    if (at + piece < end) next = download(at + piece);
    GpuMemory::wait_for(waiter, *arrived);
    const Regions in = slices(inputs, at, piece), out = slices(outputs, at, piece);
    const Region results = slot(at, true, out);
    work(split(slot(at, false, in), bounds_of(in)), split(results, bounds_of(out)));
    memory_.copy(results, joined(out).all());
  }
}

void StagedRoute::allreduce(Waiter& waiter, const Reduction& reduction, Region input,
                            Region output) {
  pipeline(waiter, {input}, {output}, 1, [&](const Regions& in, const Regions& out) {
    host_.allreduce(waiter, reduction, in[0], out[0]);
  });
}

void StagedRoute::reducescatter(Waiter& waiter, const Reduction& reduction, const Regions& blocks,
                                Region output) {
  pipeline(waiter, blocks, {output}, blocks.size(), [&](const Regions& in, const Regions& out) {
    host_.reducescatter(waiter, reduction, in, out[0]);
  });
}

void StagedRoute::allgather(Waiter& waiter, const Regions& blocks) {
  const size_t me = host_.layout().me;
  Regions others = blocks;
  others[me] = {};
  pipeline(waiter, {blocks[me]}, others, blocks.size(), [&](const Regions& in, Regions out) {
    out[me] = in[0];
    host_.allgather(waiter, out);
  });
}

void StagedRoute::broadcast(Waiter& waiter, Region data, size_t root) {
  const bool sends = root == host_.layout().me;
  pipeline(waiter, {sends ? data : Region()}, {sends ? Region() : data}, 1,
           [&](const Regions& in, const Regions& out) {
             host_.broadcast(waiter, sends ? in[0] : out[0], root);
           });
}

void StagedRoute::alltoall(Waiter& waiter, const Regions& sends, const Regions& receives) {
  const size_t me = host_.layout().me;
  memory_.copy(sends[me], receives[me]);
  Regions outgoing = sends, incoming = receives;
  outgoing[me] = incoming[me] = {};
  // Only a pair knows its block's length, but all members have to take as many windows.
  uint64_t longest_block = longest(outgoing);
  const Region number(&longest_block, sizeof longest_block);
  host_.allreduce(waiter, {DType::UInt64, ReduceOp::Max}, number, number);
  pipeline(
      waiter, outgoing, incoming, sends.size(),
      [&](const Regions& in, const Regions& out) { host_.alltoall(waiter, in, out); },
      longest_block);
}

}  // namespace hpcdl
