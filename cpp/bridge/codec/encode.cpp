#include <cstdint>
#include <limits>
#include <utility>

#include "bridge/codec/codec.hpp"

namespace fastenv {
namespace {

void write_blob(Writer& writer, Tag tag, const char* data, Py_ssize_t size) {
  writer.put(tag);
  writer.sized([&] { writer.append(data, static_cast<std::size_t>(size)); });
}

bool write_text(Writer& writer, PyObject* text) {
  if (PyUnicode_IS_COMPACT_ASCII(text) &&
      PyUnicode_GET_LENGTH(text) <= std::numeric_limits<std::uint8_t>::max()) {
    const auto size = static_cast<std::uint8_t>(PyUnicode_GET_LENGTH(text));
    writer.put(Tag::kKey, size);
    writer.append(PyUnicode_DATA(text), size);
    return true;
  }
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text, &size);
  if (data == nullptr) {
    PyErr_Clear();  // A lone surrogate, which pickle can carry.
    return false;
  }
  write_blob(writer, Tag::kText, data, size);
  return true;
}

bool write_int(Writer& writer, PyObject* number) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
  if (overflow != 0) {
    return false;
  }
  writer.put(Tag::kInt, value);
  return true;
}

// Returns false, with nothing written, for a container or a type that has no tag.
bool write_leaf(Writer& writer, py::handle value) {
  PyObject* object = value.ptr();
  if (PyFloat_CheckExact(object)) {
    writer.put(Tag::kFloat, PyFloat_AS_DOUBLE(object));
  } else if (PyUnicode_CheckExact(object)) {
    return write_text(writer, object);
  } else if (PyLong_CheckExact(object)) {
    return write_int(writer, object);
  } else if (PyBool_Check(object)) {
    writer.put(object == Py_True ? Tag::kTrue : Tag::kFalse);
  } else if (object == Py_None) {
    writer.put(Tag::kNone);
  } else if (is_plain_array(value)) {
    if (std::cmp_greater(PyArray_NBYTES(as_array(value)), kMaxMessageBytes)) {
      throw MessageTooLarge();  // Before a dense copy is made of it.
    }
    const py::object dense =
        owned(reinterpret_cast<PyObject*>(PyArray_GETCONTIGUOUS(as_array(value))));
    Numbers::write(writer, Tag::kArray, PyArray_TYPE(as_array(dense)), shape_of(dense),
                   data_of(dense));
  } else if (const int type = plain_scalar_type(value); type != NPY_NOTYPE) {
    Numbers::write(writer, Tag::kScalar, type, {}, scalar_data(value));
  } else if (PyBytes_CheckExact(object)) {
    write_blob(writer, Tag::kBytes, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
  } else {
    return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<Codec> Codec::between_processes(py::object dumps, py::object loads) {
  auto codec = std::make_shared<Codec>();
  codec->dumps_ = std::move(dumps);
  codec->loads_ = std::move(loads);
  return codec;
}

std::shared_ptr<Codec> Codec::within_process(py::object copy) {
  auto codec = std::make_shared<Codec>();
  codec->copy_ = std::move(copy);
  return codec;
}

// Pickling runs Python code, which may change the container under us. So each item is kept alive
// while it is written, and the count is written last.
template <typename WriteItem>
bool Codec::write_dict(Writer& writer, py::handle dict, const WriteItem& write_item) {
  writer.put(Tag::kDict);
  const std::size_t count_at = writer.size();
  std::uint32_t count = 0;
  writer.put(count);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &value) != 0; ++count) {
    const auto kept_key = py::reinterpret_borrow<py::object>(key);
    const auto kept_value = py::reinterpret_borrow<py::object>(value);
    if (!write_item(kept_key) || !write_item(kept_value)) {
      return false;
    }
  }
  writer.patch(count_at, count);
  return true;
}

bool Codec::write_sequence(Writer& writer, py::handle sequence, Tag tag, int depth) {
  writer.put(tag);
  const std::size_t count_at = writer.size();
  writer.put<std::uint32_t>(0);
  Py_ssize_t count = 0;
  for (; count < PySequence_Fast_GET_SIZE(sequence.ptr()); ++count) {
    const auto item =
        py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(sequence.ptr(), count));
    if (!write(writer, item, depth + 1)) {
      return false;
    }
  }
  writer.patch(count_at, static_cast<std::uint32_t>(count));
  return true;
}

