#include "bridge/value_format.hpp"

#include <utility>

namespace fastenv {

int plain_scalar_type(py::handle object) {
  // The commonest come first.
  static const std::array<std::pair<const PyTypeObject*, int>, 16> types = {{
      {&PyDoubleArrType_Type, NPY_DOUBLE},
      {&PyLongArrType_Type, NPY_LONG},
      {&PyFloatArrType_Type, NPY_FLOAT},
      {&PyBoolArrType_Type, NPY_BOOL},
      {&PyIntArrType_Type, NPY_INT},
      {&PyUByteArrType_Type, NPY_UBYTE},
      {&PyByteArrType_Type, NPY_BYTE},
      {&PyShortArrType_Type, NPY_SHORT},
      {&PyUShortArrType_Type, NPY_USHORT},
      {&PyUIntArrType_Type, NPY_UINT},
      {&PyULongArrType_Type, NPY_ULONG},
      {&PyLongLongArrType_Type, NPY_LONGLONG},
      {&PyULongLongArrType_Type, NPY_ULONGLONG},
      {&PyHalfArrType_Type, NPY_HALF},
      {&PyCFloatArrType_Type, NPY_CFLOAT},
      {&PyCDoubleArrType_Type, NPY_CDOUBLE},
  }};
  for (const auto& [python_type, numpy_type] : types) {
    if (Py_TYPE(object.ptr()) == python_type) {
      return numpy_type;
    }
  }
  return NPY_NOTYPE;
}

Numbers Numbers::read(Reader& reader, Tag tag) {
  Numbers numbers;  // NOLINT(*-member-init): zeroing the extents would cost more than the read.
  numbers.type = reader.get<std::uint8_t>();
  numbers.rank = tag == Tag::kArray ? reader.get<std::uint8_t>() : 0;
  std::size_t bytes = item_size(numbers.type);
  if (bytes == 0 || numbers.rank > kMaxRank) {
    throw MalformedMessage();
  }
  for (std::size_t axis = 0; axis < numbers.rank; ++axis) {
    const auto extent = reader.get<std::int64_t>();
    if (extent < 0 || __builtin_mul_overflow(bytes, static_cast<std::size_t>(extent), &bytes)) {
      throw MalformedMessage();
    }
    numbers.extents[axis] = extent;
  }
  numbers.data = reader.take(bytes);
  return numbers;
}

void Numbers::write(Writer& writer, Tag tag, int type, Shape shape, const void* data) {
  writer.put(tag);
  writer.put(static_cast<std::uint8_t>(type));
  if (tag == Tag::kArray) {
    writer.put(static_cast<std::uint8_t>(shape.size()));
  }
  std::size_t bytes = item_size(type);
  for (const npy_intp extent : shape) {
    writer.put<std::int64_t>(extent);
    bytes *= static_cast<std::size_t>(extent);
  }
  writer.append(data, bytes);
}

Bytes skip_value(Reader& reader, int depth) {
  const Bytes start = reader.rest();
  switch (const auto tag = reader.get<Tag>()) {
    case Tag::kNone:
    case Tag::kFalse:
    case Tag::kTrue:
      break;
    case Tag::kInt:
    case Tag::kFloat:
      reader.take(sizeof(double));
      break;
    case Tag::kKey:
      reader.take(reader.get<std::uint8_t>());
      break;
    case Tag::kText:
    case Tag::kBytes:
    case Tag::kPickled:
      reader.sized();
      break;
    case Tag::kHeld:
      reader.get<std::uint32_t>();
      break;
    case Tag::kScalar:
    case Tag::kArray:
      Numbers::read(reader, tag);
      break;
    case Tag::kTuple:
    case Tag::kList:
    case Tag::kDict: {
      if (depth >= kMaxReadDepth) {
        throw MalformedMessage();
      }
      std::size_t count = reader.get<std::uint32_t>();
      for (count *= tag == Tag::kDict ? 2 : 1; count > 0; --count) {
        skip_value(reader, depth + 1);
      }
      break;
    }
    default:
      throw MalformedMessage();
  }
  return start.first(start.size() - reader.rest().size());
}

}  // namespace fastenv
