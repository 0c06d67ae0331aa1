// The one stepping loop: it carries out a request on a shard's Python envs.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "bridge/codec/codec.hpp"
#include "bridge/observations.hpp"
#include "bridge/python.hpp"
#include "bridge/worker/turn.hpp"
#include "ipc/protocol.hpp"
#include "ipc/wire.hpp"

namespace fastenv {

// Well-formed results are handled here. Whatever needs judgement or words (odd results, casts,
// errors, calls) goes to `runner`, a fastenv._worker.runner.EnvRunner.
class Stepper {
 public:
  Stepper(py::object runner, std::shared_ptr<Codec> codec, std::uint32_t first_env,
          std::uint32_t env_count);

  // A transform that is None is not applied. An env that is None is removed.
  void set_env(std::uint32_t env_id, py::object env, py::object transform_obs,
               py::object transform_reward);
  // `hook`, unless None, runs at the start of each of the env's turns, calls included.
  void call_before_turns(std::uint32_t env_id, py::object hook);
  void attach(std::shared_ptr<Observations> observations);
  // As Batch::assign_rows. A block is a fastenv._worker.block.Block. A game's `step(actions,
  // is_last)` and `reset` return a list with an entry for each row: five values for a seat that
  // acted, (observation, info) for one that begins an episode, (observation,) for one that is empty
  // as the game begins, and None for one that stays empty.
  void assign_rows(std::vector<std::uint32_t> first_rows, bool are_blocks) {
    first_rows_ = std::move(first_rows);
    has_blocks_ = are_blocks;
  }

  // The leaves of the observation that the env last showed, in one of its rows.
  py::list last_leaves(std::uint32_t env_id, std::uint32_t seat_index);

  void report_progress_to(std::atomic<Progress>* progress);

  // Takes a reply, valid only during the call. Returns whether the rest are still wanted.
  using Send = std::function<bool(Bytes)>;

  // An env's exception becomes part of the reply, and the other envs still take their turn, so
  // that what happens to one env never depends on which others share its shard.
  void serve(Bytes request, const Send& send) { serve(request, reply_, send); }
  // With a buffer of its own, a request can be served while another waits inside an env.
  void serve(Bytes request, Writer& reply, const Send& send);

  // Set by a runner whose envs must be awaited together. It ends the blocking serve().
  bool is_concurrent = false;

 private:
  // One env of the shard.
  struct Member {
    py::object env = py::none();
    py::object transform_obs = py::none();
    py::object transform_reward = py::none();
    std::vector<Codec::Frozen> last_objects;  // Of each row.
  };

  struct Outcome {
    py::object observation;
    py::handle info;
    bool terminated;
    bool truncated;
  };

  Member& member_of(std::uint32_t env_id);
  [[nodiscard]] bool has_games() const { return !first_rows_.empty(); }
  [[nodiscard]] std::uint32_t first_row(std::uint32_t env_id) const {
    return has_games() ? first_rows_.at(env_id) : env_id;
  }
  [[nodiscard]] std::uint32_t rows_of(std::uint32_t env_id) const {
    return first_row(env_id + 1) - first_row(env_id);
  }
  void announce(std::uint32_t env_id, Activity activity);

  template <typename Work>
  void take_turn(Turn& turn, const Work& work);
  void fail(Turn& turn, py::handle error);

  // Returns the seconds that it spent in a reset.
  double advance_one(Reader& request, std::uint32_t slot, Writer& reply);
  void obey(Turn& turn, Command order, unsigned modifiers, const py::object& value);
  void obey_as_game(Turn& turn, Command order, unsigned modifiers, const py::object& value);
  template <typename Write>
  void for_each_row(Turn& turn, py::handle entries, const Write& write);
  bool write_game_step(Turn& turn, Member& member, unsigned modifiers, py::handle entries);
  void write_game_reset(Turn& turn, Member& member, py::handle entries);
  void obey_as_block(Turn& turn, Command order, const py::object& value);
  void write_block_step(Turn& turn, py::handle block, py::object result);
  void write_block_reset(Turn& turn, py::handle result);
  void show_block(Turn& turn, py::handle shown, py::handle reset_mask);
  void reset(Turn& turn, Member& member, py::handle keywords);
  void reset_at_once(Turn& turn, Member& member, unsigned modifiers);

  // Those that return a bool say whether the row's episode ended.
  bool write_step(Turn& turn, Member& member, unsigned modifiers, py::object result);
  void write_abort(Turn& turn, Member& member, unsigned modifiers, py::handle observation,
                   py::handle info);
  bool conclude(Turn& turn, Member& member, unsigned modifiers, const Outcome& outcome);
  void write_reset(Turn& turn, Member& member, py::object result);
  void show(Turn& turn, Member& member, py::handle observation);
  void show_again(Turn& turn, Member& member);
  static Codec::Frozen& last_objects(Member& member, std::uint32_t index);
  [[nodiscard]] const Observations& observations() const;
  void write_reward(Turn& turn, py::handle reward);
  void write_info(Turn& turn, std::uint16_t bit, py::handle info) {
    if (PyDict_GET_SIZE(info.ptr()) != 0) {
      encode_info(turn, bit, info);
    }
  }
  void encode_info(Turn& turn, std::uint16_t bit, py::handle info);

  void call(Reader& request, Writer& reply);

  py::object runner_;
  py::list warnings_;
  py::object step_name_ = interned("step");
  py::object reset_name_ = interned("reset");
  std::shared_ptr<Codec> codec_;
  std::shared_ptr<Observations> observations_;
  std::uint32_t first_env_;
  std::vector<Member> members_;
  std::vector<py::object> turn_hooks_;  // Empty until an env has one.
  std::vector<std::uint32_t> first_rows_;
  bool has_blocks_ = false;
  Writer reply_;
  Progress now_;
  std::atomic<Progress>* progress_ = nullptr;
};

}  // namespace fastenv
