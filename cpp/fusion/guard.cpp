#include "fusion/guard.hpp"

#include <algorithm>
#include <utility>

#include "fusion/bindings.hpp"
#include "fusion/callable.hpp"
#include "fusion/shortcuts.hpp"

namespace fastenv::fusion {
namespace {

py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

template <typename Fact>
void add_once(std::vector<Fact>& facts, Fact fact) {
  if (std::ranges::none_of(facts, [&](const Fact& other) {
        return other.subject.is(fact.subject) && other.name.is(fact.name);
      })) {
    facts.push_back(std::move(fact));
  }
}

}  // namespace

void Guard::member(const py::object& object, const std::string& name, py::object reason) {
  auto instance = std::ranges::find_if(
      instances_, [&](const Instance& each) { return each.object.is(object); });
  if (instance == instances_.end()) {
    instance = instances_.emplace(instance);
    instance->object = object;
    instance->type = py::type::of(object);
  }
  const py::object key = interned(name.c_str());
  const Fact fact{.subject = object,
                  .name = key,
                  .expected = borrowed(_PyType_Lookup(Py_TYPE(object.ptr()), key.ptr())),
                  .reason = std::move(reason)};
  add_once(instance->members, fact);
  if (fact.expected && py::hasattr(object, "__dict__")) {
    const PyTypeObject* kind = Py_TYPE(fact.expected.ptr());
    if (kind->tp_descr_get != nullptr && kind->tp_descr_set == nullptr &&
        kind != &PyWrapperDescr_Type) {
      add_once(instance->methods, fact);
    }
  }
}

void Guard::item(py::dict dict, const std::string& name, py::object reason) {
  const py::object key = interned(name.c_str());
  py::object expected = borrowed(find_item(dict, key));
  add_once(items_, {std::move(dict), key, std::move(expected), std::move(reason)});
}

void Guard::attribute(py::object object, const std::string& name, py::object reason) {
  const py::object key = interned(name.c_str());
  py::object expected = object.attr(key);
  add_once(attributes_, {std::move(object), key, std::move(expected), std::move(reason)});
}

void Guard::code(py::object function, py::object reason) {
  py::object expected = owned(Py_XNewRef(PyFunction_GetCode(function.ptr())));
  add_once(codes_, {std::move(function), {}, std::move(expected), std::move(reason)});
}

py::handle Guard::violation_of(Instance& instance) {
  PyTypeObject* type = Py_TYPE(instance.object.ptr());
  if (reinterpret_cast<PyObject*>(type) != instance.type.ptr()) {
    return instance.members.front().reason;
  }
  if (type->tp_version_tag == 0 || type->tp_version_tag != instance.checked_version) {
    for (const Fact& fact : instance.members) {
      if (_PyType_Lookup(type, fact.name.ptr()) != fact.expected.ptr()) {
        return fact.reason;
      }
    }
    instance.checked_version = type->tp_version_tag;
  }
  const py::object dict = instance.methods.empty() ? py::object() : dict_of(instance.object);
  for (const Fact& fact : instance.methods) {
    if (PyObject* own = find_item(dict, fact.name); own != nullptr && !is_shortcut(own)) {
      return fact.reason;
    }
  }
  return {};
}

py::handle Guard::violation() {
  for (Instance& instance : instances_) {
    if (const py::handle reason = violation_of(instance)) {
      return reason;
    }
  }
  for (const Fact& fact : codes_) {
    if (PyFunction_GET_CODE(fact.subject.ptr()) != fact.expected.ptr()) {
      return fact.reason;
    }
  }
  for (const Fact& fact : items_) {
    if (find_item(fact.subject, fact.name) != fact.expected.ptr()) {
      return fact.reason;
    }
  }
  for (const Fact& fact : attributes_) {
    if (!py::getattr(fact.subject, fact.name, py::handle()).is(fact.expected)) {
      return fact.reason;
    }
  }
  return {};
}

void bind_guard(py::module_& module) {
  py::class_<Guard>(module, "Guard")
      .def(py::init())
      .def("member", &Guard::member)
      .def("item", &Guard::item)
      .def("attribute", &Guard::attribute)
      .def("code", &Guard::code)
      .def("violation", [](Guard& guard) -> py::object {
        const py::handle reason = guard.violation();
        return reason ? borrowed(reason.ptr()) : py::none();
      });
}

}  // namespace fastenv::fusion
