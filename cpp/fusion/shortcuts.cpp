#include "fusion/shortcuts.hpp"

#include <utility>

#include "fusion/bindings.hpp"

namespace fastenv::fusion {
namespace {

PyObject* shortcut_type = nullptr;

PyObject* call_slot(PyObject* self, PyObject* arguments, PyObject* keywords) {
  try {
    auto& callable = py::handle(self).cast<Callable&>();
    if (is_shortcut(self)) {
      dynamic_cast<Shortcut&>(callable).refuse_copies(self);
    }
    return callable.call(arguments, keywords).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace

Shortcut::Shortcut(py::object layer, const std::string& method, py::object fast, py::object guard)
    : layer_(std::move(layer)),
      method_(interned(method.c_str())),
      is_step_(method == "step"),
      is_reset_(method == "reset"),
      fast_(std::move(fast)),
      guard_object_(std::move(guard)),
      guard_(&guard_object_.cast<Guard&>()) {}

bool Shortcut::are_usual(py::handle arguments, py::handle keywords) const {
  const Py_ssize_t count = PyTuple_GET_SIZE(arguments.ptr());
  if (is_reset_) {
    return count == 0;
  }
  return (!keywords || PyDict_GET_SIZE(keywords.ptr()) == 0) && (!is_step_ || count == 1);
}

py::object Shortcut::call(py::handle arguments, py::handle keywords) {
  if (!are_usual(arguments, keywords)) {
    declined_ = py::str("it was called with unusual arguments");
  } else if (!guard_->violation()) {
    py::object result = fast_(arguments, keywords);
    if (!PyUnicode_CheckExact(result.ptr())) {
      declined_ = py::none();
      ++fused_calls_;
      return result;
    }
    declined_ = std::move(result);
  }
  return call_python(python_method(), arguments, keywords);
}

py::object Shortcut::python_method() const {
  PyTypeObject* type = Py_TYPE(layer_.ptr());
  auto found = py::reinterpret_borrow<py::object>(_PyType_Lookup(type, method_.ptr()));
  if (!found) {
    PyErr_SetObject(PyExc_AttributeError, method_.ptr());
    throw_python_error();
  }
  const descrgetfunc bind_to = Py_TYPE(found.ptr())->tp_descr_get;
  return bind_to == nullptr
             ? found
             : owned(bind_to(found.ptr(), layer_.ptr(), reinterpret_cast<PyObject*>(type)));
}

py::object Shortcut::reason() const {
  const py::handle violation = guard_->violation();
  return violation ? py::reinterpret_borrow<py::object>(violation) : declined_;
}

void Shortcut::refuse_copies(py::handle self) {
  const Py_ssize_t added = Py_REFCNT(self.ptr()) - placed_references_;
  if (added <= harmless_references_) {
    return;
  }
  if (remove_from_copies(self)) {
    PyErr_Format(PyExc_RuntimeError,
                 "a shallow copy of %s was made during a fused call, and its %U() would act on the "
                 "original; pass fuse=False",
                 Py_TYPE(layer_.ptr())->tp_name, method_.ptr());
    throw_python_error();
  }
  harmless_references_ = added;
}

bool Shortcut::remove_from_copies(py::handle self) {
  bool has_found = false;
  for (const py::handle each : py::module_::import("gc").attr("get_objects")()) {
    if (Py_TYPE(each.ptr()) == Py_TYPE(layer_.ptr()) && !each.is(layer_)) {
      if (const py::object dict = dict_of(each); find_item(dict, method_) == self.ptr()) {
        checked(PyDict_DelItem(dict.ptr(), method_.ptr()));
        has_found = true;
      }
    }
  }
  return has_found;
}

bool is_shortcut(py::handle object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) == shortcut_type;
}

Overlay::Overlay(const py::iterable& replacements, py::object target, const std::string& method)
    : target_(std::move(target)), method_(interned(method.c_str())) {
  for (const py::handle each : replacements) {
    const auto parts = each.cast<py::tuple>();
    const py::object function = parts[2];
    Replacement replacement{
        .layer = parts[0],
        .method = interned(parts[1].cast<std::string>().c_str()),
        .function = function,
        .shortcut = is_shortcut(function) ? function.cast<Shortcut*>() : nullptr};
    if (replacement.layer.is(target_) && replacement.method.is(method_)) {
      direct_.emplace(std::move(replacement.function));
    } else {
      replacements_.push_back(std::move(replacement));
    }
  }
}

py::object Overlay::call(py::handle arguments, py::handle keywords) {
  return call_from(0, arguments, keywords);
}

py::object Overlay::call_from(std::size_t index, py::handle arguments, py::handle keywords) {
  if (index == replacements_.size()) {
    if (direct_) {
      if (PyObject* own = find_item(dict_of(target_), method_);
          own == nullptr || is_shortcut(own)) {
        return (*direct_)(arguments, keywords);
      }
    }
    return call_python(target_.attr(method_), arguments, keywords);
  }
  const Replacement& replacement = replacements_[index];
  const py::object dict = dict_of(replacement.layer);
  const auto before = py::reinterpret_borrow<py::object>(find_item(dict, replacement.method));
  if (before && !is_shortcut(before)) {
    return call_from(index + 1, arguments, keywords);
  }
  const Py_ssize_t references = Py_REFCNT(replacement.function.ptr());
  const auto take_out = [&] {
    if (find_item(dict, replacement.method) != replacement.function.ptr()) {
      return;  // The call has patched the method, and that stays.
    }
    if (before) {
      set_item(dict, replacement.method, before);
    } else {
      checked(PyDict_DelItem(dict.ptr(), replacement.method.ptr()));
    }
    if (replacement.shortcut != nullptr && Py_REFCNT(replacement.function.ptr()) > references) {
      replacement.shortcut->remove_from_copies(replacement.function);
    }
  };
  set_item(dict, replacement.method, replacement.function);
  if (replacement.shortcut != nullptr) {
    replacement.shortcut->note_placement(replacement.function);
  }
  py::object result;
  try {
    result = call_from(index + 1, arguments, keywords);
  } catch (const std::exception&) {
    take_out();
    throw;
  }
  take_out();
  return result;
}

void bind_shortcuts(py::module_& module) {
  const py::class_<Callable> base(
      module, "Callable",
      py::custom_type_setup([](PyHeapTypeObject* type) { type->ht_type.tp_call = call_slot; }));
  shortcut_type =
      py::class_<Shortcut, Callable>(module, "Shortcut")
          .def(py::init<py::object, const std::string&, py::object, py::object>())
          .def_property_readonly("reason", &Shortcut::reason)
          .def_property_readonly("fused_calls", &Shortcut::fused_calls)
          // To a wrapper that inspects it, as PassiveEnvChecker does, it is the Python method.
          .def_property_readonly("__wrapped__", &Shortcut::python_method)
          .def("__getattr__",
               [](const Shortcut& shortcut, const py::str& name) -> py::object {
                 return shortcut.python_method().attr(name);
               })
          // A wrapper may copy its env during a step. The copy gets its own Python method.
          .def("__reduce__",
               [](const Shortcut& shortcut) {
                 return shortcut.python_method().attr("__reduce__")();
               })
          .ptr();
  py::class_<Overlay, Callable>(module, "Overlay")
      .def(py::init<const py::iterable&, py::object, const std::string&>());
}

}  // namespace fastenv::fusion
