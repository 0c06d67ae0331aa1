// The caller's hot path: it writes requests, waits, and turns replies into what the faces return.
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
#include "kernels/bulk_stepper.hpp"

namespace fastenv {

class BusyError : public std::runtime_error {
 public:
  BusyError()
      : std::runtime_error(
            "the batch is in the middle of another call; use it from one thread at a time") {}
};

enum class Pending : std::uint8_t { kNothing, kStep, kReset, kCall };

// Policy is the engine's, in Python. What is pending is kept here, where it changes together with
// the sending or the collecting, so that no Ctrl-C can come between the two.
//
// A batch is opened by a step or a reset, may take more rounds (amendments and calls), and ends
// when it is collected or dropped. Use by a second thread is refused, except for close().
class Driver {
 public:
  Driver(std::size_t rows, Rules rules, std::size_t max_busy, std::shared_ptr<Codec> codec,
         py::object merge_infos);

  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  Driver(Driver&&) = delete;
  Driver& operator=(Driver&&) = delete;
  virtual ~Driver() = default;

  void connect(std::size_t lane, std::shared_ptr<Shard> shard);
  void disconnect(std::size_t lane);
  void assign(std::size_t env_id, std::size_t lane);
  // As Batch::seat_games. It must precede attach().
  void seat_games(std::vector<std::uint32_t> first_rows);
  // `assemble` makes an observation of its leaves; None if there is one leaf and it is the whole.
  // `action_shape` is that of one action, if actions are plain arrays.
  void attach(std::shared_ptr<Observations> observations, py::object assemble,
              std::optional<std::vector<npy_intp>> action_shape);
  // Has a native kernel take the steps. Resets and calls still go to the shard as requests.
  void step_in_bulk(std::shared_ptr<envs::BulkStepper> stepper) { bulk_ = std::move(stepper); }
  void close();

  // Whether this is a plain array of the right shape.
  [[nodiscard]] bool fits_actions(py::handle actions, std::size_t rows) const;
  [[nodiscard]] bool is_action_array(py::handle actions) const {
    return fits_actions(actions, batch_.rows());
  }
  // Starts a step if nothing is pending and `actions` is such an array.
  bool try_step(py::handle actions);
  // `actions` is such an array, or a list. `orders` maps an env to an (Command, value) pair that
  // replaces its step.
  void step(py::handle actions, const py::dict& orders);
  // Envs with no order keep their observation.
  void reset(const py::dict& orders);
  void amend(const py::dict& orders);
  // `arguments` is a tuple for all, or a list with a tuple for each. `lanes` is None, or says
  // where to find each env in place of its assignment.
  void call(const py::str& method, const py::object& env_ids, const py::object& arguments,
            const py::object& lanes);
  // A call to one env that nothing waits for, at any time. Its result and its errors are dropped.
  void post(const py::str& method, std::uint32_t env_id, const py::tuple& arguments,
            std::size_t lane);

  // Waits up to `seconds`, or until a signal. Returns whether the engine has to attend to
  // anything: shards still busy or lost, troubles, or ended episodes that it watches.
  bool wait(double seconds);

  // As the Exchange's.
  virtual std::vector<int> descriptors_to_await();

  [[nodiscard]] bool is_busy() const { return !exchange_.round_is_over(); }
  [[nodiscard]] Pending pending() const { return call_is_open_ ? Pending::kCall : open_batch_; }
  [[nodiscard]] Pending open_batch() const { return open_batch_; }
  [[nodiscard]] py::list busy_lanes();
  [[nodiscard]] py::list lost_lanes();

  [[nodiscard]] bool has_events() const {
    return !batch_.troubles.empty() || (watches_episodes && batch_.ended.size() > episodes_taken_);
  }
  // Each returns what is new: (failures, notices), and tuples that describe ended episodes.
  py::tuple take_errors();
  py::list take_episodes();

  py::list copy_leaves();
  py::tuple collect_gymnasium();
  py::object collect_sb3(const py::object& reset_infos);
  // Returns (results, failures, notices). A call that failed or was lost has the result None.
  py::tuple collect_call();
  // Forgets the open call or, if there is none, the open batch.
  void drop();

  [[nodiscard]] Batch& batch() { return batch_; }

  bool watches_episodes = false;

 protected:
  // Other threads run while the GIL is released, and so may any Python code that we call.
  class Guard {
   public:
    explicit Guard(Driver& driver);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    Guard(Guard&&) = delete;
    Guard& operator=(Guard&&) = delete;
    ~Guard();

   private:
    Driver* driver_;
  };

  // Actions for some rows, as a plain array or a list.
  class ActionRows {
   public:
    ActionRows(py::handle actions, Codec& codec);
    void write(Writer& request, std::size_t position) const;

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
  void write_order(Writer& request, std::size_t env_id, py::handle order) const;
  [[nodiscard]] py::object assembled(const py::list& leaves) const;
  // Drops what the codec has held since `number`, once a call's results have been decoded.
  virtual void drop_held_by_call(std::size_t number) { codec_->drop_held(number); }

  Batch batch_;
  Exchange exchange_;
  std::vector<std::size_t> lanes_;  // Of each env.
  std::shared_ptr<Codec> codec_;
  std::shared_ptr<Observations> observations_;
  InfoColumns info_columns_;
  std::size_t episodes_taken_ = 0;

 private:
  void begin_advance();
  Writer& request_for(std::size_t env_id);
  void write_orders(py::handle orders);
  void start_step(py::handle actions, PyObject* orders);
  void start_bulk_step(py::handle actions, PyObject* orders);
  void open(Pending kind);
  void expect_collectable() const;
  py::list load_leaves(std::uint32_t slot);
  void release();

  std::shared_ptr<envs::BulkStepper> bulk_;
  py::object assemble_;
  std::optional<std::vector<npy_intp>> action_shape_;
  InfoRows info_rows_;

  std::uint32_t slot_ = 0;
  Pending open_batch_ = Pending::kNothing;
  bool replies_are_due_ = false;  // To be absorbed into the batch.
  bool call_is_open_ = false;
  std::vector<std::size_t> called_lanes_;
  std::size_t held_before_call_ = 0;
  bool is_in_use_ = false;
  bool is_closed_ = false;
};

// The rewards of all rows: shape (rows,), or (rows, width) for vectors.
py::object reward_array(const Rewards& rewards, int type);

}  // namespace fastenv
