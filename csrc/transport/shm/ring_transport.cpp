#include "transport/shm/ring_transport.h"

#include <cstring>

namespace hpcdl {
namespace {

// A frame starts on a cache line and never wraps around the end of the ring.
struct alignas(kCacheLine) Frame {
  int tag;
  size_t bytes;

  char* payload() { return reinterpret_cast<char*>(this + 1); }
  size_t footprint() const { return sizeof(Frame) + round_up(bytes, kCacheLine); }
};

}  // namespace

bool RingTransport::Message::advance(size_t bytes) {
  rest += bytes;
  bytes_left -= bytes;
  if (bytes_left > 0) return false;
  transfer->parts_left = 0;
  return true;
}

TransferPtr RingTransport::send(int peer, int tag, const char* data, size_t bytes) {
  auto transfer = std::make_shared<Transfer>();
  const std::lock_guard lock(mutex_);
  refuse_if_aborted();
  peers_[peer].sends.push_back({tag, const_cast<char*>(data), bytes, transfer});
  write_frames(peer);
  return transfer;
}

TransferPtr RingTransport::receive(int peer, int tag, char* data, size_t bytes) {
  auto transfer = std::make_shared<Transfer>();
  const std::lock_guard lock(mutex_);
  refuse_if_aborted();
  Peer& from = peers_[peer];
  from.receives.emplace(tag, Message{tag, data, bytes, transfer});
  if (const auto early = from.early.extract(tag)) {
    deliver(from, tag, early.mapped().data(), early.mapped().size());
  }
  return transfer;
}

bool RingTransport::poll() {
  const std::lock_guard lock(mutex_);
  refuse_if_aborted();
  bool moved = false;
  for (int peer = 0; peer < memory_.ranks(); ++peer) {
    if (!peers_[peer].sends.empty()) moved |= write_frames(peer);
    if (!peers_[peer].receives.empty()) moved |= read_frames(peer);
  }
  return moved;
}

void RingTransport::abort() {
  const std::lock_guard lock(mutex_);
  aborted_ = true;
}

void RingTransport::refuse_if_aborted() const {
  if (aborted_) throw TransportError("shared memory transfers were aborted");
}

bool RingTransport::write_frames(int peer) {
  NodeMemory::Ring& ring = memory_.ring(me_, peer);
  const size_t capacity = memory_.ring_bytes();
  std::deque<Message>& sends = peers_[peer].sends;
  const uint64_t start = ring.written.load();
  const uint64_t limit = ring.read.load() + capacity;
  uint64_t position = start;
  while (!sends.empty() && position < limit) {
    // Frames of a quarter ring let the reader work while the writer does.
    const size_t room = std::min({limit - position, capacity - position % capacity, capacity / 4});
    Message& message = sends.front();
    Frame& frame = *reinterpret_cast<Frame*>(ring.data() + position % capacity);
    frame.tag = message.tag;
    frame.bytes = std::min(message.bytes_left, room - sizeof(Frame));
    std::memcpy(frame.payload(), message.rest, frame.bytes);
    position += frame.footprint();
    const size_t bytes = frame.bytes;
    ring.written.store(position);
    if (message.advance(bytes)) sends.pop_front();
  }
  if (position == start) return false;
  memory_.doorbell(peer).ring();
  return true;
}

bool RingTransport::read_frames(int peer) {
  NodeMemory::Ring& ring = memory_.ring(peer, me_);
  const uint64_t start = ring.read.load();
  const uint64_t limit = ring.written.load();
  uint64_t position = start;
  while (position < limit && !peers_[peer].receives.empty()) {
    Frame& frame = *reinterpret_cast<Frame*>(ring.data() + position % memory_.ring_bytes());
    deliver(peers_[peer], frame.tag, frame.payload(), frame.bytes);
    position += frame.footprint();
    ring.read.store(position);
  }
  if (position == start) return false;
  memory_.doorbell(peer).ring();
  return true;
}

void RingTransport::deliver(Peer& peer, int tag, const char* data, size_t bytes) {
  while (bytes > 0) {
    const auto oldest = peer.receives.lower_bound(tag);
    if (oldest == peer.receives.end() || oldest->first != tag) {
      peer.early[tag].append(data, bytes);
      return;
    }
    Message& message = oldest->second;
    const size_t taken = std::min(bytes, message.bytes_left);
    std::memcpy(message.rest, data, taken);
    if (message.advance(taken)) peer.receives.erase(oldest);
    data += taken;
    bytes -= taken;
  }
}

}  // namespace hpcdl
