#include <algorithm>
#include <cstdint>

#include "bridge/codec/codec.hpp"

namespace fastenv {
namespace {

const char* chars(Bytes bytes) { return reinterpret_cast<const char*>(bytes.data()); }

Py_ssize_t length(Bytes bytes) { return static_cast<Py_ssize_t>(bytes.size()); }

py::object decode_bytes(Bytes bytes) {
  return owned(PyBytes_FromStringAndSize(chars(bytes), length(bytes)));
}

py::object new_scalar(const Numbers& numbers) {
  alignas(npy_cdouble) std::array<std::byte, sizeof(npy_cdouble)> aligned{};
  std::memcpy(aligned.data(), numbers.data.data(), numbers.data.size());
  PyArray_Descr* type = PyArray_DescrFromType(numbers.type);
  const py::object kept_type = owned(reinterpret_cast<PyObject*>(type));
  return owned(PyArray_Scalar(aligned.data(), type, nullptr));
}

py::object object_array(const py::object& list) {
  const npy_intp size = PyList_GET_SIZE(list.ptr());
  py::object array = owned(PyArray_EMPTY(1, &size, NPY_OBJECT, 0));  // Filled with None.
  std::swap_ranges(PySequence_Fast_ITEMS(list.ptr()), PySequence_Fast_ITEMS(list.ptr()) + size,
                   reinterpret_cast<PyObject**>(data_of(array)));
  return array;
}

// Every item takes at least a byte, which bounds what a bad count can allocate.
Py_ssize_t read_count(Reader& reader, int depth) {
  const auto count = reader.get<std::uint32_t>();
  if (depth >= kMaxReadDepth || count > reader.rest().size()) {
    throw MalformedMessage();
  }
  return count;
}

}  // namespace

// Scalars are immutable, so the usual discrete actions are made once.
py::object Codec::decode_scalar(const Numbers& numbers) {
  if (numbers.type == NPY_INT64) {
    if (const auto value = Reader(numbers.data).get<std::uint64_t>(); value < small_ints_.size()) {
      if (!small_ints_[value]) {
        small_ints_[value] = new_scalar(numbers);
      }
      return small_ints_[value];
    }
  }
  return new_scalar(numbers);
}

py::object Codec::decode_key(Bytes text) {
  std::size_t hash = text.size();
  for (const std::byte letter : text) {
    hash = (hash * 31) + static_cast<std::size_t>(letter);
  }
  py::object& cached = keys_[hash % kCachedKeys];
  if (!cached || PyUnicode_GET_LENGTH(cached.ptr()) != length(text) ||
      std::memcmp(PyUnicode_DATA(cached.ptr()), text.data(), text.size()) != 0) {
    cached = owned(PyUnicode_DecodeASCII(chars(text), length(text), nullptr));
  }
  return cached;
}

py::object Codec::decode_sequence(Reader& reader, Tag tag, int depth) {
  const Py_ssize_t count = read_count(reader, depth);
  py::object sequence = owned(tag == Tag::kTuple ? PyTuple_New(count) : PyList_New(count));
  for (Py_ssize_t index = 0; index < count; ++index) {
    PySequence_Fast_ITEMS(sequence.ptr())[index] = decode(reader, depth + 1).release().ptr();
  }
  return sequence;
}

py::object Codec::decode_dict(Reader& reader, int depth) {
  py::object dict = owned(PyDict_New());
  for (Py_ssize_t count = read_count(reader, depth); count > 0; --count) {
    const py::object key = decode(reader, depth + 1);
    set_item(dict, key, decode(reader, depth + 1));
  }
  return dict;
}

py::object Codec::decode(Reader& reader, int depth) {
  switch (const auto tag = reader.get<Tag>()) {
    case Tag::kNone:
      return py::none();
    case Tag::kFalse:
    case Tag::kTrue:
      return py::bool_(tag == Tag::kTrue);
    case Tag::kInt:
      return owned(PyLong_FromLongLong(reader.get<std::int64_t>()));
    case Tag::kFloat:
      return owned(PyFloat_FromDouble(reader.get<double>()));
    case Tag::kKey:
      return decode_key(reader.take(reader.get<std::uint8_t>()));
    case Tag::kText: {
      const Bytes text = reader.sized();
      return owned(PyUnicode_DecodeUTF8(chars(text), length(text), nullptr));
    }
    case Tag::kBytes:
      return decode_bytes(reader.sized());
    case Tag::kTuple:
    case Tag::kList:
      return decode_sequence(reader, tag, depth);
    case Tag::kObjects:
      return object_array(decode_sequence(reader, tag, depth));
    case Tag::kDict:
      return decode_dict(reader, depth);
    case Tag::kScalar:
      return decode_scalar(Numbers(reader, tag));
    case Tag::kArray: {
      const Numbers numbers(reader, tag);
      return copied_array(numbers.type, numbers.shape(), numbers.data.data());
    }
    case Tag::kPickled:
      if (loads_) {
        return loads_(decode_bytes(reader.sized()));
      }
      break;
    case Tag::kHeld:
      // The number has wrapped around if it needs more than 32 bits.
      if (const auto index = static_cast<std::uint32_t>(reader.get<std::uint32_t>() - first_held_);
          index < held_.size()) {
        return held_[index];
      }
      break;
  }
  throw MalformedMessage();
}

}  // namespace fastenv
