#include "bridge/worker/stepper.hpp"

#include <stdexcept>
#include <utility>

#include "bridge/messages.hpp"
#include "bridge/worker/calling.hpp"
#include "ipc/adaptive_spin.hpp"

namespace fastenv {
namespace {

[[gnu::noinline]] py::object applied(const py::object& transform, py::handle value) {
  return call_function(transform, py::make_tuple(value));
}

py::object transformed(const py::object& transform, py::handle value) {
  return transform.is_none() ? py::reinterpret_borrow<py::object>(value)
                             : applied(transform, value);
}

[[gnu::noinline]] py::object last_step(py::handle runner, std::uint32_t env_id, py::handle action) {
  return call_function(runner.attr("last_step"), py::make_tuple(env_id, action));
}

py::object checked_result(py::object result, Py_ssize_t size) {
  if (!is_result(result, size)) {
    throw std::logic_error("a converted result is still malformed");
  }
  return result;
}

[[gnu::noinline]] bool is_odd_flag_true(py::handle flag, const char* name, py::handle runner) {
  if (PyArray_IsScalar(flag.ptr(), Bool)) {
    return PyArrayScalar_VAL(flag.ptr(), Bool) != 0;
  }
  return runner.attr("read_flag")(name, flag).cast<bool>();
}

bool is_true(py::handle flag, const char* name, py::handle runner) {
  return PyBool_Check(flag.ptr()) ? flag.ptr() == Py_True : is_odd_flag_true(flag, name, runner);
}

}  // namespace

Stepper::Stepper(py::object runner, std::shared_ptr<Codec> codec, std::uint32_t first_env,
                 std::uint32_t env_count)
    : runner_(std::move(runner)),
      warnings_(runner_.attr("pending_warnings")),
      codec_(std::move(codec)),
      first_env_(first_env),
      members_(env_count) {}

Stepper::Member& Stepper::member_of(std::uint32_t env_id) {
  return members_.at(env_id - first_env_);
}

void Stepper::set_env(std::uint32_t env_id, py::object env, py::object transform_obs,
                      py::object transform_reward) {
  member_of(env_id) = {.env = std::move(env),
                       .transform_obs = std::move(transform_obs),
                       .transform_reward = std::move(transform_reward),
                       .last_objects = {}};
}

void Stepper::call_before_turns(std::uint32_t env_id, py::object hook) {
  if (!hook.is_none() || !turn_hooks_.empty()) {
    turn_hooks_.resize(members_.size(), py::none());
    turn_hooks_.at(env_id - first_env_) = std::move(hook);
  }
}

py::list Stepper::last_leaves(std::uint32_t env_id, std::uint32_t seat_index) {
  Writer encoded;
  codec_->encode_again(encoded, last_objects(member_of(env_id), seat_index));
  return observations().load_row(
      first_row(env_id) + seat_index,
      encoded.size() == 0 ? py::tuple() : py::tuple(codec_->decode(encoded.bytes())));
}

void Stepper::attach(std::shared_ptr<Observations> observations) {
  observations_ = std::move(observations);
}

void Stepper::report_progress_to(std::atomic<Progress>* progress) { progress_ = progress; }

void Stepper::announce(std::uint32_t env_id, Activity activity) {
  now_ = Progress::of(now_.ticket + 1, env_id, activity);
  if (progress_ != nullptr) {
    progress_->store(now_, std::memory_order_relaxed);
  }
}

void Stepper::serve(Bytes request, Writer& reply, const Send& send) {
  // Python code that runs below may detach them.
  const std::shared_ptr<Observations> kept_observations = observations_;
  Reader reader(request);
  const auto kind = reader.get<Request>();
  reply.rewind();
  reply.put(Reply::kWhole);
  double began = seconds_now();
  double reset_seconds = 0;
  const auto end_reply = [&] {
    const double now = seconds_now();
    reply.put(Effort{.seconds = static_cast<float>(now - std::exchange(began, now)),
                     .reset_seconds = static_cast<float>(std::exchange(reset_seconds, 0))});
    return now;
  };
  if (is_call(kind)) {
    call(reader, reply);
  } else {
    const auto slot = reader.get<std::uint32_t>();
    for (bool is_wanted = true; is_wanted && !reader.done();) {
      if (kind == Request::kStream) {
        const std::size_t stamp_at = begin_arrival(reply, Reader(reader).get<std::uint32_t>());
        reset_seconds += advance_one(reader, slot, reply);
        reply.patch(stamp_at, end_reply());
        is_wanted = send(reply.bytes());
      } else {
        reset_seconds += advance_one(reader, slot, reply);
      }
    }
  }
  announce(first_env_, Activity::kIdle);
  if (has_whole_reply(kind)) {
    end_reply();
    send(reply.bytes());
  }
}

// A turn starts and ends in a record that names its env, where failures and warnings go.
template <typename Work>
void Stepper::take_turn(Turn& turn, const Work& work) {
  announce(turn.env_id, turn.activity);
  turn.open_record(turn.env_id, has_games() ? flag::kGame : 0);
  turn.keep();
  try {
    if (const std::size_t index = turn.env_id - first_env_;
        index < turn_hooks_.size() && !turn_hooks_[index].is_none()) {
      call_function(py::object(turn_hooks_[index]), py::tuple());
    }
    work();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) && !runner_.attr("reports")(error.value()).cast<bool>()) {
      throw;
    }
    if (error.trace()) {
      PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    }
    fail(turn, error.value());
  } catch (const MessageTooLarge& error) {
    fail(turn, py::handle(PyExc_ValueError)(error.what()));
  }
  if (PyList_GET_SIZE(warnings_.ptr()) != 0) {
    turn.field(flag::kWarnings, [&] { codec_->encode(*turn.reply, warnings_); });
    warnings_.attr("clear")();
  }
  turn.close_record();
}

