#include "bridge/codec/value_format.hpp"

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

Bytes skip_any_value(Reader& reader, int depth) {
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
      static_cast<void>(Numbers(reader, tag));
      break;
    case Tag::kTuple:
    case Tag::kList:
    case Tag::kObjects:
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
