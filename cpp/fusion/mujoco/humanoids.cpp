// Humanoid, which is rewarded for speed along x, and HumanoidStandup, which is for height.

#include <algorithm>

#include "fusion/mujoco/task.hpp"

namespace fastenv::fusion::mujoco {
namespace {

class HumanoidBase : public Task {
 public:
  using Task::Task;

 protected:
  // Of v4's two envs, only Humanoid has any keywords.
  void read_observed_parts(bool has_keywords) {
    require_coordinates(is_v5() ? kRootDegrees : 3);
    const auto is_on = [&](py::handle name) { return !is_v5() || attributes().flag(name); };
    hides_place_ =
        !has_keywords || attributes().flag("_exclude_current_positions_from_observation"_name);
    sees_inertia_ = is_on("_include_cinert_in_observation"_name);
    sees_velocity_ = is_on("_include_cvel_in_observation"_name);
    sees_actuators_ = is_on("_include_qfrc_actuator_in_observation"_name);
    sees_contacts_ = is_on("_include_cfrc_ext_in_observation"_name);
  }

  void observe() override {
    const Simulation& physics = simulation();
    append(physics.qpos.subspan(hides_place_ ? 2 : 0));
    append(physics.qvel);
    // v5 leaves out the rows of the world body and of the free joint, which are always zero.
    const auto append_if = [&](bool is_seen, Values values, std::size_t zeros) {
      if (is_seen) {
        append(values.subspan(is_v5() ? zeros : 0));
      }
    };
    append_if(sees_inertia_, physics.cinert, 10);
    append_if(sees_velocity_, physics.cvel, 6);
    append_if(sees_actuators_, physics.qfrc_actuator, kRootDegrees);
    append_if(sees_contacts_, physics.cfrc_ext, 6);
  }

  [[nodiscard]] Entry x() const { return {"x_position"_name, numpy_float(simulation().qpos[0])}; }
  [[nodiscard]] Entry y() const { return {"y_position"_name, numpy_float(simulation().qpos[1])}; }
  [[nodiscard]] Entry lengths() const {
    return {"tendon_length"_name, tendons("ten_length"_name, simulation().ten_length)};
  }
  [[nodiscard]] Entry velocities() const {
    return {"tendon_velocity"_name, tendons("ten_velocity"_name, simulation().ten_velocity)};
  }

  [[nodiscard]] Number contact_cost(const Number& weight, Range range) const {
    // A float64 scalar, or a longer one, keeps its type whatever the bounds' types are.
    const Number cost = weight * sum_of_squares(simulation().cfrc_ext);
    if (!PyArray_IsScalar(cost.object.ptr(), Double)) {
      return {py::module_::import("numpy").attr("clip")(cost.object, range.low, range.high)};
    }
    double value = PyFloat_AS_DOUBLE(cost.object.ptr());
    clip({&value, 1}, range);
    return numpy_float(value);
  }

 private:
  static constexpr std::size_t kRootDegrees = 6;

  bool hides_place_ = true;
  bool sees_inertia_ = true;
  bool sees_velocity_ = true;
  bool sees_actuators_ = true;
  bool sees_contacts_ = true;
};

class Humanoid final : public HumanoidBase {
 public:
  using HumanoidBase::HumanoidBase;

 protected:
  void prepare() override { read_observed_parts(true); }
  [[nodiscard]] Noise noise() const override {
    return {.scale = attributes().real("_reset_noise_scale"_name), .has_normal_velocity = false};
  }

  [[nodiscard]] py::object reset_info() const override {
    return is_v5() ? info({x(), y(), lengths(), velocities(), distance(simulation().qpos)})
                   : py::dict();
  }

