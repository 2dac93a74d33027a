#include "negotiation/matcher.h"

#include <algorithm>

#include "ops/executor.h"
#include "ops/signature.h"

namespace hpcdl {
namespace {

uint32_t rows_to_each(const Operation& operation) {
  if (!has_varying_rows(operation.kind) || operation.tensors.size() != 1)
    return Request::kUnequalRows;
  const Shape& rows =
      operation.kind == Kind::Alltoall ? operation.splits : operation.tensors[0].shape;
  if (rows.empty() || (operation.kind == Kind::Alltoall && !are_even(rows)))
    return Request::kUnequalRows;
  return static_cast<uint32_t>(std::min<int64_t>(rows[0], Request::kUnequalRows));
}

}  // namespace

void Matcher::propose(const OperationPtr& operation) {
  std::string key = match_key(*operation, operation->sequence);
  if (operation->kind == Kind::Join) {
    join_key_ = key;
    held_up_.clear();
    my_join_ = {operation->joined_at, ranks_[me_]};
  }
  if (!held_up_.empty()) held_up_.erase(key);
  Match& match = open_[std::move(key)];
  match.own = operation;
  match.requested = true;
  if (requests_.empty()) first_proposed_ = operation.get();
  write_signature(*operation, signature_);
  add_request(signature_, operation->sequence).rows = rows_to_each(*operation);
}

void Matcher::report_stuck(const Operation& operation) {
  write_signature(operation, signature_);
  add_request(signature_, operation.sequence).first_stuck = static_cast<int>(me_);
}

std::vector<int> Matcher::ranks_held_up() const {
  std::vector<int> ranks;
  for (const auto& [key, stuck] : held_up_) ranks.insert(ranks.end(), stuck.begin(), stuck.end());
  return ranks;
}

Request& Matcher::add_request(std::string_view signature, uint64_t sequence) {
  Request& request = requests_.emplace_back();
  request.sequence = sequence;
  if (const auto cached = cache_ids_.find(signature); cached != cache_ids_.end()) {
    request.cache_id = cached->second;
  } else {
    request.signature = uncached_.emplace_back(signature);
  }
  return request;
}

void Matcher::write_request_list(const InlinePayloads& payloads, int64_t launch_time,
                                 std::string& list) {
  std::sort(requests_.begin(), requests_.end(),
            [](const Request& a, const Request& b) { return a.subject() < b.subject(); });
  list.clear();
  put(list, ListHeader{my_join_, launch_time});
  put_text_by(list, [&] {
    if (requests_.size() == 1 && first_proposed_) payloads.write(*first_proposed_, list);
  });
  for (const Request& request : requests_) request.write(list);
  requests_.clear();
  first_proposed_ = nullptr;
  uncached_.clear();
  my_join_ = {};
}

std::shared_ptr<const Matcher::Variant> Matcher::variant_of(const Request& request) {
  if (request.cache_id != Request::kUncached) return cache_.at(request.cache_id);
  if (const auto cached = cache_ids_.find(request.signature); cached != cache_ids_.end()) {
    return cache_[cached->second];
  }
  cache_.push_back(std::make_shared<Variant>(
      Variant{std::string(request.signature), read_signature(request.signature)}));
  cache_ids_.emplace(cache_.back()->signature, static_cast<uint32_t>(cache_.size() - 1));
  return cache_.back();
}

std::string_view Matcher::count(std::string_view merged_list, std::vector<Match>& matches) {
  Reader reader(merged_list);
  const auto latest_join = reader.get<ListHeader>().latest_join;
  if (latest_join.rank >= 0) last_joined_ = static_cast<int>(latest_join.rank);
  const std::string_view payload = reader.get_text();

  for (Request request; request.read(reader);) {
    const auto variant = variant_of(request);
    std::string key = match_key(*variant->example, request.sequence);
    if (request.first_stuck >= 0) {
      // The operation cannot have run without this rank, but may just have with it.
      const auto open = open_.find(key);
      if (open != open_.end() && !open->second.requested && join_key_.empty()) {
        const auto first = ranks_.begin() + request.first_stuck;
        std::copy(first, first + request.ranks, std::back_inserter(held_up_[key]));
      }
      continue;
    }
    const auto entry = open_.try_emplace(std::move(key)).first;
    Match& match = entry->second;
    if (std::none_of(match.variants.begin(), match.variants.end(),
                     [&](const auto& known) { return known->signature == variant->signature; })) {
      match.variants.push_back(variant);
    }
    match.sequence = request.sequence;
    match.rows =
        match.ranks == 0 || match.rows == request.rows ? request.rows : Request::kUnequalRows;
    match.ranks += request.ranks;
    match.joined_ranks += request.joined_ranks;
    if (match.ranks == ranks_.size() && variant->example->kind != Kind::Join) {
      matches.push_back(std::move(match));
      open_.erase(entry);
    }
  }

  // Emptying a full cache costs one step of signatures, and needs no record of use.
  if (cache_.size() > cache_capacity_) {
    cache_ids_.clear();
    cache_.clear();
  }

  // A joined rank requests whatever the others do, and the join ends after all of that.
  if (join_key_.empty()) return payload;
  for (auto& [key, match] : open_) {
    if (!match.requested)
      add_request(match.variants[0]->signature, match.sequence).joined_ranks = 1;
    match.requested = true;
  }
  if (open_.size() == 1 && open_.at(join_key_).ranks == ranks_.size()) {
    matches.push_back(std::move(open_.at(join_key_)));
    open_.clear();
    join_key_.clear();
  }
  return payload;
}

}  // namespace hpcdl
