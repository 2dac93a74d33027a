#include "timeline/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

#include "common/text.h"

namespace hpcdl {
namespace {

constexpr int kTraceVersion = 1;
constexpr std::string_view kTraceEnd = "\n]\n";
constexpr size_t kMostUnwritten = 1 << 20;
// A program may make up a new name at every step.
constexpr size_t kMostRowsRemembered = 100'000;

constexpr std::string_view kActivities[] = {"ALLREDUCE", "ALLGATHER",     "BROADCAST",
                                            "ALLTOALL",  "REDUCESCATTER", "BARRIER",
                                            "JOIN",      "SEND",          "RECV"};

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char letter : text) {
    char escape[8];
    if (letter < ' ' || letter == '"' || letter == '\\') {
      json.append(escape, std::snprintf(escape, sizeof escape, "\\u%04x", letter));
    } else {
      json += static_cast<char>(letter);
    }
  }
  return json + '"';
}

bool write_at(int descriptor, std::string_view text, off_t offset) {
  while (!text.empty()) {
    const ssize_t written = pwrite(descriptor, text.data(), text.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    text.remove_prefix(written);
    offset += written;
  }
  return true;
}

}  // namespace

struct TraceFile::Round {
  uint64_t set_key;
  const std::vector<Arrival>& arrivals;
  TimelineBatch batch;
  int64_t matched, finished;
  // What all of its operations repeat.
  TextBuffer matched_text{}, finished_text{}, batch_text{};
};

