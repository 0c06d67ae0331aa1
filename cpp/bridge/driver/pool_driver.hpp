// The driver of a Pool, whose envs each go at their own pace.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch/roster.hpp"
#include "bridge/driver/driver.hpp"

namespace fastenv {

// A row keeps its env's last result until that env's next command. Calls queue behind the steps
// that their shards already have.
class PoolDriver final : public Driver {
 public:
  PoolDriver(std::size_t envs, Rules rules, std::size_t max_busy, std::shared_ptr<Codec> codec,
             py::object merge_infos);

  // Steps envs if all is plain: an int64 array of distinct envs that can, and an array of actions.
  bool try_send(py::handle actions, py::handle env_ids);
  // Steps distinct idle envs. `actions`, an array or a list, has the rows of each in turn.
  // `commands` maps an env to a (Command, value) pair that replaces its step.
  void send(py::handle actions, const std::vector<std::int64_t>& env_ids, const py::dict& commands);
  // For idle envs, or for held ones, whose rows the command then completes.
  void send_commands(const py::dict& commands);
  // Gives up these envs' results. One that is busy will be held when it arrives.
  void discard(const std::vector<std::uint32_t>& env_ids);

  // Waits up to `seconds` for `rows` to be ready. Returns whether the engine has to attend to
  // anything: too few rows, held envs, errors, ended episodes that it watches, or deadlines.
  bool wait_for(std::size_t rows, double seconds);
  std::vector<int> descriptors_to_await() override;

  [[nodiscard]] py::object states() const;
  [[nodiscard]] std::vector<std::uint32_t> held_envs() const;
  [[nodiscard]] std::size_t ready_rows() const { return roster_.rows_in(State::kReady); }
  // Those that are ready or will be.
  [[nodiscard]] std::size_t coming_rows() const;
  // The first ready envs that own at least `rows` between them.
  [[nodiscard]] std::vector<std::uint32_t> first_ready(std::size_t rows) const;
  // The row numbers of ready envs, and a copy of their observations' leaves.
  py::tuple leaves_of(const std::vector<std::uint32_t>& env_ids);
  // Hands out first_ready(rows), as (rows, observations, rewards, terminated, truncated, infos).
  // With `info_dicts`, for disabled autoreset, infos is a list of each row's own dict.
  py::tuple take(std::size_t rows, bool info_dicts);
  // Counts the calls of take() that succeeded.
  [[nodiscard]] std::uint64_t takes() const { return takes_; }
  // Undoes the last take(), whose result Ctrl-C has lost.
  void put_back();

 protected:
  void drop_held_by_call(std::size_t /*number*/) override { drop_spent_objects(); }

 private:
  using State = Roster::State;

  struct EnvRequest {
    std::size_t shard = 0;
    std::uint64_t generation = 0;
    std::size_t first_held = 0;  // In the codec.
    bool is_unwanted = false;
    std::vector<Writer> replies;  // What the env's rows point into.
    std::size_t replies_used = 0;
  };
  struct ShardRequest {
    Writer request;
    std::vector<std::uint32_t> envs;
  };
  struct Arrival {
    std::uint32_t env_id;
    double seconds;
    Bytes records;
  };

  [[nodiscard]] bool are_distinct_and_idle(std::span<const std::int64_t> env_ids);
  void write_steps(py::handle actions, std::span<const std::int64_t> env_ids, PyObject* commands);
  void clear_outgoing();
  Writer& outgoing_for(std::size_t env_id);
  void post_outgoing();
  void absorb_arrivals();
  void absorb(const Arrival& arrival);
  void move(std::uint32_t env_id, State state);
  [[nodiscard]] bool needs_attention() const;
  [[nodiscard]] std::vector<std::int64_t> rows_of(std::span<const std::uint32_t> env_ids) const;
  void drop_spent_objects();

  Roster roster_;
  std::vector<EnvRequest> requests_;
  std::vector<ShardRequest> outgoing_;  // By shard.
  std::size_t held_before_outgoing_ = 0;
  std::vector<Arrival> arrivals_;
  std::vector<std::uint64_t> named_in_;  // The check that last saw each env.
  std::vector<std::uint32_t> last_taken_;
  std::uint64_t takes_ = 0;
  std::uint64_t checks_ = 0;
  std::uint64_t cuts_seen_ = 0;
  double next_loss_check_ = 0;
};

}  // namespace fastenv
