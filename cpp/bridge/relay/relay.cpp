#include "bridge/relay/relay.hpp"

#include <algorithm>

#include "batch/batch.hpp"
#include "bridge/messages.hpp"
#include "ipc/adaptive_spin.hpp"

namespace fastenv {
namespace {

constexpr std::size_t kSlotAt = sizeof(Request);
constexpr std::size_t kTimeAt = sizeof(Reply) + sizeof(std::uint32_t);

// Leaves the channel ready to wake a sleeper.
template <typename Take>
void drain(Channel& channel, const Take& take) {
  for (channel.begin_sleep(1); channel.messages() != 0; channel.begin_sleep(1)) {
    take(channel.receive());
  }
}

bool is_arrival(Bytes reply) { return Reader(reply).get<Reply>() == Reply::kOne; }

// Turns a time into an age, and an age into a time.
void append_with_time_turned(Writer& target, Bytes reply) {
  const std::size_t start = target.size();
  target.append(reply.data(), reply.size());
  if (is_arrival(reply)) {
    Reader reader(reply);
    reader.take(kTimeAt);
    target.patch(start + kTimeAt, seconds_now() - reader.get<double>());
  }
}

// A game's reply may name a row twice: for its last step, and for its reset.
void find_rows(Bytes reply, std::vector<std::uint32_t>& rows) {
  rows.clear();
  Reader reader(Reader(reply).take(reply.size() - sizeof(Effort)));
  reader.take(is_arrival(reply) ? kTimeAt + sizeof(double) : sizeof(Reply));
  while (!reader.done()) {
    if (const Record record = Record::read(reader); (record.flags & flag::kGame) == 0) {
      rows.push_back(record.row);
    } else if (!record.result.empty()) {
      Reader block(record.result);
      const auto first = block.get<std::uint32_t>();
      const auto count = block.get<std::uint32_t>();
      for (std::uint32_t index = 0; index < count; ++index) {
        rows.push_back(first + index);
      }
    }
  }
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());  // NOLINT(*-use-ranges)
}

const Observations& attached(const Observations* observations) {
  if (observations == nullptr) {
    throw MalformedMessage();
  }
  return *observations;
}

}  // namespace

Bytes NearRelay::collect() {
  requests_.rewind();
  drain(*channel_, [this](Bytes request) {
    if (const Request kind = kind_of(request); has_whole_reply(kind)) {
      slot_ = is_call(kind) ? 0 : Reader(request.subspan(kSlotAt)).get<std::uint32_t>();
    }
    requests_.sized([&] { requests_.append(request.data(), request.size()); });
  });
  return requests_.bytes();
}

void NearRelay::deliver(Bytes replies, const Observations* observations) {
  Writer own_reply;
  for (Reader rest(replies); !rest.done();) {
    const Bytes reply = rest.sized();
    if (const Bytes leaves = rest.sized(); !leaves.empty()) {
      find_rows(reply, rows_);
      attached(observations).unpack(is_arrival(reply) ? 0 : slot_, rows_, leaves);
    }
    own_reply.rewind();
    append_with_time_turned(own_reply, reply);
    channel_->send(own_reply.bytes());
  }
}

void FarRelay::deliver(Bytes requests, Dispatch& dispatch) {
  for (Reader rest(requests); !rest.done();) {
    const Bytes request = rest.sized();
    const Request kind = kind_of(request);
    request_.rewind();
    request_.append(request.data(), request.size());
    if (has_whole_reply(kind)) {
      awaits_whole_ = true;
      whole_is_call_ = is_call(kind);
    } else if (kind == Request::kStream) {
      split_request(request, [this](std::uint32_t, Writer&&) { ++arrivals_due_; });
    }
    if (kind == Request::kAdvance && request.size() >= kSlotAt + sizeof(std::uint32_t)) {
      request_.patch(kSlotAt, std::uint32_t{0});  // Nothing is leased on this machine.
    }
    dispatch.send(*channel_, request_.bytes());
  }
}

Bytes FarRelay::collect(const Observations* observations) {
  replies_.rewind();
  drain(*channel_, [&](Bytes reply) {
    replies_.sized([&] { append_with_time_turned(replies_, reply); });
    replies_.sized([&] {
      if (is_arrival(reply) || !whole_is_call_) {
        find_rows(reply, rows_);
        attached(observations).pack(rows_, replies_);
      }
    });
    if (is_arrival(reply)) {
      --arrivals_due_;
    } else {
      awaits_whole_ = false;
    }
  });
  return replies_.bytes();
}

}  // namespace fastenv
