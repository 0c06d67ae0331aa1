// HalfCheetah, Swimmer, Hopper, Walker2d and Ant: rewarded for speed along x, less a control cost.

#include <algorithm>
#include <vector>

#include "fusion/mujoco/task.hpp"

namespace fastenv::fusion::mujoco {
namespace {

class Locomotion : public Task {
 public:
  using Task::Task;

 protected:
  // The first `count` coordinates say where it is, and may be left out of the observation.
  void read_hidden_coordinates(std::size_t count) {
    require_coordinates(3);
    hidden_ = attributes().flag("_exclude_current_positions_from_observation"_name) ? count : 0;
  }

  // Returns the velocities.
  std::span<double> observe_joints() {
    append(simulation().qpos.subspan(hidden_));
    return append(simulation().qvel);
  }

  [[nodiscard]] double noise_scale() const { return attributes().real("_reset_noise_scale"_name); }
  [[nodiscard]] Number coordinate(std::size_t index) const {
    return numpy_float(simulation().qpos[index]);
  }

  [[nodiscard]] py::object place_in_plane() const {
    return info({{"x_position"_name, coordinate(0)},
                 {"y_position"_name, coordinate(1)},
                 {"distance_from_origin"_name, norm(simulation().qpos.first(2))}});
  }

 private:
  std::size_t hidden_ = 0;
};

class HalfCheetah final : public Locomotion {
 public:
  using Locomotion::Locomotion;

 protected:
  void prepare() override { read_hidden_coordinates(1); }
  void observe() override { observe_joints(); }
  [[nodiscard]] Noise noise() const override {
    return {.scale = noise_scale(), .has_normal_velocity = true};
  }

  [[nodiscard]] py::object reset_info() const override {
    return is_v5() ? info({{"x_position"_name, coordinate(0)}}) : py::dict();
  }

  py::object play(py::handle action) override {
    const Number forward_weight = attributes().number("_forward_reward_weight"_name);
    const Number control_weight = attributes().number("_ctrl_cost_weight"_name);
    const Number before = coordinate(0);
    advance(action);
    const Number x = coordinate(0);
    const Number speed = (x - before) / python_float(seconds());
    const Number forward = forward_weight * speed;
    const Number control = control_weight * sum_of_squares(action);
    return result(forward - control, false,
                  info({{"x_position"_name, x},
                        {"x_velocity"_name, speed},
                        {is_v5() ? "reward_forward"_name : "reward_run"_name, forward},
                        {"reward_ctrl"_name, -control}}));
  }
};

class Swimmer final : public Locomotion {
 public:
  using Locomotion::Locomotion;

 protected:
  void prepare() override { read_hidden_coordinates(2); }
  void observe() override { observe_joints(); }
  [[nodiscard]] Noise noise() const override {
    return {.scale = noise_scale(), .has_normal_velocity = false};
  }

  [[nodiscard]] py::object reset_info() const override {
    return is_v5() ? place_in_plane() : py::dict();
  }

  py::object play(py::handle action) override {
    const Number forward_weight = attributes().number("_forward_reward_weight"_name);
    const Number control_weight = attributes().number("_ctrl_cost_weight"_name);
    const Values qpos = simulation().qpos;
    const Point before{qpos[0], qpos[1]};
    advance(action);
    const Point velocity = velocity_between(before, {qpos[0], qpos[1]}, seconds());
    const Number speed = numpy_float(velocity[0]);
    const Number forward = forward_weight * speed;
    const Number control = control_weight * sum_of_squares(action);
    const Entry x{"x_position"_name, coordinate(0)};
    const Entry y{"y_position"_name, coordinate(1)};
    const Entry distance{"distance_from_origin"_name, norm(qpos.first(2))};
    const Entry x_velocity{"x_velocity"_name, speed};
    const Entry y_velocity{"y_velocity"_name, numpy_float(velocity[1])};
    const Entry cost{"reward_ctrl"_name, -control};
    return result(
        forward - control, false,
        is_v5()
            ? info({x, y, distance, x_velocity, y_velocity, {"reward_forward"_name, forward}, cost})
            : info({{"reward_fwd"_name, forward},
                    cost,
                    x,
                    y,
                    distance,
                    x_velocity,
                    y_velocity,
                    {"forward_reward"_name, forward}}));
  }
};

// Hopper and Walker2d. They are healthy while their height and angle are in range, and Hopper
// also bounds the rest of its state.
class Upright final : public Locomotion {
 public:
  Upright(const TaskConfig& config, bool is_hopper) : Locomotion(config), is_hopper_(is_hopper) {}