void Stepper::fail(Turn& turn, py::handle error) {
  turn.return_to_kept();
  const py::object failure = runner_.attr("describe_failure")(error, turn.env_id, turn.activity);
  turn.field(flag::kFailure, [&] { codec_->share(*turn.reply, failure); });
}

inline double Stepper::advance_one(Reader& request, std::uint32_t slot, Writer& reply) {
  const auto env_id = request.get<std::uint32_t>();
  const auto order = request.get<Command>();
  const unsigned modifiers = request.get<std::uint8_t>();
  Turn turn{.reply = &reply,
            .env_id = env_id,
            .slot = slot,
            .activity = order == Command::kReset ? Activity::kReset : Activity::kStep};
  // In a large shard an env has left the caches since its last turn.
  if (const std::size_t next = env_id - first_env_ + 1; next < members_.size()) {
    __builtin_prefetch(members_[next].env.ptr());
  }
  Reader after_value = request;
  py::object value;
  take_turn(turn, [&] {
    value = codec_->decode_action(after_value);
    if (first_rows_.empty()) {
      obey(turn, order, modifiers, value);
    } else if (has_blocks_) {
      obey_as_block(turn, order, value);
    } else {
      obey_as_game(turn, order, modifiers, value);
    }
  });
  if (value) {
    request = after_value;
  } else {
    skip_value(request);  // It could not be unpickled, which failed this env alone.
  }
  return turn.reset_seconds;
}

inline void Stepper::obey(Turn& turn, Command order, unsigned modifiers, const py::object& value) {
  Member& member = member_of(turn.env_id);
  switch (order) {
    case Command::kKeep:
      if (value.is_none()) {
        show_again(turn, member);
      } else {
        show(turn, member, at(value, 0));
      }
      return;
    case Command::kStep:
      if (write_step(turn, member, modifiers,
                     (modifiers & modifier::kTruncate) != 0
                         ? last_step(runner_, turn.env_id, value)
                         : call_method(step_name_, py::object(member.env), value))) {
        reset_at_once(turn, member, modifiers);
      }
      return;
    case Command::kReset:
      reset(turn, member, value);
      return;
    case Command::kAbort:
      write_abort(turn, member, modifiers, at(value, 0), at(value, 1));
      reset_at_once(turn, member, modifiers);
      return;
  }
  throw MalformedMessage();
}

void Stepper::reset(Turn& turn, Member& member, py::handle keywords) {
  const double began = seconds_now();
  py::object result = keywords.is_none() ? call_method(reset_name_, py::object(member.env))
                                         : call_function(runner_.attr("reset_with"),
                                                         py::make_tuple(turn.env_id, keywords));
  if (has_blocks_) {
    write_block_reset(turn, result);
  } else if (has_games()) {
    write_game_reset(turn, member, result);
  } else {
    write_reset(turn, member, std::move(result));
  }
  turn.reset_seconds = seconds_now() - began;
}

void Stepper::reset_at_once(Turn& turn, Member& member, unsigned modifiers) {
  if ((modifiers & modifier::kThenReset) != 0) {
    turn.keep();
    turn.activity = Activity::kReset;
    announce(turn.env_id, turn.activity);
    reset(turn, member, py::none());
  }
}

bool Stepper::write_step(Turn& turn, Member& member, unsigned modifiers, py::object result) {
  if (!is_result(result, 5)) {
    result = checked_result(runner_.attr("read_step_result")(result), 5);
  }
  const py::handle reward = item(result, 1);
  if (member.transform_reward.is_none()) {
    turn.field(flag::kStepped, [&] { write_reward(turn, reward); });
  } else {
    // The transform may change a vector in place, so the env's own reward is read first.
    const py::object own = runner_.attr("reward_values")(turn.env_id, reward);
    turn.field(flag::kStepped,
               [&] { write_reward(turn, transformed(member.transform_reward, reward)); });
    turn.field(flag::kOwnReward, [&] { write_reward(turn, own); });
  }
  return conclude(turn, member, modifiers,
                  {.observation = transformed(member.transform_obs, item(result, 0)),
                   .info = item(result, 4),
                   .terminated = is_true(item(result, 2), "terminated", runner_),
                   .truncated = is_true(item(result, 3), "truncated", runner_) ||
                                (modifiers & modifier::kTruncate) != 0});
}

