#include "fusion/mujoco/task.hpp"

#include "fusion/callable.hpp"

namespace fastenv::fusion::mujoco {
namespace {

bool is_vector_of(py::handle action, std::size_t size) {
  if (!PyArray_CheckExact(action.ptr())) {
    return false;
  }
  PyArrayObject* array = as_array(action);
  return PyArray_NDIM(array) == 1 && std::cmp_equal(PyArray_DIM(array, 0), size) &&
         (PyArray_ISFLOAT(array) || PyArray_ISINTEGER(array) || PyArray_ISBOOL(array));
}

// start + scale * noise, for two float64 arrays of the target's length.
void perturb(std::span<double> target, py::handle start, py::handle noise, double scale) {
  const auto* centres = reinterpret_cast<const double*>(data_of(start));
  const auto* offsets = reinterpret_cast<const double*>(data_of(noise));
  for (std::size_t index = 0; index < target.size(); ++index) {
    target[index] = centres[index] + (scale * offsets[index]);
  }
}

}  // namespace

Task::Task(TaskConfig config)
    : attributes_(std::move(config.env)),
      library_(std::move(config.library)),
      is_v5_(config.is_v5),
      shares_tendons_(config.shares_tendons) {}

const char* Task::connect() {
  if (library_.has_callback()) {
    return "a MuJoCo callback is set";
  }
  const py::object mode = attributes_.any("render_mode"_name);
  if (!mode.is_none() && (!PyUnicode_CheckExact(mode.ptr()) ||
                          PyUnicode_Compare(mode.ptr(), "human"_name.ptr()) == 0)) {
    return "it renders to a window";
  }
  py::object model = attributes_.any("model"_name);
  py::object data = attributes_.any("data"_name);
  if (!simulation_ || !simulation_->model.is(model) || !simulation_->data.is(data)) {
    simulation_ = std::make_unique<Simulation>(library_, std::move(model), std::move(data));
  }
  prepare();
  return nullptr;
}

py::object Task::step(py::handle action) {
  try {
    if (const char* reason = connect()) {
      return py::str(reason);
    }
    if (!is_vector_of(action, simulation_->ctrl.size())) {
      return py::str("its action is not a NumPy vector with a number for each control");
    }
    const py::object frame_skip = attributes_.any("frame_skip"_name);
    int has_overflowed = 0;
    frame_skip_ = PyLong_CheckExact(frame_skip.ptr())
                      ? PyLong_AsLongAndOverflow(frame_skip.ptr(), &has_overflowed)
                      : 0;
    if (frame_skip_ < 1) {
      Attributes::decline("frame_skip"_name, "a positive int");
    }
    timestep_ = simulation_->timestep();
    if (timestep_ == 0 || !are_moderate({&timestep_, 1})) {
      Attributes::decline("timestep"_name, "of moderate size");
    }
    return play(action);
  } catch (const Declined& declined) {
    return py::str(declined.what());
  }
}

py::object Task::reset(py::handle keywords) {
  static const py::handle generator_type =
      py::object(py::module_::import("numpy.random").attr("Generator")).release();
  PyObject* seed = keywords ? find_item(keywords, "seed"_name) : nullptr;
  const bool has_options = keywords && find_item(keywords, "options"_name) != nullptr;
  if (keywords &&
      PyDict_GET_SIZE(keywords.ptr()) != (seed != nullptr ? 1 : 0) + (has_options ? 1 : 0)) {
    return py::str("its reset was given an unknown keyword");
  }
  try {
    if (const char* reason = connect()) {
      return py::str(reason);
    }
    const Simulation& physics = *simulation_;
    const Noise spread = noise();
    const py::object start_qpos = attributes_.vector("init_qpos"_name, physics.qpos.size());
    const py::object start_qvel = attributes_.vector("init_qvel"_name, physics.qvel.size());
    if (const py::object old = attributes_.any("_np_random"_name);
        !old.is_none() && !py::type::handle_of(old).is(generator_type)) {
      Attributes::decline("np_random"_name, "a plain NumPy Generator");
    }

    if (seed != nullptr && seed != Py_None) {
      py::module_::import("gymnasium")
          .attr("Env")
          .attr("reset")(attributes_.env(), py::arg("seed") = py::handle(seed));
    }
    physics.clear();
    const py::object generator = attributes_.env().attr("np_random"_name);
    const auto uniform = [&](std::size_t size) {
      return call_python(generator.attr("uniform"_name),
                         py::make_tuple(-spread.scale, spread.scale, size));
    };
    const py::object qpos = uniform(physics.qpos.size());
    const py::object qvel = spread.has_normal_velocity
                                ? call_python(generator.attr("standard_normal"_name),
                                              py::make_tuple(physics.qvel.size()))
                                : uniform(physics.qvel.size());
    perturb(physics.qpos, start_qpos, qpos, 1);
    perturb(physics.qvel, start_qvel, qvel, spread.has_normal_velocity ? spread.scale : 1);
    physics.forward();
    const py::object first = observation();
    return py::make_tuple(first, reset_info());
  } catch (const Declined& declined) {
    return py::str(declined.what());
  }
}

py::object Task::observation() {
  observation_.clear();
  observe();
  return array_of(observation_);
}

std::span<double> Task::append(Values values) {
  observation_.insert(observation_.end(), values.begin(), values.end());
  return std::span(observation_).last(values.size());
}

void Task::require_coordinates(std::size_t count) const {
  if (simulation_->qpos.size() < count || simulation_->qvel.size() < count) {
    throw Declined("its model has too few joints");
  }
}

void Task::advance(py::handle action) const {
  simulation_->advance(action, python_int(frame_skip_).object);
}

Number Task::tendons(py::handle name, Values values) const {
  return {shares_tendons_ ? simulation_->data.attr(name) : array_of(values)};
}

py::object Task::info(std::initializer_list<Entry> entries) {
  py::dict made;
  for (const auto& [key, value] : entries) {
    set_item(made, key, value.object);
  }
  return made;
}

py::object Task::result(const Number& reward, bool terminated, py::handle info) {
  return owned(PyTuple_Pack(5, observation().ptr(), reward.object.ptr(),
                            terminated ? Py_True : Py_False, Py_False, info.ptr()));
}

}  // namespace fastenv::fusion::mujoco
