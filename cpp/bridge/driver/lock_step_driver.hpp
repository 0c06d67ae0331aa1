// The driver of a batch whose envs all step together.
#pragma once

#include <cstdint>
#include <memory>

#include "bridge/driver/driver.hpp"
#include "kernels/bulk_stepper.hpp"

namespace fastenv {

// A batch is opened by a step or a reset, may take more rounds (amendments and calls), and ends
// when it is collected or dropped. `commands` maps an env to a (Command, value) pair.
class LockStepDriver final : public Driver {
 public:
  using Driver::Driver;

  // Has a native kernel take the steps. Resets and calls still go to the shard as requests.
  void step_in_bulk(std::shared_ptr<envs::BulkStepper> stepper) { bulk_ = std::move(stepper); }

  // Starts a step if nothing is pending and fits_actions() holds.
  // `waits_next` says that `wait` follows at once, which saves a read of the clock.
  bool try_step(py::handle actions, bool waits_next);
  // `actions` is such an array, or a list by row or by block. A command replaces an env's step.
  void step(py::handle actions, const py::dict& commands);
  // Envs with no command keep their observation.
  void reset(const py::dict& commands);
  // Starts another round of the open batch.
  void amend(const py::dict& commands);
  // Also absorbs the replies. Errors, and ended episodes that are watched, need attention.
  bool wait(double seconds) override;
  // Forgets the open call or, if there is none, the open batch.
  void drop() override;

  [[nodiscard]] Pending pending() const override {
    return call_is_open() ? Pending::kCall : open_batch_;
  }
  [[nodiscard]] Pending open_batch() const { return open_batch_; }

  py::list copy_leaves();
  // A copy of each block's own infos, which the two below leave out. Empty if none has any.
  py::list block_infos();
  // Each ends the batch, and returns what that API's step or reset does.
  py::tuple collect_gymnasium();
  py::object collect_sb3(const py::object& reset_infos);

 protected:
  [[nodiscard]] bool has_unread_replies() const override { return replies_are_due_; }
  void release() override;

 private:
  void begin_advance();
  Writer& request_for(std::size_t env_id);
  void write_commands(py::handle commands);
  void start_step(py::handle actions, PyObject* commands, TimeSplit::Phase next);
  void start_bulk_step(py::handle actions, PyObject* commands);
  void open(Pending kind);
  void expect_collectable() const;
  py::list load_leaves(std::uint32_t slot);

  std::shared_ptr<envs::BulkStepper> bulk_;
  InfoRows info_rows_;
  std::uint32_t slot_ = 0;
  Pending open_batch_ = Pending::kNothing;
  bool replies_are_due_ = false;
};

}  // namespace fastenv