  py::object play(py::handle action) override {
    const Number forward_weight = attributes().number("_forward_reward_weight"_name);
    const Number control_weight = attributes().number("_ctrl_cost_weight"_name);
    const Number healthy_reward = attributes().number("_healthy_reward"_name);
    const bool ends_when_unhealthy = attributes().flag("_terminate_when_unhealthy"_name);
    const Range heights = attributes().range("_healthy_z_range"_name);
    const Number contact_weight =
        is_v5() ? attributes().number("_contact_cost_weight"_name) : Number{};
    const Range contact_range = is_v5() ? attributes().range("_contact_cost_range"_name) : Range{};
    const Point before = centre();
    advance(action);

    const Point after = centre();
    const Point velocity = velocity_between(before, after, seconds());
    const bool is_healthy = heights.surrounds(simulation().qpos[2]);
    const bool terminated = !is_healthy && ends_when_unhealthy;
    const Number speed = numpy_float(velocity[0]);
    const Number forward = forward_weight * speed;
    const Number control = control_weight * sum_of_squares(simulation().ctrl);
    const Entry x_velocity{"x_velocity"_name, speed};
    const Entry y_velocity{"y_velocity"_name, numpy_float(velocity[1])};
    if (is_v5()) {
      const Number survival = times_numpy_bool(is_healthy, healthy_reward);
      const Number contact = contact_cost(contact_weight, contact_range);
      return result(forward + survival - (control + contact), terminated,
                    info({x(),
                          y(),
                          lengths(),
                          velocities(),
                          distance(simulation().qpos),
                          x_velocity,
                          y_velocity,
                          {"reward_survive"_name, survival},
                          {"reward_forward"_name, forward},
                          {"reward_ctrl"_name, -control},
                          {"reward_contact"_name, -contact}}));
    }
    const Number survival =
        python_float(is_healthy || ends_when_unhealthy ? 1 : 0) * healthy_reward;
    return result(forward + survival - control, terminated,
                  info({{"reward_linvel"_name, forward},
                        {"reward_quadctrl"_name, -control},
                        {"reward_alive"_name, survival},
                        {"x_position"_name, numpy_float(after[0])},
                        {"y_position"_name, numpy_float(after[1])},
                        distance(after),
                        x_velocity,
                        y_velocity,
                        {"forward_reward"_name, forward}}));
  }

 private:
  static Entry distance(Values place) {
    return {"distance_from_origin"_name, norm(place.first(2))};
  }

  [[nodiscard]] Point centre() const {
    const Simulation& physics = simulation();
    if (const std::optional<Point> quick = centre_of_mass(physics.body_mass, physics.xipos)) {
      return *quick;
    }
    const py::object scope = py::type::of(attributes().env()).attr("step").attr("__globals__");
    const py::sequence found = scope["mass_center"](physics.model, physics.data);
    return {found[0].cast<double>(), found[1].cast<double>()};
  }
};

class Standup final : public HumanoidBase {
 public:
  using HumanoidBase::HumanoidBase;

 protected:
  void prepare() override {
    read_observed_parts(is_v5());
    start_ = attributes().vector("init_qpos"_name, simulation().qpos.size());
  }

  [[nodiscard]] Noise noise() const override {
    return {.scale = is_v5() ? attributes().real("_reset_noise_scale"_name) : 0.01,
            .has_normal_velocity = false};
  }

  [[nodiscard]] py::object reset_info() const override {
    return is_v5() ? info({x(), y(), rise(), lengths(), velocities()}) : py::dict();
  }

  py::object play(py::handle action) override {
    const Number control_weight =
        is_v5() ? attributes().number("_ctrl_cost_weight"_name) : python_float(0.1);
    const Number impact_weight =
        is_v5() ? attributes().number("_impact_cost_weight"_name) : python_float(5e-7);
    const Range impact_range = is_v5() ? attributes().range("_impact_cost_range"_name) : Range{};
    advance(action);

    const Number lift = numpy_float(simulation().qpos[2]) / python_float(timestep());
    const Number control = control_weight * sum_of_squares(simulation().ctrl);
    const Number impact = is_v5()
                              ? contact_cost(impact_weight, impact_range)
                              : at_most_ten(impact_weight * sum_of_squares(simulation().cfrc_ext));
    const Entry lifted{"reward_linup"_name, lift};
    const Entry spent{"reward_quadctrl"_name, -control};
    const Entry struck{"reward_impact"_name, -impact};
    return result(lift - control - impact + python_int(1), false,
                  is_v5() ? info({x(), y(), rise(), lengths(), velocities(), lifted, spent, struck})
                          : info({lifted, spent, struck}));
  }

 private:
  // Where v4's bound applies, the cost is a Python int.
  static Number at_most_ten(const Number& cost) {
    return PyFloat_AS_DOUBLE(cost.object.ptr()) > 10 ? python_int(10) : cost;
  }

  [[nodiscard]] Entry rise() const {
    const double start_height = reinterpret_cast<const double*>(data_of(start_))[2];
    return {"z_distance_from_origin"_name,
            numpy_float(simulation().qpos[2]) - numpy_float(start_height)};
  }

  py::object start_;  // Read after the physics, since it may be a view of `qpos`.
};

}  // namespace

std::unique_ptr<Task> make_humanoid(const std::string& name, const TaskConfig& config) {
  if (name == "Humanoid") {
    return std::make_unique<Humanoid>(config);
  }
  return name == "HumanoidStandup" ? std::make_unique<Standup>(config) : nullptr;
}

}  // namespace fastenv::fusion::mujoco