void Stepper::write_abort(Turn& turn, Member& member, unsigned modifiers, py::handle observation,
                          py::handle info) {
  turn.field(flag::kStepped, [] {});
  conclude(turn, member, modifiers,
           {.observation = py::reinterpret_borrow<py::object>(observation),
            .info = info.cast<py::dict>(),
            .terminated = false,
            .truncated = true});
}

inline bool Stepper::conclude(Turn& turn, Member& member, unsigned modifiers,
                              const Outcome& outcome) {
  if (outcome.terminated) {
    turn.draft.flags |= flag::kTerminated;
  }
  if (outcome.truncated) {
    turn.draft.flags |= flag::kTruncated;
  }
  write_info(turn, flag::kStepInfo, outcome.info);
  const bool has_ended = outcome.terminated || outcome.truncated;
  if (has_ended && (modifiers & modifier::kSendFinal) != 0) {
    // Encoded before the reset, which may write into the same array.
    turn.field(flag::kFinalObservation, [&] { codec_->encode(*turn.reply, outcome.observation); });
    if (!has_games()) {
      return true;  // A reset fills the row. A game's row may have to wait for the others.
    }
  }
  show(turn, member, outcome.observation);
  return has_ended;
}

void Stepper::write_reset(Turn& turn, Member& member, py::object result) {
  if (!is_result(result, 2)) {
    result = checked_result(runner_.attr("read_reset_result")(turn.env_id, result), 2);
  }
  turn.draft.flags |= flag::kReset;
  write_info(turn, flag::kResetInfo, item(result, 1));
  show(turn, member, transformed(member.transform_obs, item(result, 0)));
}

const Observations& Stepper::observations() const {
  if (!observations_) {
    throw std::runtime_error("the batch was closed in the middle of a step");
  }
  return *observations_;
}

Codec::Frozen& Stepper::last_objects(Member& member, std::uint32_t index) {
  if (index >= member.last_objects.size()) {
    member.last_objects.resize(index + 1);
  }
  return member.last_objects[index];
}

void Stepper::show(Turn& turn, Member& member, py::handle observation) {
  const Observations& target = observations();
  target.store(turn.slot, turn.draft.row, observation, runner_);
  if (target.has_objects()) {
    const std::uint32_t index = turn.draft.row - first_row(turn.env_id);
    turn.field(flag::kObjects, [&] {
      // Moved aside, as Python code that runs meanwhile may remove the env.
      Codec::Frozen frozen = std::exchange(last_objects(member, index), {});
      codec_->encode_and_freeze(*turn.reply, target.objects(observation, runner_), frozen);
      last_objects(member, index) = std::move(frozen);
    });
  }
}

void Stepper::show_again(Turn& turn, Member& member) {
  observations().repeat(turn.slot, turn.draft.row);
  if (observations().has_objects()) {
    const std::uint32_t index = turn.draft.row - first_row(turn.env_id);
    turn.field(flag::kObjects,
               [&] { codec_->encode_again(*turn.reply, last_objects(member, index)); });
  }
}

inline void Stepper::write_reward(Turn& turn, py::handle reward) {
  if (PyFloat_Check(reward.ptr())) {
    turn.reply->put(PyFloat_AS_DOUBLE(reward.ptr()));
  } else if (PyLong_Check(reward.ptr()) || PyArray_IsScalar(reward.ptr(), Floating) ||
             PyArray_IsScalar(reward.ptr(), Integer)) {
    turn.reply->put(PyFloat_AS_DOUBLE(owned(PyNumber_Float(reward.ptr())).ptr()));
  } else {
    for (const py::handle value : runner_.attr("reward_values")(turn.env_id, reward)) {
      turn.reply->put(value.cast<double>());
    }
  }
}

void Stepper::encode_info(Turn& turn, std::uint16_t bit, py::handle info) {
  try {
    turn.field(bit, [&] { codec_->encode_dict(*turn.reply, info); });
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) {
      runner_.attr("blame_info_key")(info);
    }
    throw;
  }
}

void Stepper::call(Reader& request, Writer& reply) {
  const py::object method = runner_.attr(codec_->decode(request));
  Bytes encoded_arguments;
  std::vector<PyObject*> all;
  while (!request.done()) {
    Turn turn{.reply = &reply, .env_id = request.get<std::uint32_t>()};
    if (request.get<std::uint8_t>() == 0) {
      encoded_arguments = request.sized();
    }
    take_turn(turn, [&] {
      // Decoded for each env, so that no two share an object that they may change.
      const py::tuple arguments = codec_->decode(encoded_arguments);
      const py::int_ number(turn.env_id);
      all.assign(1, number.ptr());
      for (const py::handle argument : arguments) {
        all.push_back(argument.ptr());
      }
      const py::object result = owned(surviving_exit(
          [&] { return PyObject_Vectorcall(method.ptr(), all.data(), all.size(), nullptr); }));
      turn.field(flag::kResult, [&] { codec_->share(reply, result); });
    });
  }
}

}  // namespace fastenv
