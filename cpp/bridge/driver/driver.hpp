// The main process's end of the shards: connections, calls, errors and ended episodes.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "batch/batch.hpp"
#include "bridge/codec/codec.hpp"
#include "bridge/driver/infos.hpp"
#include "bridge/observations.hpp"
#include "bridge/python.hpp"
#include "ipc/exchange.hpp"

namespace fastenv {

class BusyError : public std::runtime_error {
 public:
  BusyError()
      : std::runtime_error(
            "the batch is in the middle of another call; use it from one thread at a time") {}
};

enum class Pending : std::uint8_t { kNothing, kStep, kReset, kCall };

// LockStepDriver and PoolDriver add steps and resets. Policy belongs to the engine, in Python. What
// is pending is kept here, where it changes in the same call that sends or collects, so that Ctrl-C
// cannot come between the two. Use by a second thread throws BusyError, except for close().
class Driver {
 public:
  Driver(std::size_t rows, Rules rules, std::size_t max_busy, std::shared_ptr<Codec> codec,
         py::object merge_infos);

  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  Driver(Driver&&) = delete;
  Driver& operator=(Driver&&) = delete;
  virtual ~Driver() = default;

  // Shards are numbered by the backend, which also assigns each env to one.
  void connect(std::size_t index, std::shared_ptr<Shard> shard);
  void disconnect(std::size_t shard);
  void assign(std::size_t env_id, std::size_t shard);
  // As the Batch's. It must precede attach().
  void assign_rows(std::vector<std::uint32_t> first_rows, bool are_blocks);
  // `assemble` makes an observation of its leaves; None if there is one leaf and it is the whole.
  // `action_shape` is that of one action, if actions are plain arrays.
  void attach(std::shared_ptr<Observations> observations, py::object assemble,
              std::optional<std::vector<npy_intp>> action_shape);
  void close();

  // Whether this is a plain array with one action for each of that many rows.
  [[nodiscard]] bool fits_actions(py::handle actions, std::size_t rows) const;

  // `arguments` is a tuple for all, or a list with a tuple for each. `shards` is None, or says
  // where to find each env in place of its assignment.
  void call(const py::str& method, const py::object& env_ids, const py::object& arguments,
            const py::object& shards);
  // A call to one env that nothing waits for, at any time. Its result and its errors are dropped.
  void post(const py::str& method, std::uint32_t env_id, const py::tuple& arguments,
            std::size_t shard);
  // Waits for the round up to `seconds`, or until a signal. Returns whether the engine has to
  // attend to anything, such as shards that are still busy or were lost.
  virtual bool wait(double seconds);
  // As the Exchange's.
  virtual std::vector<int> descriptors_to_await();
  // Returns (results, failures, warnings). A call that failed or was lost has the result None.
  py::tuple collect_call();
  // Forgets what is pending. The round must be over.
  virtual void drop();

  [[nodiscard]] bool is_busy() const { return !exchange_.round_is_over(); }
  [[nodiscard]] virtual Pending pending() const {
    return call_is_open_ ? Pending::kCall : Pending::kNothing;
  }
  [[nodiscard]] py::list busy_shards();
  [[nodiscard]] py::list lost_shards();

  [[nodiscard]] bool has_events() const {
    return !batch_.errors.empty() || (watches_episodes && batch_.ended.size() > episodes_taken_);
  }
  // Each returns what is new: (failures, warnings), and tuples that describe ended episodes.
  py::tuple take_errors();
  py::list take_episodes();

  [[nodiscard]] Exchange& exchange() { return exchange_; }
  [[nodiscard]] Batch& batch() { return batch_; }

  bool watches_episodes = false;

 protected:
  // Other threads run while the GIL is released, and so may any Python code that we call.
  class Guard {
   public:
    explicit Guard(Driver& driver, TimeSplit::Phase phase = TimeSplit::Phase::kOwn);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    Guard(Guard&&) = delete;
    Guard& operator=(Guard&&) = delete;
    ~Guard();

    TimeSplit::Phase next_phase = TimeSplit::Phase::kUser;

   private:
    Driver* driver_;
  };

  // Actions for some rows, as a plain array or a list.
  class ActionRows {
   public:
    ActionRows(py::handle actions, Codec& codec);
    void write(Writer& request, std::size_t position) const;
    // A list has an entry for each block.
    void write_block(Writer& request, std::size_t env_id, const Batch& batch) const;

   private:
    void write_any(Writer& request, std::size_t position) const;

    py::handle actions_;
    Codec* codec_;
    py::object dense_;
    std::size_t row_bytes_ = 0;
    bool are_discrete_ = false;
  };

  // The env's first row is at `position` among the actions.
  void write_step(Writer& request, std::size_t env_id, const ActionRows& actions,
                  std::size_t position) const;
  void write_command(Writer& request, std::size_t env_id, py::handle command) const;
  [[nodiscard]] py::object assembled(const py::list& leaves) const;
  // Returns whether the round is over.
  bool await_round(double seconds);
  [[nodiscard]] bool round_lost_a_shard();
  [[nodiscard]] bool call_is_open() const { return call_is_open_; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  // Whether a new round would overwrite replies that the batch has yet to absorb.
  [[nodiscard]] virtual bool has_unread_replies() const { return false; }
  // Frees the shards and the memory, once closed and out of use.
  virtual void release();
  // Drops what the codec has held since `number`, once a call's results have been decoded.
  virtual void drop_held_by_call(std::size_t number) { codec_->drop_held(number); }

  Batch batch_;
  Exchange exchange_;
  std::vector<std::size_t> shard_of_;
  std::shared_ptr<Codec> codec_;
  std::shared_ptr<Observations> observations_;
  InfoColumns info_columns_;
  std::size_t episodes_taken_ = 0;

 private:
  py::object assemble_;
  std::optional<std::vector<npy_intp>> action_shape_;
  bool call_is_open_ = false;
  std::vector<std::size_t> called_shards_;
  std::size_t held_before_call_ = 0;
  bool is_in_use_ = false;
  bool is_closed_ = false;
};

// The rewards of all rows: shape (rows,), or (rows, width) for vectors.
py::object reward_array(const Rewards& rewards, int type);

}  // namespace fastenv