// Returns false if the value nests too deeply.
bool Codec::write(Writer& writer, py::handle value, int depth) {
  if (write_leaf(writer, value)) {
    return true;
  }
  if (PyDict_CheckExact(value.ptr())) {
    return depth < kMaxDepth &&
           write_dict(
               writer, value, [&](py::handle item) { return write(writer, item, depth + 1); });
  }
  if (PyTuple_CheckExact(value.ptr())) {
    return depth < kMaxDepth && write_sequence(writer, value, Tag::kTuple, depth);
  }
  if (PyList_CheckExact(value.ptr())) {
    return depth < kMaxDepth && write_sequence(writer, value, Tag::kList, depth);
  }
  if (PyArray_CheckExact(value.ptr()) && PyArray_TYPE(as_array(value)) == NPY_OBJECT &&
      shape_of(value).size() == 1 &&
      PyDataType_METADATA(PyArray_DESCR(as_array(value))) == nullptr) {
    return depth < kMaxDepth &&
           write_sequence(writer, owned(PyArray_ToList(as_array(value))), Tag::kObjects, depth);
  }
  write_other(writer, value);
  return true;
}

void Codec::write_other(Writer& writer, py::handle value) {
  if (copy_) {
    hold(writer, copy_(value));
    return;
  }
  const py::bytes pickled = dumps_(value);
  write_blob(writer, Tag::kPickled, PyBytes_AS_STRING(pickled.ptr()),
             PyBytes_GET_SIZE(pickled.ptr()));
}

void Codec::hold(Writer& writer, py::object value) {
  writer.put(Tag::kHeld);
  writer.put(static_cast<std::uint32_t>(held()));
  held_.push_back(std::move(value));
}

void Codec::drop_held(std::size_t from) {
  while (holds_any() && held() > from) {
    // Released after the pop, as a finaliser may come back into the codec.
    const py::object dropped = std::move(held_.back());
    held_.pop_back();
  }
}

void Codec::drop_held_before(std::size_t number) {
  while (holds_any() && first_held_ < number) {
    const py::object dropped = std::move(held_.front());
    held_.pop_front();
    ++first_held_;
  }
}

void Codec::encode(Writer& writer, py::handle value) {
  const std::size_t start = writer.size();
  if (!write(writer, value, 0)) {
    writer.rewind(start);
    write_other(writer, value);
  }
}

void Codec::encode_dict(Writer& writer, py::handle dict) {
  // A subclass may keep its own order.
  const py::object plain = PyDict_CheckExact(dict.ptr()) ? py::reinterpret_borrow<py::object>(dict)
                                                         : py::dict(dict.attr("items")());
  static_cast<void>(write_dict(writer, plain, [&](py::handle item) {
    encode(writer, item);
    return true;
  }));
}

void Codec::encode_and_freeze(Writer& writer, py::handle value, Frozen& frozen) {
  const std::size_t held_before = held();
  frozen.bytes.rewind();
  encode(frozen.bytes, value);
  writer.append(frozen.bytes.bytes().data(), frozen.bytes.size());
  frozen.copy = held() == held_before ? py::object() : copy_(value);
}

void Codec::encode_again(Writer& writer, const Frozen& frozen) {
  if (frozen.copy) {
    encode(writer, frozen.copy);
  } else {
    writer.append(frozen.bytes.bytes().data(), frozen.bytes.size());
  }
}

void Codec::share(Writer& writer, py::handle value) {
  if (copy_) {
    hold(writer, py::reinterpret_borrow<py::object>(value));
  } else {
    encode(writer, value);
  }
}

}  // namespace fastenv
