#include "bridge/driver.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "bridge/native.hpp"

namespace fastenv {
namespace {

using State = Exchange::State;

py::object reward_value(std::span<const double> values) {
  return values.size() == 1 ? py::float_(values.front()) : copied_vector(NPY_DOUBLE, values);
}

void decode_troubles(const Record& record, Codec& codec, py::list& failures, py::list& notices) {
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

double seconds_now() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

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

// Other threads run while the GIL is released, and so may any Python code that we call.
class Driver::Guard {
 public:
  explicit Guard(Driver& driver) : driver_(&driver) {
    if (driver.is_in_use_) {
      throw BusyError();
    }
    if (driver.is_closed_) {
      throw std::runtime_error("the batch was closed in the middle of this call");
    }
    driver.is_in_use_ = true;
  }
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  Guard(Guard&&) = delete;
  Guard& operator=(Guard&&) = delete;
  ~Guard() {
    driver_->is_in_use_ = false;
    if (driver_->is_closed_) {
      driver_->release();
    }
  }

 private:
  Driver* driver_;
};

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

bool Driver::is_action_array(py::handle actions) const {
  if (!action_shape_ || !is_plain_array(actions)) {
    return false;
  }
  const Shape shape = shape_of(actions);
  return !shape.empty() && std::cmp_equal(shape.front(), batch_.rows()) &&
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

inline Writer& Driver::order_for(std::size_t env_id, Plan plan) {
  Writer& request = exchange_.lanes().at(lanes_.at(env_id)).request;
  if (request.size() == 0) {
    request.put(Request::kAdvance, slot_);
  }
  request.put(static_cast<std::uint32_t>(env_id), plan.order, plan.modifiers);
  return request;
}

void Driver::write_order(std::size_t env_id, py::handle order) {
  const auto [kind, value] = order.cast<std::pair<Order, py::object>>();
  if (env_id >= batch_.rows()) {
    throw std::out_of_range("no such env");
  }
  Writer& request = order_for(env_id, {kind, batch_.plan_step(env_id).modifiers});
  codec_->share(request, value);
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
  py::object dense;
  if (PyArray_Check(actions.ptr())) {
    dense = owned(reinterpret_cast<PyObject*>(PyArray_GETCONTIGUOUS(as_array(actions))));
  }
  const std::size_t row_bytes =
      dense ? static_cast<std::size_t>(PyArray_NBYTES(as_array(dense))) / batch_.rows() : 0;
  for (std::size_t row = 0; row < batch_.rows(); ++row) {
    if (PyObject* order =
            orders != nullptr ? PyDict_GetItem(orders, py::int_(row).ptr()) : nullptr) {
      write_order(row, order);
      continue;
    }
    const Plan plan = batch_.plan_step(row);
    Writer& request = order_for(row, plan);
    if (plan.order != Order::kStep) {
      request.put(Tag::kNone);
    } else if (dense) {
      const Shape shape = shape_of(dense).subspan(1);
      Numbers::write(request, shape.empty() ? Tag::kScalar : Tag::kArray,
                     PyArray_TYPE(as_array(dense)), shape, data_of(dense) + (row * row_bytes));
    } else {
      codec_->encode(request, py::object(actions[py::int_(row)]));
    }
  }
  open(Pending::kStep);
}

// The only orders that a kernel's step can have are the resets of all its finished envs.
void Driver::start_bulk_step(py::handle actions, PyObject* orders) {
  take_actions(*bulk_, actions, batch_);
  if (orders != nullptr) {
    for (const auto [env_id, order] : py::reinterpret_borrow<py::dict>(orders)) {
      write_order(env_id.cast<std::size_t>(), order);
    }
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
  for (std::size_t row = 0; row < batch_.rows(); ++row) {
    if (PyObject* order = PyDict_GetItem(orders.ptr(), py::int_(row).ptr())) {
      write_order(row, order);
    } else {
      order_for(row, {.order = Order::kKeep, .modifiers = 0}).put(Tag::kNone);
    }
  }
  open(Pending::kReset);
}

void Driver::amend(const py::dict& orders) {
  const Guard guard(*this);
  expect_collectable();
  begin_advance();
  for (const auto [env_id, order] : orders) {
    write_order(env_id.cast<std::size_t>(), order);
  }
  open(open_batch_);
}

void Driver::call(const py::str& method, const py::object& env_ids, const py::object& arguments) {
  const Guard guard(*this);
  if (call_is_open_ || replies_are_due_) {
    throw std::logic_error("a call needs idle shards");
  }
  exchange_.begin_round();
  held_before_call_ = codec_->held();
  called_envs_.clear();
  const bool is_common = PyTuple_Check(arguments.ptr());
  for (const py::handle number : env_ids) {
    const auto env_id = number.cast<std::uint32_t>();
    Writer& request = exchange_.lanes().at(lanes_.at(env_id)).request;
    const bool is_repeat = is_common && request.size() != 0;
    if (request.size() == 0) {
      request.put(Request::kCall);
      codec_->encode(request, method);
    }
    request.put(env_id, static_cast<std::uint8_t>(is_repeat));
    if (!is_repeat) {
      request.sized([&] {
        codec_->share(request,
                      is_common ? arguments : py::object(arguments[py::int_(called_envs_.size())]));
      });
    }
    called_envs_.push_back(env_id);
  }
  call_is_open_ = true;
  exchange_.send();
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
  return any_unanswered ||
         (!call_is_open_ && (!batch_.troubles.empty() ||
                             (watches_episodes && batch_.ended.size() > episodes_taken_)));
}

py::list Driver::busy_lanes() {
  const Guard guard(*this);
  py::list found;
  for (std::size_t lane = 0; lane < exchange_.lanes().size(); ++lane) {
    if (exchange_.lanes()[lane].state == State::kBusy) {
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
    if (lane.state == State::kLost && lane.request.size() != 0) {
      found.append(index);
    }
  }
  return found;
}

py::tuple Driver::take_troubles() {
  const Guard guard(*this);
  py::list failures;
  py::list notices;
  for (const Record& record : batch_.troubles) {
    decode_troubles(record, *codec_, failures, notices);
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

py::object Driver::load_observations() {
  expect_collectable();
  const py::list leaves = observations_->load(slot_, batch_, *codec_, true);
  return assemble_.is_none() ? py::object(leaves[0]) : assemble_(leaves);
}

py::list Driver::copy_leaves() {
  const Guard guard(*this);
  expect_collectable();
  return observations_->load(slot_, batch_, *codec_, false);
}

py::tuple Driver::collect_gymnasium() {
  const Guard guard(*this);
  const py::object observations = load_observations();
  const py::dict infos = info_columns_.build(batch_, *codec_);
  if (std::exchange(open_batch_, Pending::kNothing) == Pending::kReset) {
    return py::make_tuple(observations, infos);
  }
  return py::make_tuple(observations, reward_array(batch_.rewards, NPY_DOUBLE),
                        copied_vector(NPY_BOOL, batch_.terminated),
                        copied_vector(NPY_BOOL, batch_.truncated), infos);
}

py::object Driver::collect_sb3(const py::object& reset_infos) {
  const Guard guard(*this);
  py::object result = load_observations();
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
  py::list results(called_envs_.size());
  py::list failures;
  py::list notices;
  for (std::size_t position = 0; position < called_envs_.size(); ++position) {
    Reader& reply = replies.at(lanes_[called_envs_[position]]);
    const Record record = reply.done() ? Record() : Record::read(reply);
    results[position] = record.result.empty() ? py::none() : codec_->decode(record.result);
    decode_troubles(record, *codec_, failures, notices);
  }
  codec_->drop_held(held_before_call_);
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
