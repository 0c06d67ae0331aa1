#include "bridge/driver/driver.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "bridge/driver/native.hpp"

namespace fastenv {
namespace {

using State = Exchange::State;

py::object reward_value(std::span<const double> values) {
  return values.size() == 1 ? py::float_(values.front()) : copied_vector(NPY_DOUBLE, values);
}

void decode_errors(const Record& record, Codec& codec, py::list& failures, py::list& notices) {
  if (!record.failure.empty()) {
    failures.append(codec.decode(record.failure));
  }
  if (!record.notices.empty()) {
    for (const py::handle notice : codec.decode(record.notices)) {
      notices.append(py::make_tuple(record.row, notice));
    }
  }
}

}  // namespace

py::object reward_array(const Rewards& rewards, int type) {
  const auto width = static_cast<npy_intp>(rewards.width());
  const std::array<npy_intp, 2> extents = {std::ssize(rewards.values()) / width, width};
  const Shape shape(extents.data(), width == 1 ? 1 : 2);
  if (type == NPY_DOUBLE) {
    return copied_array(type, shape, rewards.values().data());
  }
  py::object array = new_array(NPY_FLOAT, shape);
  std::ranges::transform(rewards.values(), reinterpret_cast<float*>(data_of(array)),
                         [](double value) { return static_cast<float>(value); });
  return array;
}

Driver::Guard::Guard(Driver& driver) : driver_(&driver) {
  if (driver.is_in_use_) {
    throw BusyError();
  }
  if (driver.is_closed_) {
    throw std::runtime_error("the batch was closed in the middle of this call");
  }
  driver.is_in_use_ = true;
}

Driver::Guard::~Guard() {
  driver_->is_in_use_ = false;
  if (driver_->is_closed_) {
    driver_->release();
  }
}

Driver::ActionRows::ActionRows(py::handle actions, Codec& codec)
    : actions_(actions), codec_(&codec) {
  if (PyArray_Check(actions.ptr())) {
    dense_ = owned(reinterpret_cast<PyObject*>(PyArray_GETCONTIGUOUS(as_array(actions))));
    row_bytes_ = static_cast<std::size_t>(PyArray_NBYTES(as_array(dense_)) /
                                          std::max<npy_intp>(shape_of(dense_).front(), 1));
    are_discrete_ = shape_of(dense_).size() == 1 && PyArray_TYPE(as_array(dense_)) == NPY_INT64;
  }
}

inline void Driver::ActionRows::write(Writer& request, std::size_t position) const {
  if (!are_discrete_) {
    write_any(request, position);
    return;
  }
  std::int64_t action = 0;
  std::memcpy(&action, data_of(dense_) + (position * sizeof(action)), sizeof(action));
  request.put(Tag::kScalar, std::uint8_t{NPY_INT64}, action);
}

[[gnu::noinline]] void Driver::ActionRows::write_any(Writer& request, std::size_t position) const {
  if (dense_) {
    const Shape shape = shape_of(dense_).subspan(1);
    Numbers::write(request, shape.empty() ? Tag::kScalar : Tag::kArray,
                   PyArray_TYPE(as_array(dense_)), shape,
                   data_of(dense_) + (position * row_bytes_));
  } else {
    codec_->encode(request, py::object(actions_[py::int_(position)]));
  }
}

Driver::Driver(std::size_t rows, Rules rules, std::size_t max_busy, std::shared_ptr<Codec> codec,
               py::object merge_infos)
    : batch_(rows, rules),
      exchange_(max_busy),
      lanes_(rows),
      codec_(std::move(codec)),
      info_columns_(std::move(merge_infos)) {}

void Driver::connect(std::size_t lane, std::shared_ptr<Shard> shard) {
  const Guard guard(*this);
  exchange_.connect(lane, std::move(shard));
}

void Driver::disconnect(std::size_t lane) {
  const Guard guard(*this);
  exchange_.disconnect(lane);
}

void Driver::assign(std::size_t env_id, std::size_t lane) {
  const Guard guard(*this);
  lanes_.at(env_id) = lane;
}

void Driver::seat_games(std::vector<std::uint32_t> first_rows) {
  const Guard guard(*this);
  if (observations_ || first_rows.size() != lanes_.size() + 1) {
    throw std::logic_error("games are seated once, with a first row for each");
  }
  batch_.seat_games(std::move(first_rows));
}

void Driver::attach(std::shared_ptr<Observations> observations, py::object assemble,
                    std::optional<std::vector<npy_intp>> action_shape) {
  const Guard guard(*this);
  observations_ = std::move(observations);
  assemble_ = std::move(assemble);
  action_shape_ = std::move(action_shape);
}

void Driver::close() {
  is_closed_ = true;
  if (!is_in_use_) {
    release();
  }
}

void Driver::release() {
  exchange_ = Exchange();
  observations_.reset();
  bulk_.reset();
  open_batch_ = Pending::kNothing;
  call_is_open_ = false;
  codec_->drop_held();
}

bool Driver::fits_actions(py::handle actions, std::size_t rows) const {
  if (!action_shape_ || !is_plain_array(actions)) {
    return false;
  }
  const Shape shape = shape_of(actions);
  return !shape.empty() && std::cmp_equal(shape.front(), rows) &&
         std::ranges::equal(shape.subspan(1), *action_shape_);
}

void Driver::begin_advance() {
  if (!observations_ || call_is_open_) {
    throw std::logic_error("the batch is not ready to advance");
  }
  exchange_.begin_round();
  if (open_batch_ == Pending::kNothing) {
    codec_->drop_held();
    // Slot 0 must hold every row, and a copy out of it costs no more than a copy to lease.
    slot_ = bulk_ ? 0 : observations_->choose_slot();
  }
}

inline Writer& Driver::request_for(std::size_t env_id) {
  Writer& request = exchange_.lanes().at(lanes_.at(env_id)).request;
  if (request.size() == 0) {
    request.put(Request::kAdvance, slot_);
  }
  return request;
}

void Driver::write_step(Writer& request, std::size_t env_id, const ActionRows& actions,
                        std::size_t position) const {
  const Plan plan = batch_.plan_step(env_id);
  request.put(static_cast<std::uint32_t>(env_id), plan.order, plan.modifiers);
  if (plan.order != Command::kStep) {
    request.put(Tag::kNone);
    return;
  }
  if (!batch_.has_games()) {
    actions.write(request, position);
    return;
  }
  const std::size_t rows = batch_.rows_of(env_id);
  request.put(Tag::kList, static_cast<std::uint32_t>(rows));
  for (std::size_t index = 0; index < rows; ++index) {
    actions.write(request, position + index);
  }
}

void Driver::write_order(Writer& request, std::size_t env_id, py::handle order) const {
  const auto [kind, value] = order.cast<std::pair<Command, py::object>>();
  request.put(static_cast<std::uint32_t>(env_id), kind, batch_.plan_step(env_id).modifiers);
  codec_->share(request, value);
}

void Driver::write_orders(py::handle orders) {
  for (const auto [number, order] : py::reinterpret_borrow<py::dict>(orders)) {
    const auto env_id = number.cast<std::size_t>();
    write_order(request_for(env_id), env_id, order);
  }
}

// Nothing is sent until every request is written, so a value that cannot be sent changes nothing.
void Driver::open(Pending kind) {
  if (open_batch_ == Pending::kNothing) {
    batch_.clear();
    episodes_taken_ = 0;
    open_batch_ = kind;
  }
  replies_are_due_ = true;
  exchange_.send();
}

bool Driver::try_step(py::handle actions) {
  if (is_closed_ || pending() != Pending::kNothing || !is_action_array(actions)) {
    return false;
  }
  start_step(actions, nullptr);
  return true;
}

void Driver::step(py::handle actions, const py::dict& orders) {
  const bool is_list = PyList_Check(actions.ptr()) && py::len(actions) == batch_.rows();
  if (pending() != Pending::kNothing || (!is_list && !is_action_array(actions))) {
    throw std::logic_error("a step needs an idle batch and one action a row");
  }
  start_step(actions, orders.empty() ? nullptr : orders.ptr());
}

void Driver::start_step(py::handle actions, PyObject* orders) {
  const Guard guard(*this);
  begin_advance();
  if (bulk_) {
    start_bulk_step(actions, orders);
    return;
  }
  const ActionRows rows(actions, *codec_);
  for (std::size_t env_id = 0; env_id < lanes_.size(); ++env_id) {
    if (PyObject* order =
            orders != nullptr ? PyDict_GetItem(orders, py::int_(env_id).ptr()) : nullptr) {
      write_order(request_for(env_id), env_id, order);
    } else {
      write_step(request_for(env_id), env_id, rows, batch_.first_row(env_id));
    }
  }
  open(Pending::kStep);
}

// The only orders that a kernel's step can have are the resets of all its finished envs.
void Driver::start_bulk_step(py::handle actions, PyObject* orders) {
  take_actions(*bulk_, actions, batch_);
  if (orders != nullptr) {
    write_orders(orders);
  }
  open(Pending::kStep);
  bulk_->step(batch_, observations_->floats(), orders != nullptr, seconds_now());
}

void Driver::reset(const py::dict& orders) {
  const Guard guard(*this);
  if (pending() != Pending::kNothing) {
    throw std::logic_error("a reset needs an idle batch");
  }
  begin_advance();
  for (std::uint32_t env_id = 0; env_id < lanes_.size(); ++env_id) {
    if (PyObject* order = PyDict_GetItem(orders.ptr(), py::int_(env_id).ptr())) {
      write_order(request_for(env_id), env_id, order);
    } else {
      request_for(env_id).put(env_id, Command::kKeep, std::uint8_t{0}, Tag::kNone);
    }
  }
  open(Pending::kReset);
}

void Driver::amend(const py::dict& orders) {
  const Guard guard(*this);
  expect_collectable();
  begin_advance();
  write_orders(orders);
  open(open_batch_);
}

void Driver::call(const py::str& method, const py::object& env_ids, const py::object& arguments,
                  const py::object& lanes) {
  const Guard guard(*this);
  if (call_is_open_ || replies_are_due_) {
    throw std::logic_error("a call needs idle shards");
  }
  exchange_.begin_round();
  held_before_call_ = codec_->held();
  called_lanes_.clear();
  const bool is_common = PyTuple_Check(arguments.ptr());
  for (const py::handle number : env_ids) {
    const auto env_id = number.cast<std::uint32_t>();
    const std::size_t position = called_lanes_.size();
    const std::size_t lane =
        lanes.is_none() ? lanes_.at(env_id) : lanes[py::int_(position)].cast<std::size_t>();
    Writer& request = exchange_.lanes().at(lane).request;
    const bool is_repeat = is_common && request.size() != 0;
    if (request.size() == 0) {
      request.put(Request::kCall);
      codec_->encode(request, method);
    }
    request.put(env_id, static_cast<std::uint8_t>(is_repeat));
    if (!is_repeat) {
      request.sized([&] {
        codec_->share(request, is_common ? arguments : py::object(arguments[py::int_(position)]));
      });
    }
    called_lanes_.push_back(lane);
  }
  call_is_open_ = true;
  exchange_.send();
}

void Driver::post(const py::str& method, std::uint32_t env_id, const py::tuple& arguments,
                  std::size_t lane) {
  const Guard guard(*this);
  Writer request;
  request.put(Request::kPost);
  codec_->encode(request, method);
  request.put(env_id, std::uint8_t{0});
  request.sized([&] { codec_->share(request, arguments); });
  exchange_.post(lane, request.bytes(), 0);
}

bool Driver::wait(double seconds) {
  const Guard guard(*this);
  exchange_.work();
  const auto timeout =
      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  if (!exchange_.gather() && !without_gil([&] { return exchange_.wait(timeout); })) {
    return true;
  }
  const bool absorbs = std::exchange(replies_are_due_, false);
  const double now = seconds_now();
  bool any_unanswered = false;
  for (const Exchange::Lane& lane : exchange_.lanes()) {
    if (lane.state != State::kAnswered) {
      any_unanswered = any_unanswered || lane.request.size() != 0;
    } else if (absorbs) {
      batch_.absorb(lane.reply, now);
    }
  }
  return any_unanswered || (!call_is_open_ && has_events());
}

std::vector<int> Driver::descriptors_to_await() {
  const Guard guard(*this);
  return exchange_.descriptors_to_await();
}

py::list Driver::busy_lanes() {
  const Guard guard(*this);
  py::list found;
  for (std::size_t lane = 0; lane < exchange_.lanes().size(); ++lane) {
    if (exchange_.lanes()[lane].is_awaited()) {
      found.append(lane);
    }
  }
  return found;
}

py::list Driver::lost_lanes() {
  const Guard guard(*this);
  py::list found;
  for (std::size_t index = 0; index < exchange_.lanes().size(); ++index) {
    const Exchange::Lane& lane = exchange_.lanes()[index];
    if (lane.state == State::kLost && (lane.request.size() != 0 || lane.was_cut)) {
      found.append(index);
    }
  }
  return found;
}

py::tuple Driver::take_errors() {
  const Guard guard(*this);
  py::list failures;
  py::list notices;
  for (const Record& record : batch_.troubles) {
    decode_errors(record, *codec_, failures, notices);
  }
  batch_.troubles.clear();
  return py::make_tuple(failures, notices);
}

py::list Driver::take_episodes() {
  const Guard guard(*this);
  const auto fresh = std::span(batch_.ended).subspan(episodes_taken_);
  std::ranges::sort(fresh, {}, &EndedEpisode::row);
  py::list episodes;
  for (const EndedEpisode& ended : fresh) {
    const auto reward =
        std::span(batch_.ended_rewards).subspan(ended.reward_at, ended.reward_width);
    episodes.append(py::make_tuple(ended.row, reward_value(reward), ended.length,
                                   batch_.terminated[ended.row] != 0,
                                   batch_.truncated[ended.row] != 0, ended.seconds,
                                   decode_info(*codec_, batch_.values[ended.row].step_info)));
  }
  episodes_taken_ = batch_.ended.size();
  return episodes;
}

void Driver::expect_collectable() const {
  if (open_batch_ == Pending::kNothing || replies_are_due_ || call_is_open_) {
    throw std::logic_error("there is no finished batch to use");
  }
}

py::list Driver::load_leaves(std::uint32_t slot) {
  expect_collectable();
  return observations_->load(slot, batch_, Selection(batch_.rows()), *codec_);
}

py::object Driver::assembled(const py::list& leaves) const {
  return assemble_.is_none() ? py::object(leaves[0]) : assemble_(leaves);
}

py::list Driver::copy_leaves() {
  const Guard guard(*this);
  return load_leaves(0);
}

py::tuple Driver::collect_gymnasium() {
  const Guard guard(*this);
  const py::object observations = assembled(load_leaves(slot_));
  const py::dict infos = info_columns_.build(batch_, Selection(batch_.rows()), *codec_);
  if (std::exchange(open_batch_, Pending::kNothing) == Pending::kReset) {
    return py::make_tuple(observations, infos);
  }
  return py::make_tuple(observations, reward_array(batch_.rewards, NPY_DOUBLE),
                        copied_vector(NPY_BOOL, batch_.terminated),
                        copied_vector(NPY_BOOL, batch_.truncated), infos);
}

py::object Driver::collect_sb3(const py::object& reset_infos) {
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

py::tuple Driver::collect_call() {
  const Guard guard(*this);
  if (!call_is_open_ || is_busy()) {
    throw std::logic_error("there is no finished call to collect");
  }
  call_is_open_ = false;
  std::vector<Reader> replies;
  replies.reserve(exchange_.lanes().size());
  for (const Exchange::Lane& lane : exchange_.lanes()) {
    replies.emplace_back(lane.reply);
  }
  py::list results(called_lanes_.size());
  py::list failures;
  py::list notices;
  for (std::size_t position = 0; position < called_lanes_.size(); ++position) {
    Reader& reply = replies.at(called_lanes_[position]);
    const Record record = reply.done() ? Record() : Record::read(reply);
    results[position] = record.result.empty() ? py::none() : codec_->decode(record.result);
    decode_errors(record, *codec_, failures, notices);
  }
  drop_held_by_call(held_before_call_);
  return py::make_tuple(results, failures, notices);
}

void Driver::drop() {
  const Guard guard(*this);
  if (is_busy()) {
    throw std::logic_error("the shards are still busy");
  }
  if (!std::exchange(call_is_open_, false)) {
    open_batch_ = Pending::kNothing;
    replies_are_due_ = false;
  }
}

}  // namespace fastenv
