// Reacher and Pusher: charged for the distance to a goal. Their episodes never end early, and their
// resets, which place the goal, stay in Python.

#include <array>

#include "fusion/mujoco/task.hpp"

namespace fastenv::fusion::mujoco {
namespace {

std::array<double, 3> offset(Values position, Values origin) {
  std::array<double, 3> difference{};
  subtract(position, origin, difference);
  return difference;
}

class Arm : public Task {
 public:
  using Task::Task;

 protected:
  [[nodiscard]] Noise noise() const override { throw Declined("its reset is not compiled"); }
};

class Reacher final : public Arm {
 public:
  using Arm::Arm;

 protected:
  void prepare() override {
    require_coordinates(2);
    fingertip_ = simulation().body_position("fingertip"_name);
    target_ = simulation().body_position("target"_name);
  }

  void observe() override {
    const Simulation& physics = simulation();
    apply("cos"_name, append(physics.qpos.first(2)));
    apply("sin"_name, append(physics.qpos.first(2)));
    append(physics.qpos.subspan(2));
    append(physics.qvel.first(2));
    const std::array<double, 3> gap = offset(fingertip_, target_);
    append(Values(gap).first(is_v5() ? 2 : 3));
  }

  py::object play(py::handle action) override {
    if (!is_v5()) {  // It scores the state before the step.
      const Number distance = -norm(offset(fingertip_, target_));
      const Number control = -sum_of_squares(action);
      advance(action);
      return scored(distance, control);
    }
    const Number distance_weight = attributes().number("_reward_dist_weight"_name);
    const Number control_weight = attributes().number("_reward_control_weight"_name);
    advance(action);
    const Number distance = -norm(offset(fingertip_, target_)) * distance_weight;
    return scored(distance, -sum_of_squares(action) * control_weight);
  }

 private:
  py::object scored(const Number& distance, const Number& control) {
    return result(distance + control, false,
                  info({{"reward_dist"_name, distance}, {"reward_ctrl"_name, control}}));
  }

  Values fingertip_;
  Values target_;
};

// v5 only: v4 refuses to run on MuJoCo 3 and later.
class Pusher final : public Arm {
 public:
  using Arm::Arm;

 protected:
  void prepare() override {
    require_coordinates(kArmJoints);
    hand_ = simulation().body_position("tips_arm"_name);
    object_ = simulation().body_position("object"_name);
    goal_ = simulation().body_position("goal"_name);
  }

  void observe() override {
    append(simulation().qpos.first(kArmJoints));
    append(simulation().qvel.first(kArmJoints));
    append(hand_);
    append(object_);
    append(goal_);
  }

  py::object play(py::handle action) override {
    const Number near_weight = attributes().number("_reward_near_weight"_name);
    const Number distance_weight = attributes().number("_reward_dist_weight"_name);
    const Number control_weight = attributes().number("_reward_control_weight"_name);
    advance(action);
    const Number near = -norm(offset(object_, hand_)) * near_weight;
    const Number distance = -norm(offset(object_, goal_)) * distance_weight;
    const Number control = -sum_of_squares(action) * control_weight;
    return result(distance + control + near, false,
                  info({{"reward_dist"_name, distance},
                        {"reward_ctrl"_name, control},
                        {"reward_near"_name, near}}));
  }

 private:
  static constexpr std::size_t kArmJoints = 7;

  Values hand_;
  Values object_;
  Values goal_;
};

}  // namespace

std::unique_ptr<Task> make_arm(const std::string& name, const TaskConfig& config) {
  if (name == "Reacher") {
    return std::make_unique<Reacher>(config);
  }
  return name == "Pusher" ? std::make_unique<Pusher>(config) : nullptr;
}

}  // namespace fastenv::fusion::mujoco
