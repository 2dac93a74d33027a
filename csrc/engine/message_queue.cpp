#include "engine/message_queue.h"

#include <utility>

#include "collectives/gpu/gpu_memory.h"

namespace hpcdl {

// Process sets have keys with the top bit set.
uint64_t MessageQueue::pair_key(int rank) const {
  const auto [low, high] = std::minmax(rank, context_->options.rank);
  return static_cast<uint64_t>(low) << 32 | static_cast<uint64_t>(high);
}

void MessageQueue::check() {
  if (auto stopped = context_->membership->own_failure()) throw context_->stop(*stopped, false);
  for (const auto& [rank, peer] : peers_) {
    if (peer.is_busy()) context_->require(pair_key(rank), {rank});
  }
}

void MessageQueue::advance(Waiter& waiter) {
  const bool data_is_moving = std::any_of(
      peers_.begin(), peers_.end(), [](const auto& entry) { return !entry.second.moving.empty(); });
  const Awaited awaited = awaits_events()  ? Awaited::Event
                          : data_is_moving ? Awaited::Data
                                           : Awaited::Arrival;
  waiter.until(awaited, [&] {
    bool moved = context_->router.poll();
    for (auto& [rank, peer] : peers_) moved |= progress(rank, peer);
    return moved || has_submissions();
  });
  for (const OperationPtr& operation : finished_) {
    if (operation->gpu) deliver(waiter, *operation);
  }
  finish(finished_);
  finished_.clear();
  if (!has_submissions()) return;
  for (const OperationPtr& operation : take_submissions()) {
    if (operation->gpu) stage(waiter, *operation);
    begin(operation);
  }
}

void MessageQueue::copy_on_gpu(Waiter& waiter, const char* source, char* target, size_t bytes) {
  if (bytes == 0) return;
  Gpu& gpu = *context_->gpu()->gpu;
  const Piece piece{source, target, bytes};
  const Stream stream = context_->gpu()->message_stream;
  gpu.enter()->copy(stream, &piece, 1);
  GpuMemory::wait_for(waiter, *gpu.record(stream));
}

// Points the side of the tensor that the transport uses at host memory.
void MessageQueue::stage(Waiter& waiter, Operation& operation) {
  Tensor& tensor = operation.tensors[0];
  tensor.result = Buffer(tensor.bytes());
  if (operation.kind == Kind::Send) {
    copy_on_gpu(waiter, tensor.input, tensor.result.data(), tensor.bytes());
    tensor.input = tensor.result.data();
  } else {
    tensor.input = std::exchange(tensor.output, tensor.result.data());
  }
}

void MessageQueue::deliver(Waiter& waiter, Operation& operation) {
  Tensor& tensor = operation.tensors[0];
  if (operation.kind == Kind::Receive && !operation.failure) {
    copy_on_gpu(waiter, tensor.output, const_cast<char*>(tensor.input), tensor.bytes());
  }
  tensor.result = Buffer();
}

void MessageQueue::begin(const OperationPtr& operation) {
  const int rank = operation->peer;
  const Tensor& tensor = operation->tensors[0];
  const Envelope envelope{operation->set_key, operation->tag, tensor.elements(),
                          static_cast<uint64_t>(tensor.dtype)};
  context_->membership->steps_of(pair_key(rank));
  Peer& peer = peers_[rank];
  if (operation->kind == Kind::Send) {
    peer.sends[envelope.channel()].push_back({operation, envelope});
    return answer_requests(rank, peer, envelope.channel());
  }
  Message& message = peer.receives[envelope.channel()].emplace_back(Message{operation, envelope});
  message.envelope_sent = context_->router.send(
      rank, kRequestTag, reinterpret_cast<char*>(&message.envelope), sizeof(Envelope));
}

std::optional<MessageQueue::Envelope> MessageQueue::listen(int rank, int tag, Listener& listener) {
  if (!listener.arrival) {
    listener.arrival = context_->router.receive(
        rank, tag, reinterpret_cast<char*>(&listener.envelope), sizeof(Envelope));
    context_->router.poll();
  }
  if (!listener.arrival->done()) return std::nullopt;
  listener.arrival = nullptr;
  return listener.envelope;
}

// Moves the oldest waiting message of the channel on, with a failure if the two ends disagree.
MessageQueue::Message& MessageQueue::match(Peer& peer, std::map<Channel, Messages>& waiting,
                                           const Envelope& theirs) {
  Messages& queue = waiting.at(theirs.channel());
  peer.moving.splice(peer.moving.end(), queue, queue.begin());
  if (queue.empty()) waiting.erase(theirs.channel());
  Message& message = peer.moving.back();
  Operation& operation = *message.operation;
  message.matched = context_->timeline.now();

  const Envelope& mine = message.envelope;
  if (mine.elements == theirs.elements && mine.dtype == theirs.dtype) return message;
  const auto gave = [](int rank, const Envelope& envelope) {
    return "rank " + std::to_string(rank) + " gave " + std::to_string(envelope.elements) + " x " +
           kDTypes[envelope.dtype].name;
  };
  operation.failure.emplace(Failure::Type::Mismatch, "Mismatched tensors for " + operation.label() +
                                                         ": " + gave(context_->options.rank, mine) +
                                                         "; " + gave(operation.peer, theirs));
  return message;
}

void MessageQueue::answer_requests(int rank, Peer& peer, Channel channel) {
  while (peer.sends.count(channel) && peer.requests.count(channel)) {
    std::deque<Envelope>& requests = peer.requests[channel];
    Message& message = match(peer, peer.sends, requests.front());
    requests.pop_front();
    if (requests.empty()) peer.requests.erase(channel);

    message.envelope_sent = context_->router.send(
        rank, kReplyTag, reinterpret_cast<char*>(&message.envelope), sizeof(Envelope));
    const Tensor& tensor = message.operation->tensors[0];
    if (message.operation->failure || tensor.bytes() == 0) continue;
    message.data_moved = context_->router.send(rank, kReplyTag, tensor.input, tensor.bytes());
  }
}

bool MessageQueue::progress(int rank, Peer& peer) {
  bool moved = false;
  std::optional<Envelope> theirs;
  while (!peer.sends.empty() && (theirs = listen(rank, kRequestTag, peer.for_request))) {
    peer.requests[theirs->channel()].push_back(*theirs);
    answer_requests(rank, peer, theirs->channel());
    moved = true;
  }
  while (!peer.receives.empty() && (theirs = listen(rank, kReplyTag, peer.for_reply))) {
    Message& message = match(peer, peer.receives, *theirs);
    const Tensor& tensor = message.operation->tensors[0];
    if (!message.operation->failure && tensor.bytes() > 0) {
      message.data_moved = context_->router.receive(rank, kReplyTag, tensor.output, tensor.bytes());
    }
    moved = true;
  }
  peer.moving.remove_if([&](const Message& message) {
    if (!message.envelope_sent->done()) return false;
    if (message.data_moved && !message.data_moved->done()) return false;
    ++context_->membership->steps_of(pair_key(rank));
    context_->timeline.record(*message.operation, context_->router.local_index(rank) >= 0,
                              message.matched);
    finished_.push_back(message.operation);
    return moved = true;
  });
  return moved;
}

}  // namespace hpcdl
