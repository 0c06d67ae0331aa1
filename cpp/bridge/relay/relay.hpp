// Carries a channel's messages between machines, which share neither memory nor a clock.
//
//   requests = (request:sized)*
//   replies  = (reply:sized observations:sized)*
//
// A reply's observations are the array leaves of the rows that it names. On the way, the time of a
// Reply::kOne is its age. Both classes need the GIL, and any change here needs a new WIRE_VERSION
// in fastenv._backends.ray.node_actor.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "bridge/observations.hpp"
#include "ipc/channel.hpp"
#include "ipc/dispatch.hpp"

namespace fastenv {

// In the main process, it takes the place of the worker.
class NearRelay {
 public:
  explicit NearRelay(std::shared_ptr<Channel> worker_end) : channel_(std::move(worker_end)) {}

  // The requests that have come. The channel's descriptor turns readable at the next.
  Bytes collect();
  void deliver(Bytes replies, const Observations* observations);

  [[nodiscard]] Channel& channel() const { return *channel_; }

 private:
  std::shared_ptr<Channel> channel_;
  Writer requests_;
  std::uint32_t slot_ = 0;  // Of the request that the next Reply::kWhole answers.
  std::vector<std::uint32_t> rows_;
};

// On the worker's machine, it takes the place of the main process.
class FarRelay {
 public:
  explicit FarRelay(std::shared_ptr<Channel> main_end) : channel_(std::move(main_end)) {}

  void deliver(Bytes requests, Dispatch& dispatch);
  // The replies that have come. The channel's descriptor turns readable at the next.
  Bytes collect(const Observations* observations);

  [[nodiscard]] bool awaits_whole() const { return awaits_whole_; }
  [[nodiscard]] std::size_t arrivals_due() const { return arrivals_due_; }
  [[nodiscard]] bool owes() const { return awaits_whole_ || arrivals_due_ != 0; }
  [[nodiscard]] Channel& channel() const { return *channel_; }

 private:
  std::shared_ptr<Channel> channel_;
  Writer request_;
  Writer replies_;
  bool awaits_whole_ = false;
  bool whole_is_call_ = false;
  std::size_t arrivals_due_ = 0;
  std::vector<std::uint32_t> rows_;
};

}  // namespace fastenv
