#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "bridge/bindings.hpp"
#include "bridge/driver/driver.hpp"
#include "bridge/driver/lock_step_driver.hpp"
#include "bridge/driver/pool_driver.hpp"

namespace fastenv {
namespace {

void bind_enums(py::module_& module) {
  py::native_enum<Autoreset>(module, "Autoreset", "enum.Enum")
      .value("NEXT_STEP", Autoreset::kNextStep)
      .value("SAME_STEP", Autoreset::kSameStep)
      .value("DISABLED", Autoreset::kDisabled)
      .finalize();
  py::native_enum<Command>(module, "Command", "enum.Enum")
      .value("KEEP", Command::kKeep)
      .value("RESET", Command::kReset)
      .value("ABORT", Command::kAbort)
      .finalize();
}

std::size_t checked_row(const Ledger& ledger, std::size_t row) {
  if (row >= ledger.lengths.size()) {
    throw py::index_error("no such row");
  }
  return row;
}

// One row, with its return empty if no reward has yet fixed the width.
using Account =
    std::tuple<std::vector<double>, std::int64_t, std::int64_t, std::int64_t, double, bool>;

Account read_account(const Ledger& ledger, std::size_t row) {
  const auto total = ledger.returns.of(checked_row(ledger, row));
  return {std::vector(total.begin(), ledger.returns.is_fixed() ? total.end() : total.begin()),
          ledger.lengths[row],
          ledger.counts[row],
          ledger.indices[row],
          seconds_now() - ledger.starts[row],
          ledger.finished[row] != 0};
}

void write_account(Ledger& ledger, std::size_t row, const Account& account) {
  const auto& [total, length, count, index, seconds, finished] = account;
  ledger.returns.clear(checked_row(ledger, row));
  if (!total.empty()) {
    ledger.returns.set(row, std::as_bytes(std::span(total)));
  }
  ledger.lengths[row] = length;
  ledger.counts[row] = count;
  ledger.indices[row] = index;
  ledger.starts[row] = seconds_now() - seconds;
  ledger.finished[row] = finished ? 1 : 0;
}

// Every array is a copy.
void bind_ledger(py::module_& module) {
  py::class_<Ledger>(module, "Ledger")
      .def("returns", [](const Ledger& ledger) { return reward_array(ledger.returns, NPY_DOUBLE); })
      .def("lengths", [](const Ledger& ledger) { return copied_vector(NPY_INT64, ledger.lengths); })
      .def("counts", [](const Ledger& ledger) { return copied_vector(NPY_INT64, ledger.counts); })
      .def("finished",
           [](const Ledger& ledger) { return copied_vector(NPY_BOOL, ledger.finished); })
      .def("finished_rows",
           [](const Ledger& ledger) {
             py::list rows;
             for (std::size_t row = 0; row < ledger.finished.size(); ++row) {
               if (ledger.finished[row] != 0) {
                 rows.append(row);
               }
             }
             return rows;
           })
      .def("next_index",
           [](const Ledger& ledger, std::size_t row) {
             return ledger.next_index(checked_row(ledger, row));
           })
      .def("account", &read_account)
      .def("set_account", &write_account)
      .def_readwrite("total_episodes", &Ledger::total_episodes)
      .def_readwrite("total_steps", &Ledger::total_steps);
}

template <typename Kind>
std::unique_ptr<Kind> make_driver(std::size_t envs, Autoreset autoreset,
                                  std::int64_t max_episode_steps, std::size_t max_busy,
                                  std::shared_ptr<Codec> codec, py::object merge_infos) {
  const Rules rules{.autoreset = autoreset, .max_episode_steps = max_episode_steps};
  return std::make_unique<Kind>(envs, rules, max_busy, std::move(codec), std::move(merge_infos));
}

py::tuple times_of(Driver& driver) {
  using Phase = TimeSplit::Phase;
  const TimeSplit& split = driver.exchange().time_split;
  const TimeSplit::Work& work = split.work();
  return py::make_tuple(split.seconds(Phase::kUser), split.seconds(Phase::kOwn),
                        split.seconds(Phase::kWaiting), work.total, work.mean, work.mean_resets,
                        work.slowest, work.slowest_steps, work.rounds);
}

void bind_lock_step_driver(py::module_& module) {
  py::class_<LockStepDriver, Driver>(module, "LockStepDriver")
      .def(py::init(&make_driver<LockStepDriver>))
      .def("step_in_bulk", &LockStepDriver::step_in_bulk)
      .def("try_step", &LockStepDriver::try_step)
      .def("step", &LockStepDriver::step)
      .def("reset", &LockStepDriver::reset)
      .def("amend", &LockStepDriver::amend)
      .def("copy_leaves", &LockStepDriver::copy_leaves)
      .def("block_infos", &LockStepDriver::block_infos)
      .def("collect_gymnasium", &LockStepDriver::collect_gymnasium)
      .def("collect_sb3", &LockStepDriver::collect_sb3)
      .def("open_batch",
           [](const LockStepDriver& driver) { return static_cast<int>(driver.open_batch()); });
}

void bind_pool_driver(py::module_& module) {
  py::class_<PoolDriver, Driver>(module, "PoolDriver")
      .def(py::init(&make_driver<PoolDriver>))
      .def("try_send", &PoolDriver::try_send)
      .def("send", &PoolDriver::send)
      .def("send_commands", &PoolDriver::send_commands)
      .def("discard", &PoolDriver::discard)
      .def("wait_for", &PoolDriver::wait_for)
      .def("states", &PoolDriver::states)
      .def("held_envs", &PoolDriver::held_envs)
      .def("ready_rows", &PoolDriver::ready_rows)
      .def("coming_rows", &PoolDriver::coming_rows)
      .def("first_ready", &PoolDriver::first_ready)
      .def("leaves_of", &PoolDriver::leaves_of)
      .def("take", &PoolDriver::take)
      .def("takes", &PoolDriver::takes)
      .def("put_back", &PoolDriver::put_back);
}

}  // namespace

void bind_driver(py::module_& module) {
  py::register_local_exception<BusyError>(module, "BusyError", PyExc_RuntimeError);
  bind_enums(module);
  bind_ledger(module);
  py::class_<Driver>(module, "Driver")
      .def(py::init(&make_driver<Driver>))
      .def("connect", &Driver::connect)
      .def("disconnect", &Driver::disconnect)
      .def("assign", &Driver::assign)
      .def("assign_rows", &Driver::assign_rows)
      .def("attach", &Driver::attach)
      .def("close", &Driver::close)
      .def("call", &Driver::call)
      .def("post", &Driver::post)
      .def("wait", &Driver::wait)
      .def("descriptors_to_await", &Driver::descriptors_to_await)
      .def("fits_actions", &Driver::fits_actions)
      .def("has_events", &Driver::has_events)
      .def("is_busy", &Driver::is_busy)
      // Plain ints, as making an enum member would be a good part of a fast step.
      .def("pending", [](const Driver& driver) { return static_cast<int>(driver.pending()); })
      .def("busy_shards", &Driver::busy_shards)
      .def("lost_shards", &Driver::lost_shards)
      .def("take_errors", &Driver::take_errors)
      .def("take_episodes", &Driver::take_episodes)
      .def("collect_call", &Driver::collect_call)
      .def("drop", &Driver::drop)
      .def("times", &times_of)
      .def("clear_times", [](Driver& driver) { driver.exchange().time_split = {}; })
      .def("share_cpus", [](Driver& driver) { driver.exchange().shares_cpus = true; })
      .def("defer_resets", [](Driver& driver) { driver.batch().rules.defer_resets = true; })
      .def("watch_episodes", [](Driver& driver) { driver.watches_episodes = true; })
      .def_property_readonly("ledger",
                             [](Driver& driver) -> Ledger& { return driver.batch().ledger; })
      .def_property_readonly("env_ledger", [](Driver& driver) -> const Ledger& {
        return driver.batch().env_ledger();
      });
  bind_lock_step_driver(module);
  bind_pool_driver(module);
}

}  // namespace fastenv
