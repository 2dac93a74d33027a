#include "collectives/node_group.h"

#include <string>

namespace hpcdl {

// Reduces `own`, read where it lies, with what the peers have at `slot_offset` of their slots,
// or with the one peer's `tray`.
void NodeGroup::reduce_chunk(const Reduction& reduction, Region own, size_t slot_offset,
                             Region output, Form output_form, const char* tray) {
  const size_t in_unit = element_bytes(reduction.dtype, Form::Tensor);
  const size_t out_unit = element_bytes(reduction.dtype, output_form);
  own.for_each([&](const char* input, size_t input_at, size_t input_bytes) {
    const Region targets =
        output.slice(input_at / in_unit * out_unit, input_bytes / in_unit * out_unit);
    targets.for_each([&](char* target, size_t target_at, size_t target_bytes) {
      const size_t skip = target_at / out_unit * in_unit;
      for (size_t member = 0; member < size(); ++member) {
        const char* const theirs = tray ? tray : board_->slot_of(member) + slot_offset;
        sources_[member] = skip + (member == me() ? input : theirs + input_at);
      }
      reduce({reduction, Form::Tensor, output_form, sources_.data(), size(), target,
              target_bytes / out_unit});
    });
  });
}

void NodeGroup::allreduce(Waiter& waiter, const Reduction& reduction, Region input, Region output) {
  if (size() == 1) return reduce_chunk(reduction, input, 0, output, Form::Tensor);
  for (size_t at = 0; at < input.size(); at += chunk_bytes()) {
    const Region chunk = input.slice(at, chunk_bytes());
    const bool is_pair = size() == 2;
    chunk.copy_to(is_pair ? board_->tray() : board_->next_slot());
    is_pair ? board_->swap_trays(waiter) : board_->sync(waiter, Awaited::Data);
    reduce_chunk(reduction, chunk, 0, output.slice(at, chunk_bytes()), Form::Tensor,
                 is_pair ? board_->tray() : nullptr);
  }
}

void NodeGroup::reduce_scatter(Waiter& waiter, const Reduction& reduction,
                               const std::vector<Region>& inputs, Region output, Form output_form) {
  if (size() == 1) return reduce_chunk(reduction, inputs[0], 0, output, output_form);
  const size_t in_unit = element_bytes(reduction.dtype, Form::Tensor);
  const size_t out_unit = element_bytes(reduction.dtype, output_form);
  const size_t piece = chunk_bytes() / inputs.size() / kCacheLine * kCacheLine;
  for (size_t at = 0, end = longest(inputs); at < end; at += piece) {
    for (size_t owner = 0; owner < inputs.size(); ++owner) {
      if (owner == me()) continue;
      inputs[owner].slice(at, piece).copy_to(board_->next_slot() + owner * piece);
    }
    board_->sync(waiter, Awaited::Data);
    if (me() >= inputs.size()) continue;
    reduce_chunk(reduction, inputs[me()].slice(at, piece), me() * piece,
                 output.slice(at / in_unit * out_unit, piece / in_unit * out_unit), output_form);
  }
}

void NodeGroup::share(Waiter& waiter, const std::vector<Region>& parts) {
  if (size() == 1) return;
  for (size_t at = 0, end = longest(parts); at < end; at += chunk_bytes()) {
    if (me() < parts.size()) parts[me()].slice(at, chunk_bytes()).copy_to(board_->next_slot());
    board_->sync(waiter, Awaited::Data);
    for (size_t owner = 0; owner < parts.size(); ++owner) {
      if (owner != me()) parts[owner].slice(at, chunk_bytes()).copy_from(board_->slot_of(owner));
    }
  }
}

void NodeGroup::exchange_messages(Waiter& waiter, std::string_view mine,
                                  const std::function<void(std::string_view)>& visit) {
  if (size() == 1) return visit(mine);
  // A slot holds the length, and the message too if it fits.
  const size_t room = chunk_bytes() - sizeof(size_t);
  const auto length_of = [&](size_t member) {
    return *reinterpret_cast<const size_t*>(board_->slot_of(member));
  };
  *reinterpret_cast<size_t*>(board_->next_slot()) = mine.size();
  if (mine.size() <= room) mine.copy(board_->next_slot() + sizeof(size_t), mine.size());
  board_->sync(waiter, Awaited::Arrival);

  bool all_fit = true;
  for (size_t member = 0; member < size(); ++member) all_fit &= length_of(member) <= room;
  if (all_fit) {
    for (size_t member = 0; member < size(); ++member) {
      visit({board_->slot_of(member) + sizeof(size_t), length_of(member)});
    }
    return;
  }

  std::vector<std::string> messages(size());
  std::vector<Region> parts;
  for (size_t member = 0; member < size(); ++member) {
    messages[member] = member == me() ? std::string(mine) : std::string(length_of(member), '\0');
    parts.emplace_back(messages[member].data(), messages[member].size());
  }
  share(waiter, parts);
  for (const std::string& message : messages) visit(message);
}

}  // namespace hpcdl
