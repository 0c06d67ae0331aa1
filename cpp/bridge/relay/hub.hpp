// The relays of all the workers that share an actor, so that a step runs no Python for each.
//
// Any thread that holds the GIL may call them. They never release it, and make no object that could
// start the garbage collector, so each call is whole.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "bridge/relay/relay.hpp"

namespace fastenv {

// A pid, and that worker's requests.
using Bundle = std::pair<int, py::bytes>;
// A pid, that worker's replies, whether it is alive, and its ticket, env and activity.
using Report = std::tuple<int, py::bytes, bool, std::uint32_t, std::uint32_t, std::uint8_t>;

class NearHub {
 public:
  void add(int pid, std::shared_ptr<Channel> worker_end);
  void remove(int pid) { relays_.erase(pid); }

  std::vector<Bundle> collect();
  // Passes over workers that are not here. Returns the pids of the dead.
  std::vector<int> deliver(const std::vector<Report>& reports, const Observations* observations);

 private:
  std::map<int, NearRelay> relays_;
};

class FarHub {
 public:
  void add(int pid, std::shared_ptr<Channel> main_end);
  void remove(int pid) { relays_.erase(pid); }

  // Returns a report of death for each worker that is not here. The main process may have missed
  // the first, which can overtake the report that the worker had started.
  std::vector<Report> deliver(const std::vector<Bundle>& bundles);
  // Whole replies travel together, so until the next collect() only one of them wakes a sleeper.
  void mute();
  // The replies that have come, and whether the main process has a use for them without the rest.
  std::pair<std::vector<Report>, bool> collect(const Observations* observations);

  [[nodiscard]] std::vector<Report> report_death(int pid) const;
  [[nodiscard]] std::vector<Report> report_owing() const;
  [[nodiscard]] bool owes(int pid) const;
  [[nodiscard]] bool is_owed() const;

 private:
  std::map<int, FarRelay> relays_;
};

}  // namespace fastenv
