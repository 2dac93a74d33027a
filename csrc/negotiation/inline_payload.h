// A tiny allreduce carries its data in the request list that proposes it. If all members propose
// just that operation in one round, as blocking calls do, it takes no pass of its own.
#pragma once

#include <string>
#include <string_view>

#include "ops/operation.h"

namespace hpcdl {

// With its request, this fits the first message of a round between nodes.
constexpr size_t kInlineBytes = 64;

// Empty if the operation cannot go inline.
void write_inline_payload(const Operation& operation, std::string& payload);

// Appends the reduction of two inline payloads of one operation.
void merge_inline_payloads(std::string_view lower, std::string_view higher, std::string& merged);

// Gives the operation its result, with the bits that a pass would give.
void deliver_inline_payload(std::string_view payload, size_t members, Operation& operation);

}  // namespace hpcdl
