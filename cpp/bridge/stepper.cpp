#include "bridge/stepper.hpp"

#include <array>
#include <stdexcept>
#include <utility>

namespace fastenv {
namespace {

py::object call_method(py::handle name, py::handle object, py::handle argument = {}) {
  const std::array<PyObject*, 2> arguments = {object.ptr(), argument.ptr()};
  return owned(surviving_exit([&] {
    return PyObject_VectorcallMethod(name.ptr(), arguments.data(), argument ? 2 : 1, nullptr);
  }));
}

py::object call_function(py::handle function, py::handle arguments, py::handle keywords = {}) {
  return owned(surviving_exit(
      [&] { return PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); }));
}

py::object transformed(const py::object& transform, py::handle value) {
  return transform.is_none() ? py::reinterpret_borrow<py::object>(value)
                             : call_function(transform, py::make_tuple(value));
}

// Whether this is a tuple of `size` items that ends in an info.
bool is_result(py::handle result, Py_ssize_t size) {
  return PyTuple_Check(result.ptr()) && PyTuple_GET_SIZE(result.ptr()) == size &&
         PyDict_Check(PyTuple_GET_ITEM(result.ptr(), size - 1));
}

py::object checked_result(py::object result, Py_ssize_t size) {
  if (!is_result(result, size)) {
    throw std::logic_error("a mended result is still malformed");
  }
  return result;
}

py::handle item(py::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

[[gnu::noinline]] bool is_odd_flag_true(py::handle flag, const char* name, py::handle host) {
  if (PyArray_IsScalar(flag.ptr(), Bool)) {
    return PyArrayScalar_VAL(flag.ptr(), Bool) != 0;
  }
  return host.attr("read_flag")(name, flag).cast<bool>();
}

bool is_true(py::handle flag, const char* name, py::handle host) {
  return PyBool_Check(flag.ptr()) ? flag.ptr() == Py_True : is_odd_flag_true(flag, name, host);
}

}  // namespace

Stepper::Stepper(py::object host, std::shared_ptr<Codec> codec, std::uint32_t first_env,
                 std::uint32_t env_count)
    : host_(std::move(host)),
      notices_(host_.attr("notices")),
      codec_(std::move(codec)),
      first_env_(first_env),
      seats_(env_count) {}

Stepper::Seat& Stepper::seat_of(std::uint32_t env_id) { return seats_.at(env_id - first_env_); }

void Stepper::seat(std::uint32_t env_id, py::object env, py::object transform_obs,
                   py::object transform_reward) {
  seat_of(env_id) = {.env = std::move(env),
                     .transform_obs = std::move(transform_obs),
                     .transform_reward = std::move(transform_reward)};
}

py::list Stepper::last_leaves(std::uint32_t env_id) {
  Writer encoded;
  codec_->encode_again(encoded, seat_of(env_id).last_objects);
  return observations().load_row(
      env_id, encoded.size() == 0 ? py::tuple() : py::tuple(codec_->decode(encoded.bytes())));
}

void Stepper::attach(std::shared_ptr<Observations> observations) {
  observations_ = std::move(observations);
}

void Stepper::report_progress_to(std::atomic<Progress>* progress) { progress_ = progress; }

void Stepper::announce(std::uint32_t env_id, Activity activity) {
  now_ = {.ticket = now_.ticket + 1,
          .env = env_id & ((1U << Progress::kEnvBits) - 1),
          .activity = static_cast<std::uint8_t>(activity)};
  if (progress_ != nullptr) {
    progress_->store(now_, std::memory_order_relaxed);
  }
}

Bytes Stepper::serve(Bytes request) {
  // Python code that runs below may detach them.
  const std::shared_ptr<Observations> kept_observations = observations_;
  reply_.rewind();
  steps_in_last_request_ = 0;
  Reader reader(request);
  if (reader.get<Request>() == Request::kAdvance) {
    advance(reader);
  } else {
    call(reader);
  }
  announce(first_env_, Activity::kIdle);
  return reply_.bytes();
}

template <typename Write>
void Stepper::field(Turn& turn, std::uint16_t bit, const Write& write) {
  reply_.sized(write);
  turn.flags |= bit;
}

template <typename Work>
void Stepper::take_turn(std::uint32_t env_id, const Work& work) {
  const std::size_t flags_at = reply_.size() + sizeof(env_id);
  reply_.put(env_id, std::uint16_t{0});
  Turn turn{.env_id = env_id, .kept_size = reply_.size()};
  try {
    work(turn);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) && !host_.attr("reports")(error.value()).cast<bool>()) {
      throw;
    }
    if (error.trace()) {
      PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    }
    fail(turn, error.value());
  } catch (const MessageTooLarge& error) {
    fail(turn, py::handle(PyExc_ValueError)(error.what()));
  }
  if (PyList_GET_SIZE(notices_.ptr()) != 0) {
    field(turn, flag::kNotices, [&] { codec_->encode(reply_, notices_); });
    notices_.attr("clear")();
  }
  reply_.patch(flags_at, turn.flags);
}