 protected:
  void prepare() override {
    read_hidden_coordinates(1);
    if (is_v5()) {
      start_ = attributes().vector("init_qpos"_name, simulation().qpos.size());
    }
  }

  void observe() override { clip(observe_joints(), {.low = -10, .high = 10}); }
  [[nodiscard]] Noise noise() const override {
    return {.scale = noise_scale(), .has_normal_velocity = false};
  }

  [[nodiscard]] py::object reset_info() const override {
    return is_v5() ? info({{"x_position"_name, coordinate(0)}, rise()}) : py::dict();
  }

  py::object play(py::handle action) override {
    const Number forward_weight = attributes().number("_forward_reward_weight"_name);
    const Number control_weight = attributes().number("_ctrl_cost_weight"_name);
    const Number healthy_reward = attributes().number("_healthy_reward"_name);
    const bool ends_when_unhealthy = attributes().flag("_terminate_when_unhealthy"_name);
    const Range heights = attributes().range("_healthy_z_range"_name);
    const Range angles = attributes().range("_healthy_angle_range"_name);
    const Range states = is_hopper_ ? attributes().range("_healthy_state_range"_name) : Range{};
    const Number before = coordinate(0);
    advance(action);

    const Values qpos = simulation().qpos;
    const auto is_bounded = [&](double value) { return states.surrounds(value); };
    const bool is_healthy = heights.surrounds(qpos[1]) && angles.surrounds(qpos[2]) &&
                            (!is_hopper_ || (std::ranges::all_of(qpos.subspan(2), is_bounded) &&
                                             std::ranges::all_of(simulation().qvel, is_bounded)));
    const Number speed = (coordinate(0) - before) / python_float(seconds());
    const Number forward = forward_weight * speed;
    const Number survival = survival_reward(is_healthy, ends_when_unhealthy, healthy_reward);
    const Number control = control_weight * sum_of_squares(action);
    const Entry x{"x_position"_name, coordinate(0)};
    const Entry x_velocity{"x_velocity"_name, speed};
    return result(forward + survival - control, !is_healthy && ends_when_unhealthy,
                  is_v5() ? info({x,
                                  rise(),
                                  x_velocity,
                                  {"reward_forward"_name, forward},
                                  {"reward_ctrl"_name, -control},
                                  {"reward_survive"_name, survival}})
                          : info({x, x_velocity}));
  }

 private:
  [[nodiscard]] Entry rise() const {
    const double start_height = reinterpret_cast<const double*>(data_of(start_))[1];
    return {"z_distance_from_origin"_name, coordinate(1) - numpy_float(start_height)};
  }

  [[nodiscard]] Number survival_reward(bool is_healthy, bool ends_when_unhealthy,
                                       const Number& reward) const {
    if (!is_v5()) {
      return python_float(is_healthy || ends_when_unhealthy ? 1 : 0) * reward;
    }
    return is_hopper_ ? Number{py::bool_(is_healthy)} * reward
                      : times_numpy_bool(is_healthy, reward);
  }

  bool is_hopper_;
  py::object start_;  // Read after the physics, since it may be a view of `qpos`.
};

class Ant final : public Locomotion {
 public:
  using Locomotion::Locomotion;

 protected:
  void prepare() override {
    read_hidden_coordinates(2);
    sees_forces_ = attributes().flag(is_v5() ? "_include_cfrc_ext_in_observation"_name
                                             : "_use_contact_forces"_name);
    force_range_ = attributes().range("_contact_force_range"_name);
  }