TraceFile::TraceFile(TraceOptions options, const std::vector<std::string>& hosts)
    : options_(std::move(options)),
      world_size_(hosts.size()),
      // Without O_NONBLOCK, opening a FIFO would hang.
      descriptor_(
          open(path().c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  TextBuffer arguments;
  arguments.add(R"("start_time_since_epoch_in_micros":)",
                std::chrono::duration_cast<std::chrono::microseconds>(now).count(),
                R"(,"hpcdl_timeline_version":)", kTraceVersion, R"(,"hosts":[)");
  for (const std::string& host : hosts) {
    arguments.add(json_string(host), &host == &hosts.back() ? "]" : ",");
  }
  add_row(arguments.view());
  try {
    flush();
  } catch (const std::system_error&) {
    close(descriptor_);
    throw;
  }
}

TraceFile::~TraceFile() { close(descriptor_); }

void TraceFile::flush() {
  if (unwritten_.view().empty()) return;
  unwritten_.add(kTraceEnd);
  if (!write_at(descriptor_, unwritten_.view(), end_)) {
    const int error = errno;
    // The old end fitted before, so what is there stays valid.
    if (end_ > 0 && ftruncate(descriptor_, end_ + kTraceEnd.size()) == 0) {
      write_at(descriptor_, kTraceEnd, end_);
    }
    throw std::system_error(error, std::generic_category());
  }
  end_ += unwritten_.view().size() - kTraceEnd.size();
  unwritten_.clear();
}

int64_t TraceFile::microseconds(int64_t time, const Arrival& on) const {
  return std::max<int64_t>(time - on.clock_offset - start_, 0) / 1000;
}

void TraceFile::add_row(std::string_view arguments) {
  const int64_t pid = next_pid_++;
  unwritten_.add(pid == 0 ? "[\n" : ",\n", R"({"name":"process_name","ph":"M","pid":)", pid,
                 R"(,"args":{)", arguments, "}},\n",
                 R"({"name":"process_sort_index","ph":"M","pid":)", pid,
                 R"(,"args":{"sort_index":)", pid, "}}");
}

TraceFile::Row& TraceFile::row_for(const Round& round, const TimelineOperation& operation,
                                   std::string_view name, int64_t begin) {
  const bool is_collective = !is_message(operation.kind);
  row_key_.clear();
  put(row_key_, round.set_key);
  row_key_.append(name_of(operation.kind)) += '.';
  if (!is_collective) {
    const int own = round.arrivals[0].rank, peer = operation.peer;
    const bool sends = operation.kind == Kind::Send;
    row_key_ += std::to_string(sends ? own : peer) + "_to_" + std::to_string(sends ? peer : own);
  } else {
    row_key_ += name.empty() ? "noname" : name;
  }
  if (rows_.size() > kMostRowsRemembered) rows_.clear();
  std::vector<Row>& rows = rows_[row_key_];
  // A name is used by one operation at a time, although a new clock offset may suggest otherwise.
  if (!rows.empty() && !name.empty() && is_collective) return rows[0];
  for (Row& row : rows) {
    if (row.free_from <= begin) return row;
  }

  std::string title = row_key_.substr(sizeof round.set_key);
  if (!rows.empty() || (name.empty() && is_collective))
    title += "." + std::to_string(rows.size() + 1);
  std::string arguments = R"("name":)" + json_string(title);
  if (round.batch.members < world_size_) {
    std::vector<int> ranks;
    for (const Arrival& arrival : round.arrivals) ranks.push_back(arrival.rank);
    arguments += R"(,"ranks":)" + json_string(ranks_text(ranks));
  }
  rows.push_back({R"(,"pid":)" + std::to_string(next_pid_), 0});
  add_row(arguments);
  return rows.back();
}

void TraceFile::add_round(uint64_t set_key, std::string_view description,
                          const std::vector<Arrival>& arrivals) {
  Reader reader(description);
  const auto batch = reader.get<TimelineBatch>();
  Round round{set_key, arrivals, batch, microseconds(batch.matched, arrivals[0]),
              microseconds(batch.finished, arrivals[0])};
  round.matched_text.add(R"("ts":)", round.matched);
  round.finished_text.add(",\n", R"({"ph":"E","ts":)", round.finished);
  round.batch_text.add(R"(,"batch":)", ++batches_, R"(,"batch_bytes":)", batch.bytes);
  if (options_.mark_cycles) {
    unwritten_.add(",\n", R"({"ph":"i","name":"CYCLE_START",)", round.matched_text.view(),
                   R"(,"pid":0,"s":"g"})");
  }
  for (size_t index = 0; !reader.at_end(); ++index) {
    add_operation(round, index, reader);
    if (unwritten_.view().size() > kMostUnwritten) flush();
  }
}

void TraceFile::add_operation(const Round& round, size_t index, Reader& description) {
  const auto operation = description.get<TimelineOperation>();
  const std::string_view name = description.get_text();
  Reader shape(description.get_text());
  const Kind kind = operation.kind;
  const std::string_view activity = kActivities[static_cast<size_t>(kind)];
  const std::string_view title = operation.op == ReduceOp::Adasum ? "ADASUM" : activity;
  const Arrival& first_member = round.arrivals[0];

  // Negative for a rank that has joined.
  const auto ready_time = [&](const Arrival& arrival) -> int64_t {
    const std::string_view times = arrival.ready_times;
    const auto time = Reader(times.substr(index * sizeof(int64_t))).get<int64_t>();
    return time == kNoTime ? -1 : std::min(microseconds(time, arrival), round.matched);
  };
  int64_t begin = round.matched;
  for (const Arrival& arrival : round.arrivals) {
    if (const int64_t ready = ready_time(arrival); ready >= 0) begin = std::min(begin, ready);
  }
  // A quicker rank may be ready for the row's next operation before this one has finished the last.
  Row& row = row_for(round, operation, name, std::max(begin, ready_time(first_member)));
  begin = std::min(std::max(begin, row.free_from), round.matched);
  row.free_from = round.finished;

  TextBuffer& text = unwritten_;
  text.add(",\n{\"ph\":\"B\",\"name\":\"NEGOTIATE_", title, R"(","ts":)", begin, row.pid);
  for (const Arrival& arrival : round.arrivals) {
    const int64_t ready = ready_time(arrival);
    if (ready < 0) continue;
    text.add("},\n{\"ph\":\"X\",\"name\":\"", arrival.rank, R"(","ts":)", std::max(ready, begin),
             row.pid, R"(,"dur":0)");
  }
  text.add("},\n{\"ph\":\"E\",", round.matched_text.view(), row.pid,
           "},\n{\"ph\":\"B\",\"name\":\"", title, R"(",)", round.matched_text.view(), row.pid,
           "}");
  const bool has_data = kind != Kind::Barrier && kind != Kind::Join;
  if (has_data) {
    const std::string_view media[] = {"SHM", options_.network, "NCCL", "MPI"};
    text.add(",\n{\"ph\":\"B\",\"name\":\"", media[static_cast<size_t>(operation.medium)], "_",
             kind == Kind::Broadcast ? "BCAST" : activity, R"(",)", round.matched_text.view(),
             row.pid, "}", round.finished_text.view(), row.pid, "}");
  }
  text.add(round.finished_text.view(), row.pid, R"(,"args":{)");
  if (has_data) {
    text.add(R"("dtype":")", info(operation.dtype).name, R"(","shape":"[)");
    while (!shape.at_end()) {
      text.add(shape.get<int64_t>());
      if (!shape.at_end()) text.add(", ");
    }
    text.add(R"(]",)");
  }
  text.add(R"("bytes":)", operation.bytes, round.batch_text.view());
  if (operation.medium == Medium::MpiCollective) text.add(R"(,"mpi_collective":true)");
  if (operation.blocked_since != kNoTime) {
    text.add(R"(,"blocked_since":)",
             std::min(microseconds(operation.blocked_since, first_member), round.finished));
  }
  text.add("}}");
}

}  // namespace hpcdl
