#include "health/side_channel.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>

#include "common/background_thread.h"
#include "common/wire.h"

namespace hpcdl {

SideChannel::SideChannel(int rank, const std::vector<Link>& links,
                         std::function<void(std::string_view)> on_message,
                         std::function<void(int)> on_link_closed)
    : rank_(rank),
      on_message_(std::move(on_message)),
      on_link_closed_(std::move(on_link_closed)),
      wake_descriptor_(eventfd(0, EFD_CLOEXEC)) {
  if (wake_descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  for (const Link& link : links) connections_.push_back({link});
  if (!links.empty()) thread_ = start_background_thread("hpcdl-side", [this] { run(); });
}

SideChannel::~SideChannel() {
  {
    const std::lock_guard lock(mutex_);
    destroying_ = true;
  }
  wake_thread();
  if (thread_.joinable()) thread_.join();
  close_inherited_sockets();
  close(wake_descriptor_);
}

void SideChannel::close_inherited_sockets() const {
  for (const Connection& connection : connections_) close(connection.link.socket);
}

void SideChannel::wake_thread() const { eventfd_write(wake_descriptor_, 1); }

std::vector<int> SideChannel::neighbours() const {
  std::vector<int> ranks;
  for (const Connection& connection : connections_) ranks.push_back(connection.link.rank);
  return ranks;
}

void SideChannel::send(std::string_view message, int receiver) {
  std::string packet;
  put(packet, Address{rank_, receiver});
  forward(packet.append(message), nullptr);
  const std::lock_guard lock(mutex_);
  // At once, since the process may be about to end.
  for (Connection& connection : connections_) flush(connection);
  wake_thread();
}

void SideChannel::forward(std::string_view packet, const Connection* origin) {
  const auto address = Reader(packet).get<Address>();
  const std::lock_guard lock(mutex_);
  if (origin && address.receiver == kEveryone) paths_[address.sender] = origin;
  const auto path = paths_.find(address.receiver);
  for (Connection& connection : connections_) {
    const bool leads_there = path == paths_.end() || path->second == &connection;
    if (connection.open && &connection != origin && leads_there)
      put_text(connection.unsent, packet);
  }
}

void SideChannel::flush(Connection& connection) {
  if (connection.unsent.empty()) return;
  const ssize_t sent = ::send(connection.link.socket, connection.unsent.data(),
                              connection.unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  // A broken link shows when it is read, after the peer's last message.
  if (sent >= 0 || errno != EAGAIN) connection.unsent.erase(0, sent < 0 ? SIZE_MAX : sent);
}

void SideChannel::retire() {
  const std::lock_guard lock(mutex_);
  retired_ = true;
  wake_thread();
}

bool SideChannel::is_needed_locked() const {
  size_t open = 0;
  for (const Connection& connection : connections_) {
    if (connection.open && !connection.unsent.empty()) return true;
    open += connection.open;
  }
  return !retired_ || open > 1;
}

bool SideChannel::is_needed() {
  const std::lock_guard lock(mutex_);
  return is_needed_locked();
}

void SideChannel::wait_until_not_needed() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !is_needed_locked(); });
}

void SideChannel::run() {
  std::vector<pollfd> watched(connections_.size() + 1);
  watched.back() = {wake_descriptor_, POLLIN, 0};
  for (;;) {
    {
      const std::lock_guard lock(mutex_);
      for (size_t index = 0; index < connections_.size(); ++index) {
        Connection& connection = connections_[index];
        flush(connection);
        watched[index].fd = connection.open ? connection.link.socket : -1;
        watched[index].events = connection.unsent.empty() ? POLLIN : POLLIN | POLLOUT;
      }
      if (destroying_ || !is_needed_locked()) break;
    }
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    eventfd_t wakes;
    if (watched.back().revents) eventfd_read(wake_descriptor_, &wakes);
    for (size_t index = 0; index < connections_.size(); ++index) {
      if (watched[index].revents & ~POLLOUT) read_from(connections_[index]);
    }
  }
  for (const Connection& connection : connections_) shutdown(connection.link.socket, SHUT_WR);
  changed_.notify_all();
}

void SideChannel::read_from(Connection& connection) {
  char bytes[64 << 10];
  const ssize_t count = recv(connection.link.socket, bytes, sizeof bytes, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return;
  if (count <= 0) {
    on_link_closed_(connection.link.rank);
    const std::lock_guard lock(mutex_);
    connection.open = false;
    return;
  }
  connection.received.append(bytes, count);
  std::string_view rest = connection.received;
  while (rest.size() >= sizeof(uint32_t) &&
         rest.size() - sizeof(uint32_t) >= Reader(rest).get<uint32_t>()) {
    const std::string_view packet = Reader(rest).get_text();
    const int receiver = Reader(packet).get<Address>().receiver;
    if (receiver != rank_) forward(packet, &connection);
    if (receiver == rank_ || receiver == kEveryone) on_message_(packet.substr(sizeof(Address)));
    rest.remove_prefix(sizeof(uint32_t) + packet.size());
  }
  connection.received.erase(0, connection.received.size() - rest.size());
}

}  // namespace hpcdl
