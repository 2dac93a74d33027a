// A signature is everything about an operation that all ranks must agree on, as one string.
#pragma once

#include <string_view>

#include "ops/operation.h"

namespace hpcdl {

void write_signature(const Operation& operation, std::string& signature);

// An operation with that signature, and no data.
OperationPtr read_signature(std::string_view signature);

// Operations with equal keys are meant to be the same one.
std::string match_key(const Operation& operation, uint64_t sequence);

// Says how the variants of one operation differ. Rank ranks[i] submitted variants[choices[i]], or
// nothing if that is negative, because it has joined.
std::string explain_mismatch(const std::vector<const Operation*>& variants, uint64_t sequence,
                             const std::vector<int>& ranks, const std::vector<int64_t>& choices);

}  // namespace hpcdl
