#include "core/exchange.hpp"

#include <chrono>
#include <stdexcept>
#include <utility>

namespace fastenv {

void Exchange::connect(std::size_t lane, std::shared_ptr<Shard> shard) {
  if (lane >= lanes_.size()) {
    lanes_.resize(lane + 1);
  }
  disconnect(lane);
  lanes_[lane].shard = std::move(shard);
  lanes_[lane].state = State::kIdle;
}

void Exchange::disconnect(std::size_t lane) {
  Lane& gone = lanes_.at(lane);
  busy_ -= gone.state == State::kBusy ? 1 : 0;
  queued_ -= gone.state == State::kQueued ? 1 : 0;
  gone.state = State::kLost;
  gone.reply = {};
  gone.shard.reset();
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
  for (Lane& lane : lanes_) {
    if (queued_ == 0 || (max_busy_ != 0 && busy_ == max_busy_)) {
      return;
    }
    if (lane.state == State::kQueued) {
      lane.shard->send(lane.request.bytes());
      lane.state = State::kBusy;
      --queued_;
      ++busy_;
    }
  }
}

void Exchange::work() {
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    if (lanes_[index].state != State::kBusy) {
      continue;
    }
    try {
      lanes_[index].shard->work();
    } catch (const std::exception&) {
      // No reply will come, and the work must not be done twice.
      lanes_[index].state = State::kIdle;
      --busy_;
      throw;
    }
  }
}

bool Exchange::gather() {
  for (Lane& lane : lanes_) {
    if (lane.state == State::kBusy && lane.shard->has_message()) {
      lane.state = State::kAnswered;
      --busy_;
      lane.reply = lane.shard->receive();
    }
  }
  start_queued();
  return round_is_over();
}

bool Exchange::wait(Clock::duration timeout) {
  if (!slept_this_round_ && timeout > Clock::duration::zero() &&
      patience_.poll([this] { return gather(); })) {
    return true;
  }
  slept_this_round_ = true;
  const auto deadline = Clock::now() + timeout;
  while (!gather()) {
    const auto left = deadline - Clock::now();
    if (left <= Clock::duration::zero()) {
      sleep(Clock::duration::zero(), true);  // Finds the dead among the shards not slept on.
      break;
    }
    // Every reply is needed, so sleeping on one shard spares a wake-up for each of the others.
    if (!sleep(left, queued_ != 0)) {
      break;
    }
  }
  return gather();
}

// Returns false after a signal or the loss of a shard.
bool Exchange::sleep(Clock::duration timeout, bool on_all) {
  watched_.clear();
  watched_lanes_.clear();
  bool has_message = false;
  for (std::size_t index = lanes_.size(); index-- > 0 && (on_all || watched_.empty());) {
    if (lanes_[index].state == State::kBusy) {
      Shard& shard = *lanes_[index].shard;
      watched_.push_back({.fd = shard.begin_sleep(), .events = POLLIN, .revents = 0});
      watched_lanes_.push_back(index);
      has_message = has_message || shard.has_message();
    }
  }
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  bool undisturbed =
      poll(watched_.data(), watched_.size(), has_message ? 0 : static_cast<int>(milliseconds)) >= 0;
  for (std::size_t at = 0; at < watched_.size(); ++at) {
    Shard& shard = *lanes_[watched_lanes_[at]].shard;
    // A reply that was rung before the peer died is whole, and still counts.
    if (!shard.end_sleep(watched_[at].revents != 0) && !shard.has_message()) {
      disconnect(watched_lanes_[at]);
      undisturbed = false;
    }
  }
  return undisturbed;
}

}  // namespace fastenv
