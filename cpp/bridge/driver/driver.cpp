#include "bridge/driver/driver.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>
#include <utility>

namespace fastenv {
namespace {

using State = Exchange::State;

py::object reward_value(std::span<const double> values) {
  return values.size() == 1 ? py::float_(values.front()) : copied_vector(NPY_DOUBLE, values);
}

void decode_errors(const Record& record, Codec& codec, py::list& failures, py::list& warnings) {
  if (!record.failure.empty()) {
    failures.append(codec.decode(record.failure));
  }
  if (!record.warnings.empty()) {
    for (const py::handle text : codec.decode(record.warnings)) {
      warnings.append(py::make_tuple(record.row, text));
    }
  }
}

}  // namespace

py::object reward_array(const Rewards& rewards, int type) {
  const auto width = static_cast<npy_intp>(rewards.width());
  const std::array<npy_intp, 2> extents = {std::ssize(rewards.values()) / width, width};
  const Shape shape(extents.data(), width == 1 ? 1 : 2);
  if (type != NPY_FLOAT) {
    const py::object doubles = copied_array(NPY_DOUBLE, shape, rewards.values().data());
    return type == NPY_DOUBLE ? doubles : owned(PyArray_Cast(as_array(doubles), type));
  }
  py::object array = new_array(NPY_FLOAT, shape);
  std::ranges::transform(rewards.values(), reinterpret_cast<float*>(data_of(array)),
                         [](double value) { return static_cast<float>(value); });
  return array;
}

Driver::Guard::Guard(Driver& driver, TimeSplit::Phase phase) : driver_(&driver) {
  if (driver.is_in_use_) {
    throw BusyError();
  }
  if (driver.is_closed_) {
    throw std::runtime_error("the batch was closed in the middle of this call");
  }
  driver.is_in_use_ = true;
  driver.exchange_.time_split.enter(phase);
}

Driver::Guard::~Guard() {
  driver_->exchange_.time_split.enter(next_phase);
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

void Driver::ActionRows::write_block(Writer& request, std::size_t env_id,
                                     const Batch& batch) const {
  if (!dense_) {
    write_any(request, env_id);
    return;
  }
  std::vector<npy_intp> shape(shape_of(dense_).begin(), shape_of(dense_).end());
  shape.at(0) = static_cast<npy_intp>(batch.rows_of(env_id));
  Numbers::write(request, Tag::kArray, PyArray_TYPE(as_array(dense_)), shape,
                 data_of(dense_) + (batch.first_row(env_id) * row_bytes_));
}

Driver::Driver(std::size_t rows, Rules rules, std::size_t max_busy, std::shared_ptr<Codec> codec,
               py::object merge_infos)
    : batch_(rows, rules),
      exchange_(max_busy),
      shard_of_(rows),
      codec_(std::move(codec)),
      info_columns_(std::move(merge_infos)) {}

void Driver::connect(std::size_t index, std::shared_ptr<Shard> shard) {
  const Guard guard(*this);
  exchange_.connect(index, std::move(shard));
}

void Driver::disconnect(std::size_t shard) {
  const Guard guard(*this);
  exchange_.disconnect(shard);
}

void Driver::assign(std::size_t env_id, std::size_t shard) {
  const Guard guard(*this);
  shard_of_.at(env_id) = shard;
}

void Driver::assign_rows(std::vector<std::uint32_t> first_rows, bool are_blocks) {
  const Guard guard(*this);
  if (observations_ || first_rows.size() != shard_of_.size() + 1) {
    throw std::logic_error("envs get their rows once, with a first row for each");
  }
  batch_.assign_rows(std::move(first_rows), are_blocks);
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

void Driver::write_step(Writer& request, std::size_t env_id, const ActionRows& actions,
                        std::size_t position) const {
  const Plan plan = batch_.plan_step(env_id);
  request.put(static_cast<std::uint32_t>(env_id), plan.command, plan.modifiers);
  if (plan.command != Command::kStep) {
    request.put(Tag::kNone);
    return;
  }
  if (!batch_.has_games()) {
    actions.write(request, position);
    return;
  }
  if (batch_.has_blocks()) {
    actions.write_block(request, env_id, batch_);
    return;
  }
  const std::size_t rows = batch_.rows_of(env_id);
  request.put(Tag::kList, static_cast<std::uint32_t>(rows));
  for (std::size_t index = 0; index < rows; ++index) {
    actions.write(request, position + index);
  }
}

void Driver::write_command(Writer& request, std::size_t env_id, py::handle command) const {
  const auto [kind, value] = command.cast<std::pair<Command, py::object>>();
  // No reset follows an abort at once: the scheduler sends one, with the rebuilt env's seed.
  const unsigned modifiers = batch_.plan_step(env_id).modifiers & ~unsigned{modifier::kThenReset};
  request.put(static_cast<std::uint32_t>(env_id), kind, static_cast<std::uint8_t>(modifiers));
  codec_->share(request, value);
}

void Driver::call(const py::str& method, const py::object& env_ids, const py::object& arguments,
                  const py::object& shards) {
  const Guard guard(*this);
  if (call_is_open_ || has_unread_replies()) {
    throw std::logic_error("a call needs idle shards");
  }
  exchange_.begin_round();
  held_before_call_ = codec_->held();
  called_shards_.clear();
  const bool is_common = PyTuple_Check(arguments.ptr());
  for (const py::handle number : env_ids) {
    const auto env_id = number.cast<std::uint32_t>();
    const std::size_t position = called_shards_.size();
    const std::size_t shard =
        shards.is_none() ? shard_of_.at(env_id) : shards[py::int_(position)].cast<std::size_t>();
    Writer& request = exchange_.connections().at(shard).request;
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
    called_shards_.push_back(shard);
  }
  call_is_open_ = true;
  exchange_.send();
}

void Driver::post(const py::str& method, std::uint32_t env_id, const py::tuple& arguments,
                  std::size_t shard) {
  const Guard guard(*this);
  Writer request;
  request.put(Request::kPost);
  codec_->encode(request, method);
  request.put(env_id, std::uint8_t{0});
  request.sized([&] { codec_->share(request, arguments); });
  exchange_.post(shard, request.bytes(), 0);
}

bool Driver::await_round(double seconds) {
  exchange_.work();
  const auto timeout =
      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  const bool is_over = exchange_.gather() || without_gil([&] { return exchange_.wait(timeout); });
  exchange_.time_split.enter(TimeSplit::Phase::kOwn);
  return is_over;
}

bool Driver::round_lost_a_shard() {
  return std::ranges::any_of(exchange_.connections(), [](const Exchange::Connection& shard) {
    return shard.state != State::kAnswered && shard.request.size() != 0;
  });
}

bool Driver::wait(double seconds) {
  const Guard guard(*this, TimeSplit::Phase::kWaiting);
  return !await_round(seconds) || round_lost_a_shard();
}

std::vector<int> Driver::descriptors_to_await() {
  Guard guard(*this);
  guard.next_phase = TimeSplit::Phase::kWaiting;
  return exchange_.descriptors_to_await();
}

py::list Driver::busy_shards() {
  const Guard guard(*this);
  py::list found;
  for (std::size_t shard = 0; shard < exchange_.connections().size(); ++shard) {
    if (exchange_.connections()[shard].is_awaited()) {
      found.append(shard);
    }
  }
  return found;
}

py::list Driver::lost_shards() {
  const Guard guard(*this);
  py::list found;
  for (std::size_t index = 0; index < exchange_.connections().size(); ++index) {
    const Exchange::Connection& shard = exchange_.connections()[index];
    if (shard.state == State::kLost && (shard.request.size() != 0 || shard.was_cut)) {
      found.append(index);
    }
  }
  return found;
}

py::tuple Driver::take_errors() {
  const Guard guard(*this);
  py::list failures;
  py::list warnings;
  for (const Record& record : batch_.errors) {
    decode_errors(record, *codec_, failures, warnings);
  }
  batch_.errors.clear();
  return py::make_tuple(failures, warnings);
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

py::object Driver::assembled(const py::list& leaves) const {
  return assemble_.is_none() ? py::object(leaves[0]) : assemble_(leaves);
}

py::tuple Driver::collect_call() {
  const Guard guard(*this);
  if (!call_is_open_ || is_busy()) {
    throw std::logic_error("there is no finished call to collect");
  }
  call_is_open_ = false;
  std::vector<Reader> replies;
  replies.reserve(exchange_.connections().size());
  for (const Exchange::Connection& shard : exchange_.connections()) {
    replies.emplace_back(shard.reply);
  }
  py::list results(called_shards_.size());
  py::list failures;
  py::list warnings;
  for (std::size_t position = 0; position < called_shards_.size(); ++position) {
    Reader& reply = replies.at(called_shards_[position]);
    const Record record = reply.done() ? Record() : Record::read(reply);
    results[position] = record.result.empty() ? py::none() : codec_->decode(record.result);
    decode_errors(record, *codec_, failures, warnings);
  }
  drop_held_by_call(held_before_call_);
  return py::make_tuple(results, failures, warnings);
}

void Driver::drop() {
  const Guard guard(*this);
  if (is_busy()) {
    throw std::logic_error("the shards are still busy");
  }
  call_is_open_ = false;
}

}  // namespace fastenv
