#include "bridge/driver/lock_step_driver.hpp"

#include <stdexcept>
#include <utility>

#include "bridge/driver/native.hpp"

namespace fastenv {

void LockStepDriver::begin_advance() {
  if (!observations_ || call_is_open()) {
    throw std::logic_error("the batch is not ready to advance");
  }
  exchange_.begin_round();
  if (open_batch_ == Pending::kNothing) {
    codec_->drop_held();
    // Slot 0 must hold every row, and a copy out of it costs no more than a copy to lease.
    slot_ = bulk_ ? 0 : observations_->choose_slot();
  }
}

inline Writer& LockStepDriver::request_for(std::size_t env_id) {
  Writer& request = exchange_.connections().at(shard_of_.at(env_id)).request;
  if (request.size() == 0) {
    request.put(Request::kAdvance, slot_);
  }
  return request;
}

void LockStepDriver::write_commands(py::handle commands) {
  for (const auto [number, command] : py::reinterpret_borrow<py::dict>(commands)) {
    const auto env_id = number.cast<std::size_t>();
    write_command(request_for(env_id), env_id, command);
  }
}

// Nothing is sent until every request is written, so a value that cannot be sent changes nothing.
void LockStepDriver::open(Pending kind) {
  if (open_batch_ == Pending::kNothing) {
    batch_.clear();
    episodes_taken_ = 0;
    open_batch_ = kind;
  }
  replies_are_due_ = true;
  exchange_.send();
}

bool LockStepDriver::try_step(py::handle actions, bool waits_next) {
  if (is_closed() || pending() != Pending::kNothing || !fits_actions(actions, batch_.rows())) {
    return false;
  }
  start_step(actions, nullptr, waits_next ? TimeSplit::Phase::kWaiting : TimeSplit::Phase::kUser);
  return true;
}

void LockStepDriver::step(py::handle actions, const py::dict& commands) {
  const std::size_t entries = batch_.has_blocks() ? shard_of_.size() : batch_.rows();
  const bool is_list = PyList_Check(actions.ptr()) && py::len(actions) == entries;
  if (pending() != Pending::kNothing || (!is_list && !fits_actions(actions, batch_.rows()))) {
    throw std::logic_error("a step needs an idle batch and one action per row");
  }
  start_step(actions, commands.empty() ? nullptr : commands.ptr(), TimeSplit::Phase::kUser);
}

void LockStepDriver::start_step(py::handle actions, PyObject* commands, TimeSplit::Phase next) {
  Guard guard(*this);
  begin_advance();
  if (bulk_) {
    start_bulk_step(actions, commands);
    guard.next_phase = next;
    return;
  }
  const ActionRows rows(actions, *codec_);
  for (std::size_t env_id = 0; env_id < shard_of_.size(); ++env_id) {
    if (PyObject* command =
            commands != nullptr ? PyDict_GetItem(commands, py::int_(env_id).ptr()) : nullptr) {
      write_command(request_for(env_id), env_id, command);
    } else {
      write_step(request_for(env_id), env_id, rows, batch_.first_row(env_id));
    }
  }
  open(Pending::kStep);
  guard.next_phase = next;
}

// The only commands that a kernel's step can have are the resets of all its finished envs.
void LockStepDriver::start_bulk_step(py::handle actions, PyObject* commands) {
  take_actions(*bulk_, actions, batch_);
  if (commands != nullptr) {
    write_commands(commands);
  }
  open(Pending::kStep);
  TimeSplit& split = exchange_.time_split;
  const double began = split.enter(TimeSplit::Phase::kWaiting);
  bulk_->step(batch_, observations_->floats(), commands != nullptr, began);
  split.add_to_round({.seconds = static_cast<float>(split.enter(TimeSplit::Phase::kOwn) - began)});
  split.end_round();
}

void LockStepDriver::reset(const py::dict& commands) {
  const Guard guard(*this);
  if (pending() != Pending::kNothing) {
    throw std::logic_error("a reset needs an idle batch");
  }
  begin_advance();
  for (std::uint32_t env_id = 0; env_id < shard_of_.size(); ++env_id) {
    if (PyObject* command = PyDict_GetItem(commands.ptr(), py::int_(env_id).ptr())) {
      write_command(request_for(env_id), env_id, command);
    } else {
      request_for(env_id).put(env_id, Command::kKeep, std::uint8_t{0}, Tag::kNone);
    }
  }
  open(Pending::kReset);
}

void LockStepDriver::amend(const py::dict& commands) {
  const Guard guard(*this);
  expect_collectable();
  begin_advance();
  write_commands(commands);
  open(open_batch_);
}

bool LockStepDriver::wait(double seconds) {
  Guard guard(*this, TimeSplit::Phase::kWaiting);
  if (!await_round(seconds)) {
    return true;
  }
  if (std::exchange(replies_are_due_, false)) {
    const double now = exchange_.time_split.enter(TimeSplit::Phase::kOwn);
    for (const Exchange::Connection& shard : exchange_.connections()) {
      if (shard.state == Exchange::State::kAnswered) {
        batch_.absorb(shard.reply, now);
      }
    }
  }
  if (round_lost_a_shard() || (!call_is_open() && has_events())) {
    return true;
  }
  if (seconds > 0) {  // Collecting follows at once, so the clock need not be read for it.
    guard.next_phase = TimeSplit::Phase::kOwn;
  }
  return false;
}

void LockStepDriver::drop() {
  const bool drops_batch = !call_is_open();
  Driver::drop();
  if (drops_batch) {
    open_batch_ = Pending::kNothing;
    replies_are_due_ = false;
  }
}

void LockStepDriver::release() {
  Driver::release();
  bulk_.reset();
  open_batch_ = Pending::kNothing;
}

void LockStepDriver::expect_collectable() const {
  if (open_batch_ == Pending::kNothing || replies_are_due_ || call_is_open()) {
    throw std::logic_error("there is no finished batch to use");
  }
}

py::list LockStepDriver::load_leaves(std::uint32_t slot) {
  expect_collectable();
  return observations_->load(slot, batch_, Selection(batch_.rows()), *codec_);
}

py::list LockStepDriver::copy_leaves() {
  const Guard guard(*this);
  return load_leaves(0);
}

py::list LockStepDriver::block_infos() {
  py::list all;
  if (batch_.has_block_values) {
    const Guard guard(*this);
    for (const RowValues& values : batch_.block_values) {
      const py::object infos = decode_info(*codec_, values.step_info);
      checked(PyDict_Update(infos.ptr(), decode_info(*codec_, values.reset_info).ptr()));
      all.append(infos);
    }
  }
  return all;
}

py::tuple LockStepDriver::collect_gymnasium() {
  const Guard guard(*this);
  const py::object observations = assembled(load_leaves(slot_));
  const py::dict infos = info_columns_.build(batch_, Selection(batch_.rows()), *codec_);
  if (std::exchange(open_batch_, Pending::kNothing) == Pending::kReset) {
    return py::make_tuple(observations, infos);
  }
  const int type = batch_.reward_types.size() == 1 ? *batch_.reward_types.begin() : NPY_DOUBLE;
  return py::make_tuple(observations, reward_array(batch_.rewards, type),
                        copied_vector(NPY_BOOL, batch_.terminated),
                        copied_vector(NPY_BOOL, batch_.truncated), infos);
}

py::object LockStepDriver::collect_sb3(const py::object& reset_infos) {
  const Guard guard(*this);
  py::object result = assembled(load_leaves(slot_));
  InfoRows::replace_reset_infos(batch_, *codec_, reset_infos);
  if (open_batch_ == Pending::kStep) {
    const py::object dones = copied_vector(NPY_BOOL, batch_.terminated);
    for (std::size_t row = 0; row < batch_.rows(); ++row) {
      data_of(dones)[row] |= std::byte{batch_.truncated[row]};
    }
    result = py::make_tuple(result, reward_array(batch_.rewards, NPY_FLOAT), dones,
                            info_rows_.step_infos(batch_, *codec_));
  }
  open_batch_ = Pending::kNothing;
  return result;
}

}  // namespace fastenv
