// A request list has the operations that ranks have submitted since the last round. Merging lists
// adds up the ranks behind each request, so the result is as long as the number of operations, not
// of ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "common/wire.h"
#include "negotiation/inline_payload.h"

namespace hpcdl {

struct Request {
  static constexpr uint32_t kUncached = UINT32_MAX, kUnequalRows = UINT32_MAX;

  uint32_t cache_id = kUncached;
  std::string_view signature;  // only if uncached
  uint64_t sequence = 0;
  uint32_t ranks = 1;
  uint32_t joined_ranks = 0;     // those of `ranks` that request it only because they have joined
  uint32_t rows = kUnequalRows;  // of an allgather or alltoall, if all of `ranks` send as many

  // If set, this is no request but a notice: `ranks` members from this one on are blocked until the
  // operation runs.
  int first_stuck = -1;

  // Requests stand in this order.
  auto subject() const { return std::tie(cache_id, signature, sequence, first_stuck); }

  bool is_continued_by(const Request& next) const {
    return first_stuck >= 0 &&
           next.subject() == std::make_tuple(cache_id, signature, sequence,
                                             first_stuck + static_cast<int>(ranks));
  }

  void write(std::string& list) const {
    put(list, cache_id);
    if (cache_id == kUncached) put_text(list, signature);
    put(list, sequence, ranks, joined_ranks, rows, first_stuck);
  }

  // Returns false at the end of the request list.
  bool read(Reader& reader) {
    if (reader.at_end()) return false;
    cache_id = reader.get<uint32_t>();
    signature = cache_id == kUncached ? reader.get_text() : std::string_view();
    sequence = reader.get<uint64_t>();
    ranks = reader.get<uint32_t>();
    joined_ranks = reader.get<uint32_t>();
    rows = reader.get<uint32_t>();
    first_stuck = reader.get<int>();
    return true;
  }
};

// The clock only orders ranks whose joins fall into the same round.
struct LatestJoin {
  int64_t time = 0;
  int64_t rank = -1;
};

// Opens every request list, before the inline payload and the requests.
struct ListHeader {
  static constexpr int64_t kNoLaunchTime = INT64_MAX;

  LatestJoin latest_join;
  int64_t launch_time = kNoLaunchTime;  // the latest that a member proposes; see LaunchOrder
};

static_assert(sizeof(ListHeader) + sizeof(uint32_t) == kPayloadOffset);

inline void merge_request_lists(std::string_view lower, std::string_view higher,
                                std::string& merged) {
  Reader left(lower), right(higher);
  const auto first = left.get<ListHeader>(), second = right.get<ListHeader>();
  merged.clear();
  put(merged,
      ListHeader{(first.latest_join.time > second.latest_join.time ? first : second).latest_join,
                 std::max(first.launch_time, second.launch_time)});

  const std::string_view left_payload = left.get_text(), right_payload = right.get_text();
  Request a, b;
  bool has_a = a.read(left), has_b = b.read(right);
  // A request list with an inline payload has one request.
  const bool is_inline =
      !left_payload.empty() && !right_payload.empty() && a.subject() == b.subject();
  put_text_by(merged, [&] {
    if (is_inline) InlinePayloads::merge(left_payload, right_payload, merged);
  });

  std::optional<Request> latest;
  while (has_a || has_b) {
    const bool take_a = has_a && (!has_b || a.subject() <= b.subject());
    const bool take_b = has_b && (!has_a || b.subject() <= a.subject());
    if (take_a && take_b) {
      a.ranks += b.ranks;
      a.joined_ranks += b.joined_ranks;
      if (a.rows != b.rows) a.rows = Request::kUnequalRows;
    }
    const Request& next = take_a ? a : b;
    if (latest && latest->is_continued_by(next)) {
      latest->ranks += next.ranks;
    } else {
      if (latest) latest->write(merged);
      latest = next;
    }
    if (take_a) has_a = a.read(left);
    if (take_b) has_b = b.read(right);
  }
  if (latest) latest->write(merged);
}

}  // namespace hpcdl
