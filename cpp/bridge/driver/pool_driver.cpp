#include "bridge/driver/pool_driver.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <stdexcept>
#include <utility>

namespace fastenv {
namespace {

// While other envs keep the main process busy, it would otherwise never notice a dead or stuck
// shard.
constexpr double kLossCheckSeconds = 0.05;

template <typename Value>
py::object gathered(int type, std::span<const Value> values, std::size_t width,
                    const Selection& rows) {
  const std::array<npy_intp, 2> extents = {static_cast<npy_intp>(rows.size()),
                                           static_cast<npy_intp>(width)};
  py::object array = new_array(type, Shape(extents.data(), width == 1 ? 1 : 2));
  auto* target = reinterpret_cast<Value*>(data_of(array));
  for (std::size_t position = 0; position < rows.size(); ++position) {
    for (const Value value : values.subspan(rows[position] * width, width)) {
      *target++ = value;
    }
  }
  return array;
}

}  // namespace

PoolDriver::PoolDriver(std::size_t envs, Rules rules, std::size_t max_busy,
                       std::shared_ptr<Codec> codec, py::object merge_infos)
    : Driver(envs, rules, max_busy, std::move(codec), std::move(merge_infos)),
      roster_(envs),
      requests_(envs),
      named_in_(envs) {}

void PoolDriver::move(std::uint32_t env_id, State state) {
  roster_.move(env_id, batch_.rows_of(env_id), state);
}

bool PoolDriver::are_distinct_and_idle(std::span<const std::int64_t> env_ids) {
  ++checks_;
  return std::ranges::all_of(env_ids, [&](std::int64_t number) {
    const auto env_id = static_cast<std::size_t>(number);
    return env_id < requests_.size() && roster_.state(env_id) == State::kIdle &&
           std::exchange(named_in_[env_id], checks_) != checks_;
  });
}

bool PoolDriver::try_send(py::handle actions, py::handle env_ids) {
  if (!observations_ || batch_.has_games() || !PyArray_CheckExact(env_ids.ptr())) {
    return false;
  }
  PyArrayObject* array = as_array(env_ids);
  const bool is_plain = PyArray_ISCARRAY_RO(array);
  if (!is_plain || PyArray_TYPE(array) != NPY_INT64 || PyArray_NDIM(array) != 1) {
    return false;
  }
  const Guard guard(*this);
  const std::span numbers(reinterpret_cast<const std::int64_t*>(data_of(env_ids)),
                          static_cast<std::size_t>(PyArray_DIM(array, 0)));
  if (!fits_actions(actions, numbers.size()) || !are_distinct_and_idle(numbers)) {
    return false;
  }
  const auto has_finished = [&](std::int64_t env_id) {
    return batch_.ledger.finished[static_cast<std::size_t>(env_id)] != 0;
  };
  if (batch_.rules.autoreset == Autoreset::kDisabled &&
      std::ranges::any_of(numbers, has_finished)) {
    return false;
  }
  write_steps(actions, numbers, nullptr);
  return true;
}

void PoolDriver::send(py::handle actions, const std::vector<std::int64_t>& env_ids,
                      const py::dict& commands) {
  const Guard guard(*this);
  if (!are_distinct_and_idle(env_ids)) {
    throw std::logic_error("only idle envs can step, and each once");
  }
  std::size_t rows = 0;
  for (const std::int64_t env_id : env_ids) {
    rows += batch_.rows_of(static_cast<std::size_t>(env_id));
  }
  if (!(PyList_Check(actions.ptr()) ? py::len(actions) == rows : fits_actions(actions, rows))) {
    throw std::logic_error("a step needs one action per row");
  }
  write_steps(actions, env_ids, commands.empty() ? nullptr : commands.ptr());
}

void PoolDriver::write_steps(py::handle actions, std::span<const std::int64_t> env_ids,
                             PyObject* commands) {
  clear_outgoing();
  const ActionRows rows(actions, *codec_);
  std::size_t position = 0;
  for (const std::int64_t number : env_ids) {
    const auto env_id = static_cast<std::size_t>(number);
    if (PyObject* given =
            commands != nullptr ? PyDict_GetItem(commands, py::int_(env_id).ptr()) : nullptr) {
      write_command(outgoing_for(env_id), env_id, given);
    } else {
      write_step(outgoing_for(env_id), env_id, rows, position);
    }
    position += batch_.rows_of(env_id);
  }
  post_outgoing();
}

void PoolDriver::send_commands(const py::dict& commands) {
  const Guard guard(*this);
  clear_outgoing();
  for (const auto [number, given] : commands) {
    const auto env_id = number.cast<std::size_t>();
    if (roster_.state(env_id) != State::kIdle && roster_.state(env_id) != State::kHeld) {
      throw std::logic_error("only an idle or a held env can take a command");
    }
    write_command(outgoing_for(env_id), env_id, given);
  }
  post_outgoing();
}

void PoolDriver::clear_outgoing() {
  if (!observations_) {
    throw std::logic_error("the pool is not ready to advance");
  }
  outgoing_.resize(exchange_.connections().size());
  for (ShardRequest& outgoing : outgoing_) {
    outgoing.request.rewind();
    outgoing.envs.clear();
  }
  held_before_outgoing_ = codec_->held();
}

Writer& PoolDriver::outgoing_for(std::size_t env_id) {
  ShardRequest& outgoing = outgoing_.at(shard_of_.at(env_id));
  if (outgoing.envs.empty()) {
    outgoing.request.put(Request::kStream, std::uint32_t{0});
  }
  outgoing.envs.push_back(static_cast<std::uint32_t>(env_id));
  return outgoing.request;
}

// Nothing is sent until every request is written, so a value that cannot be sent changes nothing.
void PoolDriver::post_outgoing() {
  for (std::size_t shard = 0; shard < outgoing_.size(); ++shard) {
    const ShardRequest& outgoing = outgoing_[shard];
    if (outgoing.envs.empty()) {
      continue;
    }
    const std::uint64_t generation = exchange_.connections()[shard].generation;
    exchange_.post(shard, outgoing.request.bytes(), outgoing.envs.size());
    for (const std::uint32_t env_id : outgoing.envs) {
      EnvRequest& sent = requests_[env_id];
      if (roster_.state(env_id) == State::kIdle) {
        batch_.clear_rows_of(env_id);
        sent.replies_used = 0;
        sent.first_held = held_before_outgoing_;
      }
      sent.shard = shard;
      sent.generation = generation;
      sent.is_unwanted = false;
      move(env_id, State::kBusy);
    }
  }
}

void PoolDriver::discard(const std::vector<std::uint32_t>& env_ids) {
  const Guard guard(*this);
  if (has_events()) {
    throw std::logic_error("errors and episodes must be taken while their rows last");
  }
  for (const std::uint32_t env_id : env_ids) {
    if (roster_.state(env_id) == State::kBusy) {
      requests_[env_id].is_unwanted = true;
    } else {
      move(env_id, State::kIdle);
    }
  }
}

bool PoolDriver::needs_attention() const {
  return roster_.rows_in(State::kHeld) != 0 || has_events();
}

bool PoolDriver::wait_for(std::size_t rows, double seconds) {
  const Guard guard(*this);
  if (ready_rows() < rows) {
    exchange_.time_split.enter(TimeSplit::Phase::kWaiting);
    exchange_.work();
    exchange_.time_split.enter(TimeSplit::Phase::kOwn);
  }
  const double now = seconds_now();
  const bool checks_losses = now >= next_loss_check_;
  if (checks_losses) {
    next_loss_check_ = now + kLossCheckSeconds;
    exchange_.look_for_losses();
  }
  exchange_.gather();
  absorb_arrivals();
  if (ready_rows() < rows && !needs_attention()) {
    // A game brings several rows, and a deferred reset should go out at once.
    const bool counts = !batch_.has_games() && !batch_.rules.defer_resets;
    const std::size_t missing = counts ? rows - ready_rows() : 1;
    const auto timeout =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    without_gil([&] {
      exchange_.time_split.enter(TimeSplit::Phase::kWaiting);
      exchange_.await_arrivals(missing, timeout);
      exchange_.time_split.enter(TimeSplit::Phase::kOwn);
      return true;
    });
    absorb_arrivals();
  }
  return checks_losses || ready_rows() < rows || needs_attention();
}

std::vector<int> PoolDriver::descriptors_to_await() {
  Guard guard(*this);
  guard.next_phase = TimeSplit::Phase::kWaiting;
  const bool is_absorbed = exchange_.arrivals().empty() && exchange_.cuts() == cuts_seen_;
  return is_absorbed || is_busy() ? exchange_.descriptors_to_await() : std::vector<int>();
}

void PoolDriver::absorb_arrivals() {
  if (!watches_episodes || episodes_taken_ == batch_.ended.size()) {
    batch_.ended.clear();
    batch_.ended_rewards.clear();
    episodes_taken_ = 0;
  }
  arrivals_.clear();
  for (Reader rest(exchange_.arrivals()); !rest.done();) {
    Reader arrival(rest.sized());
    const auto env_id = arrival.get<std::uint32_t>();
    const auto seconds = arrival.get<double>();
    arrivals_.push_back({.env_id = env_id, .seconds = seconds, .records = arrival.rest()});
  }
  // They were gathered shard by shard.
  if (!std::ranges::is_sorted(arrivals_, {}, &Arrival::seconds)) {
    // Ties keep their order in the buffer.
    std::ranges::sort(arrivals_, {}, [](const Arrival& each) {
      return std::pair(each.seconds, each.records.data());
    });
  }
  exchange_.clear_arrivals();  // The bytes stay until the next gather.
  std::exception_ptr first_error;
  for (const Arrival& arrival : arrivals_) {
    try {
      absorb(arrival);
    } catch (const std::exception&) {  // It leaves that env held, and must not lose the others.
      first_error = first_error ? first_error : std::current_exception();
    }
  }
  if (!watches_episodes) {  // Should watching begin later, their rows may have gone.
    episodes_taken_ = batch_.ended.size();
  }
  if (std::exchange(cuts_seen_, exchange_.cuts()) != exchange_.cuts()) {
    for (std::uint32_t env_id = 0; env_id < requests_.size(); ++env_id) {
      const EnvRequest& sent = requests_[env_id];
      if (roster_.state(env_id) == State::kBusy &&
          sent.generation != exchange_.connections()[sent.shard].generation) {
        move(env_id, State::kHeld);
      }
    }
  }
  if (first_error) {
    std::rethrow_exception(first_error);
  }
}

void PoolDriver::absorb(const Arrival& arrival) {
  const std::uint32_t env_id = arrival.env_id;
  if (roster_.state(env_id) != State::kBusy) {
    throw MalformedMessage();
  }
  move(env_id, State::kHeld);
  if (arrival.records.empty()) {
    return;  // Ctrl-C cut its step short.
  }
  EnvRequest& sent = requests_[env_id];
  if (sent.replies_used == sent.replies.size()) {
    sent.replies.emplace_back();
  }
  Writer& copy = sent.replies[sent.replies_used++];
  copy.rewind();
  copy.append(arrival.records.data(), arrival.records.size());
  const bool has_failed = batch_.absorb_in_place(copy.bytes(), arrival.seconds);
  const bool awaits_reset =
      batch_.rules.autoreset == Autoreset::kSameStep && batch_.env_ledger().finished[env_id] != 0;
  if (!has_failed && !awaits_reset && !sent.is_unwanted) {
    move(env_id, State::kReady);
  }
}

py::object PoolDriver::states() const { return copied_vector(NPY_UINT8, roster_.states()); }

std::vector<std::uint32_t> PoolDriver::held_envs() const {
  std::vector<std::uint32_t> held;
  for (std::uint32_t env_id = 0; roster_.rows_in(State::kHeld) != 0 && env_id < requests_.size();
       ++env_id) {
    if (roster_.state(env_id) == State::kHeld) {
      held.push_back(env_id);
    }
  }
  return held;
}

std::size_t PoolDriver::coming_rows() const {
  return ready_rows() + roster_.rows_in(State::kBusy) + roster_.rows_in(State::kHeld);
}

std::vector<std::uint32_t> PoolDriver::first_ready(std::size_t rows) const {
  std::vector<std::uint32_t> env_ids;
  env_ids.reserve(std::min(rows, ready_rows()));
  std::size_t found = 0;
  for (auto next = roster_.ready().begin(); found < rows && next != roster_.ready().end(); ++next) {
    env_ids.push_back(*next);
    found += batch_.rows_of(*next);
  }
  return env_ids;
}

std::vector<std::int64_t> PoolDriver::rows_of(std::span<const std::uint32_t> env_ids) const {
  std::vector<std::int64_t> rows;
  rows.reserve(env_ids.size());
  for (const std::uint32_t env_id : env_ids) {
    if (roster_.state(env_id) != State::kReady) {
      throw std::logic_error("only a ready env has rows to hand out");
    }
    for (std::size_t row = batch_.first_row(env_id); row < batch_.first_row(env_id + 1); ++row) {
      rows.push_back(static_cast<std::int64_t>(row));
    }
  }
  if (rows.empty() || has_events()) {
    throw std::logic_error("no rows can be handed out yet");
  }
  return rows;
}

py::tuple PoolDriver::leaves_of(const std::vector<std::uint32_t>& env_ids) {
  const Guard guard(*this);
  const std::vector<std::int64_t> rows = rows_of(env_ids);
  return py::make_tuple(copied_vector(NPY_INT64, rows),
                        observations_->load(0, batch_, Selection(rows), *codec_));
}

py::tuple PoolDriver::take(std::size_t rows, bool info_dicts) {
  const Guard guard(*this);
  drop_spent_objects();  // Only now, as put_back() may need those of the last take.
  std::vector<std::uint32_t> env_ids = first_ready(rows);
  const std::vector<std::int64_t> numbers = rows_of(env_ids);
  const Selection chosen(numbers);
  py::tuple taken = py::make_tuple(
      copied_vector(NPY_INT64, numbers), assembled(observations_->load(0, batch_, chosen, *codec_)),
      gathered(NPY_DOUBLE, batch_.rewards.values(), batch_.rewards.width(), chosen),
      gathered<std::uint8_t>(NPY_BOOL, batch_.terminated, 1, chosen),
      gathered<std::uint8_t>(NPY_BOOL, batch_.truncated, 1, chosen),
      info_dicts ? py::object(InfoRows::own_infos(batch_, chosen, *codec_))
                 : py::object(info_columns_.build(batch_, chosen, *codec_)));
  for (const std::uint32_t env_id : env_ids) {
    move(env_id, State::kIdle);
  }
  last_taken_ = std::move(env_ids);
  ++takes_;
  return taken;
}

void PoolDriver::put_back() {
  const Guard guard(*this);
  for (; !last_taken_.empty(); last_taken_.pop_back()) {
    if (const std::uint32_t env_id = last_taken_.back(); roster_.state(env_id) == State::kIdle) {
      roster_.put_first(env_id, batch_.rows_of(env_id));
    }
  }
}

void PoolDriver::drop_spent_objects() {
  if (!codec_->holds_any()) {
    return;
  }
  std::size_t first_needed = codec_->held();
  for (std::size_t env_id = 0; env_id < requests_.size(); ++env_id) {
    if (roster_.state(env_id) != State::kIdle) {
      first_needed = std::min(first_needed, requests_[env_id].first_held);
    }
  }
  codec_->drop_held_before(first_needed);
}

}  // namespace fastenv
