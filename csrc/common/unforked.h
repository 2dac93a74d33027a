#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

namespace hpcdl {

// Like std::make_shared, but a forked child never destroys the object: its threads do not exist
// there, and its shared memory and GPU are the parent's.
template <class Object, class... Arguments>
std::shared_ptr<Object> make_unforked(Arguments&&... arguments) {
  return {new Object(std::forward<Arguments>(arguments)...), [maker = getpid()](Object* object) {
            if (getpid() == maker) delete object;
          }};
}

}  // namespace hpcdl
