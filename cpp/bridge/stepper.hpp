// The one stepping loop: it carries out a request on a shard's Python envs.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "bridge/codec.hpp"
#include "bridge/observations.hpp"
#include "bridge/python.hpp"
#include "core/protocol.hpp"
#include "core/wire.hpp"

namespace fastenv {

// Well-formed results are handled here. Whatever needs judgement or words (odd results, casts,
// errors, calls) goes to `host`, a fastenv.shards.host.Host.
class Stepper {
 public:
  Stepper(py::object host, std::shared_ptr<Codec> codec, std::uint32_t first_env,
          std::uint32_t env_count);

  // A transform that is None is not applied. An env that is None frees its seat.
  void seat(std::uint32_t env_id, py::object env, py::object transform_obs,
            py::object transform_reward);
  void attach(std::shared_ptr<Observations> observations);

  // The leaves of the observation that the env last showed.
  py::list last_leaves(std::uint32_t env_id);

  void report_progress_to(std::atomic<Progress>* progress);

  // An env's exception becomes part of the reply, and the other envs still take their turn, so
  // that what happens to one env never depends on which others share its shard.
  // The reply is valid until the next request.
  Bytes serve(Bytes request);

  [[nodiscard]] std::uint32_t steps_in_last_request() const { return steps_in_last_request_; }

 private:
  struct Seat {
    py::object env = py::none();
    py::object transform_obs = py::none();
    py::object transform_reward = py::none();
    Codec::Frozen last_objects{};
  };

  struct Turn {
    std::uint32_t env_id;
    std::uint16_t flags = 0;
    // What survives if the env raises later in its turn.
    std::uint16_t kept_flags = 0;
    std::size_t kept_size = 0;
  };

  struct Outcome {
    py::object observation;
    py::handle info;
    bool terminated;
    bool truncated;
  };

  Seat& seat_of(std::uint32_t env_id);
  void announce(std::uint32_t env_id, Activity activity);

  template <typename Work>
  void take_turn(std::uint32_t env_id, const Work& work);
  template <typename Write>
  void field(Turn& turn, std::uint16_t bit, const Write& write);
  void fail(Turn& turn, py::handle error);

  void advance(Reader& request);
  void obey(Turn& turn, Order order, unsigned modifiers, const py::object& value);
  void step(Turn& turn, Seat& seat, unsigned modifiers, py::handle action);
  void conclude(Turn& turn, Seat& seat, unsigned modifiers, const Outcome& outcome);
  void reset(Turn& turn, Seat& seat, py::handle keywords);
  void show(Turn& turn, Seat& seat, py::handle observation);
  void show_again(Turn& turn, Seat& seat);
  [[nodiscard]] const Observations& observations() const;
  void write_reward(std::uint32_t env_id, py::handle reward);
  void write_info(Turn& turn, std::uint16_t bit, py::handle info);

  void call(Reader& request);

  py::object host_;
  py::list notices_;
  py::object step_name_ = interned("step");
  py::object reset_name_ = interned("reset");
  std::shared_ptr<Codec> codec_;
  std::shared_ptr<Observations> observations_;
  std::uint32_t first_env_;
  std::vector<Seat> seats_;
  std::uint32_t slot_ = 0;
  std::uint32_t steps_in_last_request_ = 0;
  Writer reply_;
  Progress now_;
  std::atomic<Progress>* progress_ = nullptr;
};

}  // namespace fastenv
