#pragma once

namespace hpcdl {

// Work that must end before a tensor is read, such as a kernel on the framework's stream.
struct ReadyEvent {
  virtual ~ReadyEvent() = default;
  virtual bool has_happened() = 0;
};

}  // namespace hpcdl
