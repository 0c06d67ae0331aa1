#include "bridge/relay/hub.hpp"

#include <algorithm>

namespace fastenv {
namespace {

Report report_of(int pid, const FarRelay& relay, Bytes replies, bool is_alive) {
  const Progress now = relay.channel().progress().load();
  return {pid,        copied_bytes(replies),  is_alive,
          now.ticket, std::uint32_t{now.env}, static_cast<std::uint8_t>(now.activity)};
}

}  // namespace

void NearHub::add(int pid, std::shared_ptr<Channel> worker_end) {
  relays_.insert_or_assign(pid, NearRelay(std::move(worker_end)));
}

std::vector<Bundle> NearHub::collect() {
  std::vector<Bundle> bundles;
  for (auto& [pid, relay] : relays_) {
    if (const Bytes requests = relay.collect(); !requests.empty()) {
      bundles.emplace_back(pid, copied_bytes(requests));
    }
  }
  return bundles;
}

std::vector<int> NearHub::deliver(const std::vector<Report>& reports,
                                  const Observations* observations) {
  std::vector<int> dead;
  for (const auto& [pid, replies, is_alive, ticket, env_id, activity] : reports) {
    if (const auto found = relays_.find(pid); found != relays_.end()) {
      NearRelay& relay = found->second;
      relay.channel().progress().store(
          Progress::of(ticket, env_id, static_cast<Activity>(activity)));
      relay.deliver(bytes_of(replies), observations);
      if (!is_alive) {
        dead.push_back(pid);
      }
    }
  }
  return dead;
}

void FarHub::add(int pid, std::shared_ptr<Channel> main_end) {
  relays_.insert_or_assign(pid, FarRelay(std::move(main_end)));
}

std::vector<Report> FarHub::deliver(const std::vector<Bundle>& bundles) {
  std::vector<Report> missing;
  Dispatch dispatch(bundles.size(), relays_.size());
  for (const auto& [pid, requests] : bundles) {
    if (const auto found = relays_.find(pid); found != relays_.end()) {
      found->second.deliver(bytes_of(requests), dispatch);
    } else {
      missing.emplace_back(pid, py::bytes(), false, 0, 0, 0);
    }
  }
  return missing;
}

void FarHub::mute() {
  const FarRelay* earlier = nullptr;
  for (const auto& [pid, relay] : relays_) {
    if (relay.awaits_whole()) {
      if (earlier != nullptr && earlier->arrivals_due() == 0) {
        earlier->channel().end_sleep(false);
      }
      earlier = &relay;
    }
  }
}

std::pair<std::vector<Report>, bool> FarHub::collect(const Observations* observations) {
  std::vector<Report> reports;
  bool has_arrivals = false;
  bool awaits_whole = false;
  for (auto& [pid, relay] : relays_) {
    const std::size_t arrivals_due = relay.arrivals_due();
    if (const Bytes replies = relay.collect(observations); !replies.empty()) {
      reports.push_back(report_of(pid, relay, replies, true));
    }
    has_arrivals = has_arrivals || relay.arrivals_due() < arrivals_due;
    awaits_whole = awaits_whole || relay.awaits_whole();
  }
  const bool is_urgent = has_arrivals || (!reports.empty() && !awaits_whole);
  return {std::move(reports), is_urgent};
}

std::vector<Report> FarHub::report_death(int pid) const {
  const auto found = relays_.find(pid);
  if (found == relays_.end()) {
    return {};
  }
  return {report_of(pid, found->second, {}, false)};
}

std::vector<Report> FarHub::report_owing() const {
  std::vector<Report> reports;
  for (const auto& [pid, relay] : relays_) {
    if (relay.owes()) {
      reports.push_back(report_of(pid, relay, {}, true));
    }
  }
  return reports;
}

bool FarHub::owes(int pid) const {
  const auto found = relays_.find(pid);
  return found != relays_.end() && found->second.owes();
}

bool FarHub::is_owed() const {
  return std::ranges::any_of(relays_, [](const auto& each) { return each.second.owes(); });
}

}  // namespace fastenv
