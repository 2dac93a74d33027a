#include "collectives/peer_group.h"

#include <array>

namespace hpcdl {
namespace {

// Up to here latency counts for more than bandwidth.
constexpr size_t kDoublingBytes = 32 << 10;
constexpr size_t kAlltoallPeersAtOnce = 32;

struct Run {
  size_t start = 0;
  size_t length = 0;
};

// `count` blocks from `first` on, wrapping around after the last.
std::array<Run, 2> runs_of(const std::vector<size_t>& bounds, size_t first, size_t count) {
  const size_t blocks = bounds.size() - 1;
  first %= blocks;
  const size_t before_wrap = std::min(count, blocks - first);
  return {Run{bounds[first], bounds[first + before_wrap] - bounds[first]},
          Run{0, bounds[count - before_wrap]}};
}

}  // namespace

PeerGroup::PeerGroup(Transport& transport, int tag, std::vector<int> ranks, size_t me,
                     Memory* memory)
    : transport_(transport),
      tag_(tag),
      ranks_(std::move(ranks)),
      me_(me),
      memory_(memory ? *memory : host_memory_) {
  // Members past the largest power of two hand their part to a twin, and get the result back.
  // The first step is a trade, so that either of the two can wake the other.
  size_t power = 1;
  while (power * 2 <= size()) power *= 2;
  const size_t twin = me_ ^ power;
  if (twin < size()) doubling_.push_back({twin, true, true});
  for (size_t bit = 1; bit < power && me_ < power; bit *= 2) {
    doubling_.push_back({me_ ^ bit, true, true});
  }
  if (twin < size()) doubling_.push_back({twin, me_ < power, me_ >= power});

  halvings_.push_back(size());
  while (halvings_.back() > 1) halvings_.push_back((halvings_.back() + 1) / 2);
}

void PeerGroup::wait_for(Waiter& waiter, Awaited awaited, const TransferPtr& transfer) {
  if (transfer) waiter.until_done(awaited, transport_, [&] { return transfer->done(); });
}

void PeerGroup::exchange(Waiter& waiter, size_t to, Region send, size_t from, Region receive) {
  const size_t window = memory_.window_bytes();
  for (size_t at = 0; at < std::max(send.size(), receive.size()); at += window) {
    const Region out = send.slice(at, window);
    const Region in = receive.slice(at, window);
    char* source = out.contiguous();
    char* target = in.contiguous();
    if (!source && out.size() > 0) {
      source = memory_.scratch(Scratch::Packed, out.size());
      memory_.copy(out, Region(source, out.size()));
    }
    if (!target && in.size() > 0) target = memory_.scratch(Scratch::Unpacked, in.size());
    memory_.settle(waiter);
    TransferPtr sent, received;
    if (target) received = transport_.receive(ranks_[from], tag_, target, in.size());
    if (source) sent = transport_.send(ranks_[to], tag_, source, out.size());
    wait_for(waiter, Awaited::Data, received);
    wait_for(waiter, Awaited::Data, sent);
    memory_.copy(Region(target, in.size()), in);
  }
}

void PeerGroup::expect_head(Step& step) {
  if (step.head_arrival) return;
  step.head_arrival = transport_.receive(ranks_[step.partner], tag_,
                                         reinterpret_cast<char*>(&step.head), sizeof(Head));
}

bool PeerGroup::peer_is_waiting() {
  for (Step& step : doubling_) {
    if (step.sends && step.receives) expect_head(step);
  }
  transport_.poll();
  return std::any_of(doubling_.begin(), doubling_.end(), [](const Step& step) {
    return step.head_arrival && step.head_arrival->done();
  });
}

void PeerGroup::trade_messages(Waiter& waiter, Step& step, const std::string& mine) {
  constexpr size_t kInline = sizeof(Head::start);
  Head head{mine.size(), {}};
  TransferPtr head_sent;
  Region my_tail, their_tail;
  if (step.receives) expect_head(step);
  if (step.sends) {
    mine.copy(head.start, kInline);
    head_sent =
        transport_.send(ranks_[step.partner], tag_, reinterpret_cast<char*>(&head), sizeof head);
    my_tail = Region(mine.data(), mine.size()).slice(kInline, SIZE_MAX);
  }
  if (step.receives) {
    wait_for(waiter, Awaited::Arrival, step.head_arrival);
    step.head_arrival = nullptr;
    theirs_.assign(step.head.start, std::min(step.head.bytes, kInline));
    theirs_.resize(step.head.bytes);
    their_tail = Region(theirs_.data(), theirs_.size()).slice(kInline, SIZE_MAX);
  }
  exchange(waiter, step.partner, my_tail, step.partner, their_tail);
  wait_for(waiter, Awaited::Arrival, head_sent);
}

void PeerGroup::merge_messages(Waiter& waiter, std::string& message, Merge merge) {
  for (Step& step : doubling_) {
    trade_messages(waiter, step, message);
    if (step.sends && step.receives) {
      step.partner < me_ ? merge(theirs_, message, merged_) : merge(message, theirs_, merged_);
      message.swap(merged_);
    } else if (step.receives) {
      message.swap(theirs_);
    }
  }
}

void PeerGroup::allreduce(Waiter& waiter, const Reduction& reduction, char* partials,
                          Region output) {
  const size_t unit = element_bytes(reduction.dtype, Form::Tensor);
  const size_t elements = output.size() / unit;
  const size_t bytes = elements * element_bytes(reduction.dtype, Form::Partial);
  if (bytes > kDoublingBytes) {
    const std::vector<size_t> bounds = even_bounds(elements, size(), unit);
    reduce_scatter(waiter, reduction, partials, even_bounds(elements, size()),
                   output.slice(bounds[me_], bounds[me_ + 1] - bounds[me_]));
    return allgather(waiter, output, bounds);
  }
  char* const theirs = memory_.scratch(Scratch::Incoming, bytes);
  for (const Step& step : doubling_) {
    exchange(waiter, step.partner, Region(partials, step.sends ? bytes : 0), step.partner,
             Region(step.sends ? theirs : partials, step.receives ? bytes : 0));
    if (!step.sends || !step.receives) continue;
    // Both partners put the operands in one order, so that they get the same bits.
    step.partner < me_ ? memory_.combine(reduction, theirs, partials, partials, bytes)
                       : memory_.combine(reduction, partials, theirs, partials, bytes);
  }
  memory_.write_result(reduction, partials, output);
}

// A member answers for the blocks from its own on: at first for all. In each step it passes the far
// half of them to the member at which that half starts, and so receives parts of its near half.
// Each member sends size() - 1 blocks in all, the least possible, whatever the size.
void PeerGroup::reduce_scatter(Waiter& waiter, const Reduction& reduction, char* partials,
                               const std::vector<size_t>& bounds, Region output) {
  const size_t unit = element_bytes(reduction.dtype, Form::Partial);
  for (size_t step = 1; step < halvings_.size(); ++step) {
    const size_t kept = halvings_[step];
    const size_t passed = halvings_[step - 1] - kept;
    const auto far = runs_of(bounds, me_ + kept, passed);
    const auto near = runs_of(bounds, me_, passed);
    for (size_t run = 0; run < far.size(); ++run) {
      const size_t bytes = near[run].length * unit;
      char* const mine = partials + near[run].start * unit;
      char* const theirs = memory_.scratch(Scratch::Incoming, bytes);
      exchange(waiter, (me_ + kept) % size(),
               Region(partials + far[run].start * unit, far[run].length * unit),
               (me_ + size() - kept) % size(), Region(theirs, bytes));
      memory_.combine(reduction, mine, theirs, mine, bytes);
    }
  }
  memory_.write_result(reduction, partials + bounds[me_] * unit, output);
}

// The steps of reduce_scatter(), backwards.
void PeerGroup::allgather(Waiter& waiter, Region all, const std::vector<size_t>& bounds) {
  for (size_t step = halvings_.size() - 1; step > 0; --step) {
    const size_t held = halvings_[step];
    const size_t gained = halvings_[step - 1] - held;
    const auto far = runs_of(bounds, me_ + held, gained);
    const auto near = runs_of(bounds, me_, gained);
    for (size_t run = 0; run < far.size(); ++run) {
      exchange(waiter, (me_ + size() - held) % size(), all.slice(near[run].start, near[run].length),
               (me_ + held) % size(), all.slice(far[run].start, far[run].length));
    }
  }
}

// A binomial tree.
void PeerGroup::broadcast(Waiter& waiter, Region data, size_t root) {
  const size_t place = (me_ + size() - root) % size();
  for (size_t served = 1; served < size(); served *= 2) {
    if (place < served && place + served < size()) {
      exchange(waiter, (me_ + served) % size(), data, me_, {});
    } else if (place >= served && place < 2 * served) {
      exchange(waiter, me_, {}, (me_ + size() - served) % size(), data);
    }
  }
}

void PeerGroup::alltoall(Waiter& waiter, const std::vector<Region>& sends,
                         const std::vector<Region>& receives) {
  memory_.settle(waiter);
  std::vector<TransferPtr> transfers;
  for (size_t shift = 1; shift < size(); ++shift) {
    const size_t to = (me_ + shift) % size();
    const size_t from = (me_ + size() - shift) % size();
    if (char* const target = receives[from].contiguous()) {
      transfers.push_back(transport_.receive(ranks_[from], tag_, target, receives[from].size()));
    }
    if (const char* const source = sends[to].contiguous()) {
      transfers.push_back(transport_.send(ranks_[to], tag_, source, sends[to].size()));
    }
    if (shift % kAlltoallPeersAtOnce == 0 || shift + 1 == size()) {
      for (const TransferPtr& transfer : transfers) wait_for(waiter, Awaited::Data, transfer);
      transfers.clear();
    }
  }
  memory_.copy(sends[me_], receives[me_]);
}

}  // namespace hpcdl
