// InvertedPendulum and InvertedDoublePendulum: rewarded for each step that the pole stays up.

#include <cmath>

#include "fusion/mujoco/task.hpp"

namespace fastenv::fusion::mujoco {
namespace {

class Pendulum final : public Task {
 public:
  using Task::Task;

 protected:
  void prepare() override { require_coordinates(2); }

  void observe() override {
    append(simulation().qpos);
    append(simulation().qvel);
  }

  [[nodiscard]] Noise noise() const override {
    return {.scale = is_v5() ? attributes().real("_reset_noise_scale"_name) : 0.01,
            .has_normal_velocity = false};
  }

  py::object play(py::handle action) override {
    advance(action);
    const Values qpos = simulation().qpos;
    const bool has_fallen =
        !are_finite(qpos) || !are_finite(simulation().qvel) || std::abs(qpos[1]) > 0.2;
    if (!is_v5()) {
      return result(python_float(1), has_fallen, py::dict());
    }
    const Number reward = python_int(has_fallen ? 0 : 1);
    return result(reward, has_fallen, info({{"reward_survive"_name, reward}}));
  }
};

class DoublePendulum final : public Task {
 public:
  using Task::Task;

 protected:
  void prepare() override {
    require_coordinates(3);
    if (simulation().site_xpos.empty()) {
      throw Declined("its model has no site for the tip");
    }
  }

  void observe() override {
    constexpr Range kBounds{.low = -10, .high = 10};
    const Simulation& physics = simulation();
    append(physics.qpos.first(1));
    apply("sin"_name, append(physics.qpos.subspan(1)));
    apply("cos"_name, append(physics.qpos.subspan(1)));
    clip(append(physics.qvel), kBounds);
    clip(append(is_v5() ? physics.qfrc_constraint.first(1) : physics.qfrc_constraint), kBounds);
  }

  [[nodiscard]] Noise noise() const override {
    return {.scale = is_v5() ? attributes().real("_reset_noise_scale"_name) : 0.1,
            .has_normal_velocity = true};
  }

  py::object play(py::handle action) override {
    const Number healthy_reward =
        is_v5() ? attributes().number("_healthy_reward"_name) : python_int(10);
    advance(action);

    const Values tip = simulation().site_xpos;
    const Values qvel = simulation().qvel;
    const bool has_fallen = tip[2] <= 1;
    const Number distance = (python_float(0.01) * squared(numpy_float(tip[0]))) +
                            squared(numpy_float(tip[2]) - python_int(2));
    const Number spin = (python_float(1e-3) * squared(numpy_float(qvel[1]))) +
                        (python_float(5e-3) * squared(numpy_float(qvel[2])));
    if (!is_v5()) {
      return result(healthy_reward - distance - spin, has_fallen, py::dict());
    }
    const Number survival = healthy_reward * python_int(has_fallen ? 0 : 1);
    return result(survival - distance - spin, has_fallen,
                  info({{"reward_survive"_name, survival},
                        {"distance_penalty"_name, -distance},
                        {"velocity_penalty"_name, -spin}}));
  }
};

}  // namespace

std::unique_ptr<Task> make_pendulum(const std::string& name, const TaskConfig& config) {
  if (name == "InvertedPendulum") {
    return std::make_unique<Pendulum>(config);
  }
  return name == "InvertedDoublePendulum" ? std::make_unique<DoublePendulum>(config) : nullptr;
}

}  // namespace fastenv::fusion::mujoco
