// How a compiled step takes the place of a layer's method, for one call at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bridge/python.hpp"
#include "fusion/callable.hpp"
#include "fusion/guard.hpp"

namespace fastenv::fusion {

// Stands in for `layer.method`. It calls `fast` while the guard holds. If the guard fails, or
// `fast` declines by returning a str, it calls the method of the layer's class.
class Shortcut : public Callable {
 public:
  Shortcut(py::object layer, const std::string& method, py::object fast, py::object guard);

  py::object call(py::handle arguments, py::handle keywords) override;

  [[nodiscard]] py::object python_method() const;
  // Why the guard fails now, or else why `fast` declined its last call, or else None.
  [[nodiscard]] py::object reason() const;
  [[nodiscard]] std::uint64_t fused_calls() const { return fused_calls_; }

  // A shallow copy of the layer that is made during a call holds this object, and would step the
  // original. Its reference count shows when to search for one. `self` is its Python object.
  void note_placement(py::handle self) { placed_references_ = Py_REFCNT(self.ptr()); }
  // Raises if there is a copy, since a call does not say whose method was meant.
  void refuse_copies(py::handle self);
  // Gives any copies their class's method again. Returns whether there were any.
  bool remove_from_copies(py::handle self);

 private:
  // `fast` gets only keywords for reset, and only positional arguments for any other method.
  [[nodiscard]] bool are_usual(py::handle arguments, py::handle keywords) const;

  py::object layer_;
  py::object method_;
  bool is_step_;
  bool is_reset_;
  Function fast_;
  py::object guard_object_;
  Guard* guard_;
  py::object declined_ = py::none();
  std::uint64_t fused_calls_ = 0;
  Py_ssize_t placed_references_ = PY_SSIZE_T_MAX;
  Py_ssize_t harmless_references_ = 1;  // Those that callers have been found to add.
};

bool is_shortcut(py::handle object);

// Calls `target.method` with replacements in some layers' `__dict__`, and then takes them out. So
// any wrapper's `self.env.step` finds them, and no snapshot or pickle between two calls does.
// A method that the user has set on a layer is left in place.
class Overlay : public Callable {
 public:
  // Each replacement is (layer, method's name, callable).
  Overlay(const py::iterable& replacements, py::object target, const std::string& method);

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  struct Replacement {
    py::object layer;
    py::object method;
    py::object function;
    Shortcut* shortcut;  // `function`, if it is one.
  };

  py::object call_from(std::size_t index, py::handle arguments, py::handle keywords);

  std::vector<Replacement> replacements_;
  std::optional<Function> direct_;  // The replacement of the target's method, which needs no place.
  py::object target_;
  py::object method_;
};

}  // namespace fastenv::fusion
