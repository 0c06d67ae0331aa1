#include "ipc/exchange.hpp"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "ipc/dispatch.hpp"
#include "ipc/protocol.hpp"

namespace fastenv {

void Exchange::connect(std::size_t index, std::shared_ptr<Shard> shard) {
  if (index >= connections_.size()) {
    connections_.resize(index + 1);
  }
  disconnect(index);
  connections_[index].shard = std::move(shard);
  connections_[index].state = State::kIdle;
  connections_[index].was_cut = false;
}

void Exchange::disconnect(std::size_t index) {
  Connection& gone = connections_.at(index);
  busy_ -= gone.state == State::kBusy ? 1 : 0;
  queued_ -= gone.state == State::kQueued ? 1 : 0;
  gone.state = State::kLost;
  gone.reply = {};
  gone.shard.reset();
  cut(gone);
}

void Exchange::cut(Connection& connection) {
  if (connection.arrivals_due != 0) {
    arrivals_due_ -= std::exchange(connection.arrivals_due, 0);
    connection.was_cut = true;
    ++connection.generation;
    ++cuts_;
  }
}

void Exchange::begin_round() {
  if (!round_is_over()) {
    throw std::logic_error("the shards are still busy with another request");
  }
  for (Connection& connection : connections_) {
    connection.request.rewind();
    connection.reply = {};
    if (connection.state == State::kAnswered) {
      connection.state = State::kIdle;
    }
  }
  slept_this_round_ = false;
}

void Exchange::send() {
  for (Connection& connection : connections_) {
    if (connection.state == State::kIdle && connection.request.size() != 0) {
      connection.state = State::kQueued;
      ++queued_;
    }
  }
  free_cpus();
  start_queued();
}

void Exchange::free_cpus() {
  if (shares_cpus) {
    openmp_.end_before_step_of(time_split.latest_slowest());
  }
}

void Exchange::start_queued() {
  Dispatch dispatch(max_busy_ == 0 ? queued_ : 1, connections_.size());
  for (Connection& connection : connections_) {
    if (queued_ == 0 || (max_busy_ != 0 && busy_ == max_busy_)) {
      break;
    }
    if (connection.state == State::kQueued) {
      dispatch.send(*connection.shard, connection.request.bytes());
      connection.state = State::kBusy;
      --queued_;
      ++busy_;
    }
  }
}

void Exchange::post(std::size_t index, Bytes request, std::size_t replies) {
  Connection& target = connections_.at(index);
  if (target.shard) {
    target.shard->send(request);
  }
  target.streams = target.streams || replies != 0;
  target.arrivals_due += replies;
  arrivals_due_ += replies;
  if (!target.shard) {
    cut(target);
  }
}

void Exchange::work() {
  for (std::size_t index = 0; index < connections_.size(); ++index) {
    if (!connections_[index].is_awaited()) {
      continue;
    }
    try {
      connections_[index].shard->work();
    } catch (const std::exception&) {
      // No reply to the round will come, and the work must not be done twice.
      if (connections_[index].state == State::kBusy) {
        connections_[index].state = State::kIdle;
        --busy_;
      }
      throw;
    }
  }
}

bool Exchange::gather() {
  for (Connection& connection : connections_) {
    while (connection.is_awaited() && connection.shard->messages() != 0) {
      take_message(connection);
    }
  }
  start_queued();
  return round_is_over();
}

void Exchange::take_message(Connection& connection) {
  Reader message(connection.shard->receive());
  const auto kind = message.get<Reply>();
  const Bytes body = message.take(message.rest().size() - sizeof(Effort));
  const auto effort = message.get<Effort>();
  if (kind == Reply::kOne && connection.arrivals_due != 0) {
    arrivals_.sized([&] { arrivals_.append(body.data(), body.size()); });
    time_split.add_to_round(effort);
    time_split.end_round(connections_.size());
    ++arrived_;
    --connection.arrivals_due;
    --arrivals_due_;
  } else if (kind == Reply::kWhole && connection.state == State::kBusy) {
    connection.state = State::kAnswered;
    --busy_;
    time_split.add_to_round(effort);
    if (round_is_over()) {
      time_split.end_round();
    }
    connection.reply = body;
    if (connection.streams) {  // The next arrival would take its place.
      connection.kept_reply.rewind();
      connection.kept_reply.append(body.data(), body.size());
      connection.reply = connection.kept_reply.bytes();
    }
  } else {
    throw MalformedMessage();
  }
}

void Exchange::clear_arrivals() {
  arrivals_.rewind();
  arrived_ = 0;
}

bool Exchange::wait(Clock::duration timeout) {
  if (!slept_this_round_ && timeout > Clock::duration::zero() &&
      spin_.poll([this] { return gather(); })) {
    return true;
  }
  slept_this_round_ = true;
  const auto deadline = Clock::now() + timeout;
  while (!gather()) {
    const auto left = deadline - Clock::now();
    if (left <= Clock::duration::zero()) {
      look_for_losses();  // Among the shards not slept on.
      break;
    }
    // Every reply is needed, so sleeping on one shard spares a wake-up for each of the others.
    if (!sleep(left, queued_ != 0)) {
      break;
    }
  }
  return gather();
}

void Exchange::await_arrivals(std::size_t count, Clock::duration timeout) {
  const auto has_enough = [&] {
    gather();
    return arrived_ >= count || arrivals_due_ == 0;
  };
  const auto deadline = Clock::now() + timeout;
  free_cpus();
  if (timeout > Clock::duration::zero() && spin_.poll(has_enough)) {
    return;
  }
  while (!has_enough()) {
    const auto left = std::max(deadline - Clock::now(), Clock::duration::zero());
    if (!sleep_for_arrivals(left, count - arrived_) || left == Clock::duration::zero()) {
      gather();
      return;
    }
  }
}

void Exchange::look_for_losses() { sleep(Clock::duration::zero(), true); }

std::vector<int> Exchange::descriptors_to_await() {
  std::vector<int> descriptors;
  for (const Connection& connection : connections_) {
    if (connection.is_awaited()) {
      descriptors.push_back(connection.shard->begin_sleep(1));
      if (descriptors.back() < 0 || connection.shard->messages() != 0) {
        return {};
      }
    }
  }
  return descriptors;
}

// Returns whether that many messages are there already.
bool Exchange::watch(std::size_t index, std::size_t messages) {
  Shard& shard = *connections_[index].shard;
  watched_.push_back({.fd = shard.begin_sleep(messages), .events = POLLIN, .revents = 0});
  watched_indices_.push_back(index);
  return shard.messages() >= messages;
}

bool Exchange::sleep(Clock::duration timeout, bool on_all) {
  bool has_message = false;
  for (std::size_t index = connections_.size(); index-- > 0 && (on_all || watched_.empty());) {
    if (on_all ? connections_[index].is_awaited() : connections_[index].state == State::kBusy) {
      has_message = watch(index, 1) || has_message;
    }
  }
  return poll_watched(has_message ? Clock::duration::zero() : timeout);
}

// Before `missing` more have arrived, some connection must have sent its share or all that it owes.
// So no connection need pay for a wake-up sooner.
bool Exchange::sleep_for_arrivals(Clock::duration timeout, std::size_t missing) {
  const auto owing = static_cast<std::size_t>(std::ranges::count_if(
      connections_, [](const Connection& connection) { return connection.arrivals_due != 0; }));
  const std::size_t share = (missing + owing - 1) / std::max(owing, std::size_t{1});
  bool has_messages = false;
  for (std::size_t index = 0; index < connections_.size(); ++index) {
    if (connections_[index].arrivals_due != 0) {
      has_messages =
          watch(index, std::min(share, connections_[index].arrivals_due)) || has_messages;
    }
  }
  return poll_watched(has_messages ? Clock::duration::zero() : timeout);
}

// Returns false after a signal or the loss of a shard.
bool Exchange::poll_watched(Clock::duration timeout) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  bool undisturbed = poll(watched_.data(), watched_.size(), static_cast<int>(milliseconds)) >= 0;
  for (std::size_t at = 0; at < watched_.size(); ++at) {
    Shard& shard = *connections_[watched_indices_[at]].shard;
    // A reply that was rung before the peer died is whole, and still counts.
    if (!shard.end_sleep(watched_[at].revents != 0) && shard.messages() == 0) {
      disconnect(watched_indices_[at]);
      undisturbed = false;
    }
  }
  watched_.clear();
  watched_indices_.clear();
  return undisturbed;
}

}  // namespace fastenv
