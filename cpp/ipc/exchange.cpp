#include "ipc/exchange.hpp"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "ipc/dispatch.hpp"
#include "ipc/protocol.hpp"

namespace fastenv {

void Exchange::connect(std::size_t lane, std::shared_ptr<Shard> shard) {
  if (lane >= lanes_.size()) {
    lanes_.resize(lane + 1);
  }
  disconnect(lane);
  lanes_[lane].shard = std::move(shard);
  lanes_[lane].state = State::kIdle;
  lanes_[lane].was_cut = false;
}

void Exchange::disconnect(std::size_t lane) {
  Lane& gone = lanes_.at(lane);
  busy_ -= gone.state == State::kBusy ? 1 : 0;
  queued_ -= gone.state == State::kQueued ? 1 : 0;
  gone.state = State::kLost;
  gone.reply = {};
  gone.shard.reset();
  cut(gone);
}

void Exchange::cut(Lane& lane) {
  if (lane.arrivals_due != 0) {
    arrivals_due_ -= std::exchange(lane.arrivals_due, 0);
    lane.was_cut = true;
    ++lane.generation;
    ++cuts_;
  }
}

void Exchange::begin_round() {
  if (!round_is_over()) {
    throw std::logic_error("the shards are still busy with another request");
  }
  for (Lane& lane : lanes_) {
    lane.request.rewind();
    lane.reply = {};
    if (lane.state == State::kAnswered) {
      lane.state = State::kIdle;
    }
  }
  slept_this_round_ = false;
}

void Exchange::send() {
  for (Lane& lane : lanes_) {
    if (lane.state == State::kIdle && lane.request.size() != 0) {
      lane.state = State::kQueued;
      ++queued_;
    }
  }
  start_queued();
}

void Exchange::start_queued() {
  Dispatch dispatch(max_busy_ == 0 ? queued_ : 1, lanes_.size());
  for (Lane& lane : lanes_) {
    if (queued_ == 0 || (max_busy_ != 0 && busy_ == max_busy_)) {
      break;
    }
    if (lane.state == State::kQueued) {
      dispatch.send(*lane.shard, lane.request.bytes());
      lane.state = State::kBusy;
      --queued_;
      ++busy_;
    }
  }
}

void Exchange::post(std::size_t lane, Bytes request, std::size_t replies) {
  Lane& target = lanes_.at(lane);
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
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    if (!lanes_[index].is_awaited()) {
      continue;
    }
    try {
      lanes_[index].shard->work();
    } catch (const std::exception&) {
      // No reply to the round will come, and the work must not be done twice.
      if (lanes_[index].state == State::kBusy) {
        lanes_[index].state = State::kIdle;
        --busy_;
      }
      throw;
    }
  }
}

bool Exchange::gather() {
  for (Lane& lane : lanes_) {
    while (lane.is_awaited() && lane.shard->messages() != 0) {
      take_message(lane);
    }
  }
  start_queued();
  return round_is_over();
}

void Exchange::take_message(Lane& lane) {
  Reader message(lane.shard->receive());
  const auto kind = message.get<Reply>();
  const Bytes body = message.rest();
  if (kind == Reply::kOne && lane.arrivals_due != 0) {
    arrivals_.sized([&] { arrivals_.append(body.data(), body.size()); });
    ++arrived_;
    --lane.arrivals_due;
    --arrivals_due_;
  } else if (kind == Reply::kWhole && lane.state == State::kBusy) {
    lane.state = State::kAnswered;
    --busy_;
    lane.reply = body;
    if (lane.streams) {  // The next arrival would take its place.
      lane.kept_reply.rewind();
      lane.kept_reply.append(body.data(), body.size());
      lane.reply = lane.kept_reply.bytes();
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
  for (const Lane& lane : lanes_) {
    if (lane.is_awaited()) {
      descriptors.push_back(lane.shard->begin_sleep(1));
      if (descriptors.back() < 0 || lane.shard->messages() != 0) {
        return {};
      }
    }
  }
  return descriptors;
}

// Returns whether that many messages are there already.
bool Exchange::watch(std::size_t lane, std::size_t messages) {
  Shard& shard = *lanes_[lane].shard;
  watched_.push_back({.fd = shard.begin_sleep(messages), .events = POLLIN, .revents = 0});
  watched_lanes_.push_back(lane);
  return shard.messages() >= messages;
}

bool Exchange::sleep(Clock::duration timeout, bool on_all) {
  bool has_message = false;
  for (std::size_t lane = lanes_.size(); lane-- > 0 && (on_all || watched_.empty());) {
    if (on_all ? lanes_[lane].is_awaited() : lanes_[lane].state == State::kBusy) {
      has_message = watch(lane, 1) || has_message;
    }
  }
  return poll_watched(has_message ? Clock::duration::zero() : timeout);
}

// Before `missing` more have arrived, some lane must have sent its share or all that it owes. So
// no lane need pay for a wake-up sooner.
bool Exchange::sleep_for_arrivals(Clock::duration timeout, std::size_t missing) {
  const auto owing = static_cast<std::size_t>(
      std::ranges::count_if(lanes_, [](const Lane& lane) { return lane.arrivals_due != 0; }));
  const std::size_t share = (missing + owing - 1) / std::max(owing, std::size_t{1});
  bool has_messages = false;
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
    if (lanes_[lane].arrivals_due != 0) {
      has_messages = watch(lane, std::min(share, lanes_[lane].arrivals_due)) || has_messages;
    }
  }
  return poll_watched(has_messages ? Clock::duration::zero() : timeout);
}

// Returns false after a signal or the loss of a shard.
bool Exchange::poll_watched(Clock::duration timeout) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  bool undisturbed = poll(watched_.data(), watched_.size(), static_cast<int>(milliseconds)) >= 0;
  for (std::size_t at = 0; at < watched_.size(); ++at) {
    Shard& shard = *lanes_[watched_lanes_[at]].shard;
    // A reply that was rung before the peer died is whole, and still counts.
    if (!shard.end_sleep(watched_[at].revents != 0) && shard.messages() == 0) {
      disconnect(watched_lanes_[at]);
      undisturbed = false;
    }
  }
  watched_.clear();
  watched_lanes_.clear();
  return undisturbed;
}

}  // namespace fastenv
