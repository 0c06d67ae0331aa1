// Notices when code that was recognised has since been patched.
#pragma once

#include <string>
#include <vector>

#include "bridge/python.hpp"

namespace fastenv::fusion {

// Each method records a fact as it is now, and the reason to give once it stops being true.
class Guard {
 public:
  // The object keeps its class, and the class finds the same thing (or nothing) under this name.
  // If that is a method, the object does not hide it with anything but a Shortcut.
  void member(const py::object& object, const std::string& name, py::object reason);
  // The dict holds the same object (or nothing) under this name.
  void item(py::dict dict, const std::string& name, py::object reason);
  // getattr returns the same object.
  void attribute(py::object object, const std::string& name, py::object reason);
  // The Python function keeps its code.
  void code(py::object function, py::object reason);

  // The reason of a fact that is no longer true, or null.
  [[nodiscard]] py::handle violation();

 private:
  struct Fact {
    py::object subject;
    py::object name;
    py::object expected;  // Null for nothing.
    py::object reason;
  };

  struct Instance {
    py::object object;
    py::object type;
    unsigned checked_version = 0;  // Python changes a class's version when it or a base is edited.
    std::vector<Fact> members;
    std::vector<Fact> methods;
  };

  static py::handle violation_of(Instance& instance);

  std::vector<Instance> instances_;
  std::vector<Fact> items_;
  std::vector<Fact> attributes_;
  std::vector<Fact> codes_;
};

}  // namespace fastenv::fusion