void Stepper::fail(Turn& turn, py::handle error) {
  reply_.rewind(turn.kept_size);
  turn.flags = turn.kept_flags;
  const py::object failure =
      host_.attr("describe_failure")(error, turn.env_id, static_cast<Activity>(now_.activity));
  field(turn, flag::kFailure, [&] { codec_->share(reply_, failure); });
}

void Stepper::advance(Reader& request) {
  slot_ = request.get<std::uint32_t>();
  while (!request.done()) {
    const auto env_id = request.get<std::uint32_t>();
    const auto order = request.get<Order>();
    const unsigned modifiers = request.get<std::uint8_t>();
    announce(env_id, order == Order::kReset ? Activity::kReset : Activity::kStep);
    Reader after_value = request;
    py::object value;
    take_turn(env_id, [&](Turn& turn) {
      value = codec_->decode(after_value);
      obey(turn, order, modifiers, value);
    });
    if (value) {
      request = after_value;
    } else {
      skip_value(request);  // It could not be unpickled, which failed this env alone.
    }
  }
}

void Stepper::obey(Turn& turn, Order order, unsigned modifiers, const py::object& value) {
  Seat& seat = seat_of(turn.env_id);
  switch (order) {
    case Order::kKeep:
      if (value.is_none()) {
        show_again(turn, seat);
      } else {
        show(turn, seat, py::object(value[py::int_(0)]));
      }
      return;
    case Order::kStep:
      step(turn, seat, modifiers, value);
      return;
    case Order::kReset:
      reset(turn, seat, value);
      return;
    case Order::kAbort: {
      const py::dict info = value[py::int_(1)];
      field(turn, flag::kStepped, [] {});
      conclude(turn, seat, modifiers,
               {.observation = value[py::int_(0)],
                .info = info,
                .terminated = false,
                .truncated = true});
      return;
    }
  }
  throw MalformedMessage();
}

void Stepper::step(Turn& turn, Seat& seat, unsigned modifiers, py::handle action) {
  ++steps_in_last_request_;
  py::object result = call_method(step_name_, py::object(seat.env), action);
  if (!is_result(result, 5)) {
    result = checked_result(host_.attr("mend_step_result")(result), 5);
  }
  const py::handle reward = item(result, 1);
  if (seat.transform_reward.is_none()) {
    field(turn, flag::kStepped, [&] { write_reward(turn.env_id, reward); });
  } else {
    // The transform may change a vector in place, so the env's own reward is read first.
    const py::object own = host_.attr("reward_values")(turn.env_id, reward);
    field(turn, flag::kStepped,
          [&] { write_reward(turn.env_id, transformed(seat.transform_reward, reward)); });
    field(turn, flag::kOwnReward, [&] { write_reward(turn.env_id, own); });
  }
  conclude(turn, seat, modifiers,
           {.observation = transformed(seat.transform_obs, item(result, 0)),
            .info = item(result, 4),
            .terminated = is_true(item(result, 2), "terminated", host_),
            .truncated = is_true(item(result, 3), "truncated", host_) ||
                         (modifiers & modifier::kTruncate) != 0});
}

