#include "negotiation/matcher.h"

#include <algorithm>

#include "ops/signature.h"

namespace hpcdl {

void Matcher::propose(const OperationPtr& operation) {
  std::string key = match_key(*operation, operation->ticket);
  if (operation->kind == Kind::Join) {
    join_key_ = key;
    held_up_.clear();
    my_join_ = {operation->joined_at, ranks_[me_]};
  }
  if (!held_up_.empty()) held_up_.erase(key);
  Match& match = open_[std::move(key)];
  match.own = operation;
  match.voted = true;
  if (votes_.empty() && ranks_.size() > 1) write_rider(*operation, rider_);
  write_signature(*operation, signature_);
  vote(signature_, operation->ticket);
}

void Matcher::report_stuck(const Operation& operation) {
  write_signature(operation, signature_);
  vote(signature_, operation.ticket).first_stuck = static_cast<int>(me_);
}

std::vector<int> Matcher::ranks_held_up() const {
  std::vector<int> ranks;
  for (const auto& [key, stuck] : held_up_) ranks.insert(ranks.end(), stuck.begin(), stuck.end());
  return ranks;
}

Vote& Matcher::vote(std::string_view signature, uint64_t ticket) {
  Vote& vote = votes_.emplace_back();
  vote.ticket = ticket;
  if (const auto cached = cache_ids_.find(signature); cached != cache_ids_.end()) {
    vote.cache_id = cached->second;
  } else {
    vote.signature = uncached_.emplace_back(signature);
  }
  return vote;
}

void Matcher::write_ballot(std::string& ballot) {
  std::sort(votes_.begin(), votes_.end(),
            [](const Vote& a, const Vote& b) { return a.subject() < b.subject(); });
  ballot.clear();
  put(ballot, my_join_);
  put_text(ballot, votes_.size() == 1 ? rider_ : std::string_view());
  for (const Vote& vote : votes_) vote.write(ballot);
  votes_.clear();
  rider_.clear();
  uncached_.clear();
  my_join_ = {};
}

std::shared_ptr<const Matcher::Variant> Matcher::variant_of(const Vote& vote) {
  if (vote.cache_id != Vote::kUncached) return cache_.at(vote.cache_id);
  if (const auto cached = cache_ids_.find(vote.signature); cached != cache_ids_.end()) {
    return cache_[cached->second];
  }
  cache_.push_back(std::make_shared<Variant>(
      Variant{std::string(vote.signature), read_signature(vote.signature)}));
  cache_ids_.emplace(cache_.back()->signature, static_cast<uint32_t>(cache_.size() - 1));
  return cache_.back();
}

std::string_view Matcher::count(std::string_view merged_ballot, std::vector<Match>& matches) {
  Reader reader(merged_ballot);
  const auto latest_join = reader.get<LatestJoin>();
  if (latest_join.rank >= 0) last_joined_ = static_cast<int>(latest_join.rank);
  const std::string_view rider = reader.get_text();

  for (Vote vote; vote.read(reader);) {
    const auto variant = variant_of(vote);
    std::string key = match_key(*variant->example, vote.ticket);
    if (vote.first_stuck >= 0) {
      // The operation cannot have run without this rank, but may just have with it.
      const auto open = open_.find(key);
      if (open != open_.end() && !open->second.voted && join_key_.empty()) {
        const auto first = ranks_.begin() + vote.first_stuck;
        std::copy(first, first + vote.ranks, std::back_inserter(held_up_[key]));
      }
      continue;
    }
    const auto entry = open_.try_emplace(std::move(key)).first;
    Match& match = entry->second;
    if (std::none_of(match.variants.begin(), match.variants.end(),
                     [&](const auto& known) { return known->signature == variant->signature; })) {
      match.variants.push_back(variant);
    }
    match.ticket = vote.ticket;
    match.ranks += vote.ranks;
    match.joined_ranks += vote.joined_ranks;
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

  // A joined rank votes for whatever the others do, and the join ends after all of that.
  if (join_key_.empty()) return rider;
  for (auto& [key, match] : open_) {
    if (!match.voted) vote(match.variants[0]->signature, match.ticket).joined_ranks = 1;
    match.voted = true;
  }
  if (open_.size() == 1 && open_.at(join_key_).ranks == ranks_.size()) {
    matches.push_back(std::move(open_.at(join_key_)));
    open_.clear();
    join_key_.clear();
  }
  return rider;
}

}  // namespace hpcdl
