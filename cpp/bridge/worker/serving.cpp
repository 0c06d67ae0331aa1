#include "bridge/worker/serving.hpp"

#include "bridge/messages.hpp"
#include "ipc/platform.hpp"

namespace fastenv {

void LocalShard::send(Bytes message) {
  if (kind_of(message) == Request::kStream) {
    split_request(message,
                  [&](std::uint32_t, Writer&& part) { streamed_.push_back(std::move(part)); });
  } else {
    whole_.rewind();
    whole_.append(message.data(), message.size());
  }
}

void LocalShard::work() {
  if (unread_ == 0) {
    replies_.rewind();
    read_at_ = 0;
  }
  // Taken first, so that no later call finds it after an exception.
  std::swap(whole_, serving_);
  whole_.rewind();
  while (!streamed_.empty()) {
    const Writer request = std::move(streamed_.front());
    streamed_.pop_front();
    try {
      serve(request.bytes());
    } catch (const std::exception&) {
      Writer nothing;
      begin_arrival(nothing, first_env_of(request.bytes()));
      nothing.put(Effort());
      add_reply(nothing.bytes());
      throw;
    }
  }
  if (serving_.size() != 0) {
    serve(serving_.bytes());
  }
}

void LocalShard::serve(Bytes request) {
  stepper_->serve(request, [this](Bytes reply) {
    add_reply(reply);
    return true;
  });
}

void LocalShard::add_reply(Bytes reply) {
  replies_.sized([&] { replies_.append(reply.data(), reply.size()); });
  ++unread_;
}

Bytes LocalShard::receive() {
  Reader rest(replies_.bytes().subspan(read_at_));
  const Bytes reply = rest.sized();
  read_at_ = replies_.size() - rest.rest().size();
  --unread_;
  return reply;
}

TurnBoard::TurnBoard(std::shared_ptr<Stepper> stepper, std::shared_ptr<Channel> channel)
    : stepper_(std::move(stepper)),
      channel_(std::move(channel)),
      ticket_(channel_->progress().load().ticket) {
  stepper_->report_progress_to(&channel_->running());
}

void TurnBoard::resume(std::uint32_t env_id) {
  const auto place = places_.find(env_id);
  const auto activity =
      place == places_.end() ? Activity::kIdle : static_cast<Activity>(place->second->activity);
  channel_->running().store(Progress::of(++ticket_, env_id, activity));
}

void TurnBoard::pause(std::uint32_t env_id) {
  const Progress idle = Progress::of(++ticket_, env_id, Activity::kIdle);
  const Progress last = channel_->running().exchange(idle);
  const auto activity = static_cast<Activity>(last.activity);
  if (const auto place = places_.find(env_id);
      place != places_.end() && place->second->activity != last.activity) {
    waiting_.erase(place->second);
    places_.erase(place);
  }
  if (activity != Activity::kIdle && !places_.contains(env_id)) {
    places_[env_id] = waiting_.insert(waiting_.end(), Progress::of(ticket_, env_id, activity));
  }
  channel_->progress().store(waiting_.empty() ? idle : waiting_.front());
}

bool serve(Stepper& stepper, Channel& channel, int home_cpu) {
  platform::HomeCpu home(home_cpu);
  const Stepper::Send send = [&](Bytes reply) {
    channel.send(reply);
    return !channel.is_hung_up();
  };
  stepper.report_progress_to(&channel.progress());
  while (!stepper.is_concurrent) {
    const Channel::Wake wake = without_gil([&] { return channel.await_message(home); });
    if (wake == Channel::Wake::kHungUp) {
      break;
    }
    if (wake == Channel::Wake::kSignal) {
      checked(PyErr_CheckSignals());
      continue;
    }
    const Bytes request = channel.receive();
    if (channel.is_hung_up() && !has_whole_reply(kind_of(request))) {
      continue;  // A queue of such work would only delay the close.
    }
    stepper.serve(request, send);
  }
  stepper.report_progress_to(nullptr);
  return !stepper.is_concurrent;
}

}  // namespace fastenv