void Stepper::conclude(Turn& turn, Seat& seat, unsigned modifiers, const Outcome& outcome) {
  if (outcome.terminated) {
    turn.flags |= flag::kTerminated;
  }
  if (outcome.truncated) {
    turn.flags |= flag::kTruncated;
  }
  write_info(turn, flag::kStepInfo, outcome.info);
  if (!(outcome.terminated || outcome.truncated) || (modifiers & modifier::kSendFinal) == 0) {
    show(turn, seat, outcome.observation);
    return;
  }
  // Encoded before the reset, which may write into the same array.
  field(turn, flag::kFinalObservation, [&] { codec_->encode(reply_, outcome.observation); });
  if ((modifiers & modifier::kThenReset) != 0) {
    turn.kept_flags = turn.flags;
    turn.kept_size = reply_.size();
    announce(turn.env_id, Activity::kReset);
    reset(turn, seat, py::none());
  }
}

void Stepper::reset(Turn& turn, Seat& seat, py::handle keywords) {
  py::object result = keywords.is_none() ? call_method(reset_name_, py::object(seat.env))
                                         : call_function(host_.attr("reset_with"),
                                                         py::make_tuple(turn.env_id, keywords));
  if (!is_result(result, 2)) {
    result = checked_result(host_.attr("mend_reset_result")(turn.env_id, result), 2);
  }
  turn.flags |= flag::kReset;
  write_info(turn, flag::kResetInfo, item(result, 1));
  show(turn, seat, transformed(seat.transform_obs, item(result, 0)));
}

const Observations& Stepper::observations() const {
  if (!observations_) {
    throw std::runtime_error("the batch was closed in the middle of a step");
  }
  return *observations_;
}

void Stepper::show(Turn& turn, Seat& seat, py::handle observation) {
  const Observations& target = observations();
  target.store(slot_, turn.env_id, observation, host_);
  if (target.has_objects()) {
    field(turn, flag::kObjects, [&] {
      // Moved aside, as Python code that runs meanwhile may free the seat.
      Codec::Frozen frozen = std::exchange(seat.last_objects, {});
      codec_->encode_and_freeze(reply_, target.objects(observation, host_), frozen);
      seat.last_objects = std::move(frozen);
    });
  }
}

void Stepper::show_again(Turn& turn, Seat& seat) {
  observations().repeat(slot_, turn.env_id);
  if (observations().has_objects()) {
    field(turn, flag::kObjects, [&] { codec_->encode_again(reply_, seat.last_objects); });
  }
}

void Stepper::write_reward(std::uint32_t env_id, py::handle reward) {
  if (PyFloat_Check(reward.ptr())) {
    reply_.put(PyFloat_AS_DOUBLE(reward.ptr()));
  } else if (PyLong_Check(reward.ptr()) || PyArray_IsScalar(reward.ptr(), Floating) ||
             PyArray_IsScalar(reward.ptr(), Integer)) {
    reply_.put(PyFloat_AS_DOUBLE(owned(PyNumber_Float(reward.ptr())).ptr()));
  } else {
    for (const py::handle value : host_.attr("reward_values")(env_id, reward)) {
      reply_.put(value.cast<double>());
    }
  }
}

void Stepper::write_info(Turn& turn, std::uint16_t bit, py::handle info) {
  if (PyDict_GET_SIZE(info.ptr()) == 0) {
    return;
  }
  try {
    field(turn, bit, [&] { codec_->encode_dict(reply_, info); });
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) {
      host_.attr("blame_info_key")(info);
    }
    throw;
  }
}

void Stepper::call(Reader& request) {
  const py::object method = host_.attr(codec_->decode(request));
  Bytes encoded_arguments;
  std::vector<PyObject*> all;
  while (!request.done()) {
    const auto env_id = request.get<std::uint32_t>();
    if (request.get<std::uint8_t>() == 0) {
      encoded_arguments = request.sized();
    }
    announce(env_id, Activity::kCall);
    take_turn(env_id, [&](Turn& turn) {
      // Decoded for each env, so that no two share an object that they may change.
      const py::tuple arguments = codec_->decode(encoded_arguments);
      const py::int_ number(env_id);
      all.assign(1, number.ptr());
      for (const py::handle argument : arguments) {
        all.push_back(argument.ptr());
      }
      const py::object result = owned(surviving_exit(
          [&] { return PyObject_Vectorcall(method.ptr(), all.data(), all.size(), nullptr); }));
      field(turn, flag::kResult, [&] { codec_->share(reply_, result); });
    });
  }
}

}  // namespace fastenv