  void observe() override {
    observe_joints();
    if (sees_forces_) {
      // v5 leaves out the world body.
      clip(append(simulation().cfrc_ext.subspan(is_v5() ? 6 : 0)), force_range_);
    }
  }

  [[nodiscard]] Noise noise() const override {
    return {.scale = noise_scale(), .has_normal_velocity = true};
  }

  [[nodiscard]] py::object reset_info() const override {
    return is_v5() ? place_in_plane() : py::dict();
  }

  py::object play(py::handle action) override {
    const Number forward_weight =
        is_v5() ? attributes().number("_forward_reward_weight"_name) : Number{};
    const Number control_weight = attributes().number("_ctrl_cost_weight"_name);
    const Number contact_weight = attributes().number("_contact_cost_weight"_name);
    const Number healthy_reward = attributes().number("_healthy_reward"_name);
    const bool ends_when_unhealthy = attributes().flag("_terminate_when_unhealthy"_name);
    const Range heights = attributes().range("_healthy_z_range"_name);
    const Values torso = is_v5() ? simulation().body_position(attributes().any("_main_body"_name))
                                 : simulation().body_position("torso"_name);
    const Point before{torso[0], torso[1]};
    advance(action);

    const Values qpos = simulation().qpos;
    const bool is_healthy = are_finite(qpos) && are_finite(simulation().qvel) &&
                            heights.low <= qpos[2] && qpos[2] <= heights.high;
    const bool terminated = !is_healthy && ends_when_unhealthy;
    const Point velocity = velocity_between(before, {torso[0], torso[1]}, seconds());
    const Number speed = numpy_float(velocity[0]);
    const Number control = control_weight * sum_of_squares(action);
    const Values place = is_v5() ? qpos : torso;
    const Entry x{"x_position"_name, numpy_float(place[0])};
    const Entry y{"y_position"_name, numpy_float(place[1])};
    const Entry distance{"distance_from_origin"_name, norm(place.first(2))};
    const Entry x_velocity{"x_velocity"_name, speed};
    const Entry y_velocity{"y_velocity"_name, numpy_float(velocity[1])};
    if (is_v5()) {
      const Number forward = speed * forward_weight;
      const Number survival = times_numpy_bool(is_healthy, healthy_reward);
      const Number contact = contact_weight * squared_forces();
      return result(forward + survival - (control + contact), terminated,
                    info({x,
                          y,
                          distance,
                          x_velocity,
                          y_velocity,
                          {"reward_forward"_name, forward},
                          {"reward_ctrl"_name, -control},
                          {"reward_contact"_name, -contact},
                          {"reward_survive"_name, survival}}));
    }
    const Number survival =
        python_float(is_healthy || ends_when_unhealthy ? 1 : 0) * healthy_reward;
    // With contact forces, v4 reports their cost as "reward_ctrl".
    const Number reported = sees_forces_ ? contact_weight * squared_forces() : control;
    return result(speed + survival - (sees_forces_ ? control + reported : control), terminated,
                  info({{"reward_forward"_name, speed},
                        {"reward_ctrl"_name, -reported},
                        {"reward_survive"_name, survival},
                        x,
                        y,
                        distance,
                        x_velocity,
                        y_velocity,
                        {"forward_reward"_name, speed}}));
  }

 private:
  Number squared_forces() {
    forces_.assign(simulation().cfrc_ext.begin(), simulation().cfrc_ext.end());
    clip(forces_, force_range_);
    return sum_of_squares(forces_);
  }

  bool sees_forces_ = false;
  Range force_range_{};
  std::vector<double> forces_;
};

}  // namespace

std::unique_ptr<Task> make_walker(const std::string& name, const TaskConfig& config) {
  if (name == "HalfCheetah") {
    return std::make_unique<HalfCheetah>(config);
  }
  if (name == "Swimmer") {
    return std::make_unique<Swimmer>(config);
  }
  if (name == "Hopper" || name == "Walker2d") {
    return std::make_unique<Upright>(config, name == "Hopper");
  }
  return name == "Ant" ? std::make_unique<Ant>(config) : nullptr;
}

}  // namespace fastenv::fusion::mujoco
