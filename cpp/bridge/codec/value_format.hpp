// How a Python value is laid out in a message: a tag, and then what the tag calls for.
#pragma once

#include <array>
#include <cstdint>

#include "bridge/python.hpp"
#include "ipc/wire.hpp"

namespace fastenv {

enum class Tag : std::uint8_t {
  kNone,
  kFalse,
  kTrue,
  kInt,      // i64
  kFloat,    // f64
  kKey,      // size:u8 ASCII
  kText,     // size:u32 UTF-8
  kBytes,    // size:u32 bytes
  kTuple,    // count:u32 values
  kList,     // count:u32 values
  kDict,     // count:u32 (key value)s
  kScalar,   // type:u8 bytes
  kArray,    // type:u8 rank:u8 extent:i64s bytes
  kPickled,  // size:u32 bytes
  kHeld,     // index:u32, of an object that never left this process
  kObjects,  // count:u32 values, of an object array with one axis
};

// A value that nests deeper than this, or contains itself, is pickled whole.
inline constexpr int kMaxDepth = 32;
// Readers allow for the tuple of leaves or the info dict that is written around values.
inline constexpr int kMaxReadDepth = kMaxDepth + 2;
inline constexpr std::size_t kMaxRank = 32;

// The size of one element of a NumPy type that travels as raw bytes; 0 for any other type.
constexpr std::size_t item_size(int type) {
  switch (type) {
    case NPY_BOOL:
    case NPY_BYTE:
    case NPY_UBYTE:
      return 1;
    case NPY_SHORT:
    case NPY_USHORT:
    case NPY_HALF:
      return 2;
    case NPY_INT:
    case NPY_UINT:
    case NPY_FLOAT:
      return 4;
    case NPY_LONG:
    case NPY_ULONG:
      return sizeof(long);
    case NPY_LONGLONG:
    case NPY_ULONGLONG:
    case NPY_DOUBLE:
    case NPY_CFLOAT:
      return 8;
    case NPY_CDOUBLE:
      return 16;
    default:
      return 0;
  }
}

// Whether this is exactly an ndarray, of a type that travels as raw bytes.
inline bool is_plain_array(py::handle object) {
  if (!PyArray_CheckExact(object.ptr())) {
    return false;
  }
  PyArrayObject* array = as_array(object);
  return item_size(PyArray_TYPE(array)) != 0 && PyArray_ISNOTSWAPPED(array) &&
         PyDataType_METADATA(PyArray_DESCR(array)) == nullptr &&
         shape_of(object).size() <= kMaxRank;
}

// The NumPy type of what is exactly a plain NumPy scalar; otherwise NPY_NOTYPE.
int plain_scalar_type(py::handle object);

// Every plain scalar keeps its value in the same place.
inline const void* scalar_data(py::handle scalar) { return &PyArrayScalar_VAL(scalar.ptr(), Byte); }

// What follows a kScalar or a kArray tag.
struct Numbers {
  // NOLINTNEXTLINE(*-member-init): zeroing the extents would cost more than the read.
  Numbers(Reader& reader, Tag tag)
      : type(reader.get<std::uint8_t>()),
        rank(tag == Tag::kArray ? reader.get<std::uint8_t>() : 0) {
    std::size_t bytes = item_size(type);
    if (bytes == 0 || rank > kMaxRank) {
      throw MalformedMessage();
    }
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const auto extent = reader.get<std::int64_t>();
      if (extent < 0 || __builtin_mul_overflow(bytes, static_cast<std::size_t>(extent), &bytes)) {
        throw MalformedMessage();
      }
      extents[axis] = extent;
    }
    data = reader.take(bytes);
  }

  static void write(Writer& writer, Tag tag, int type, Shape shape, const void* data) {
    writer.put(tag, static_cast<std::uint8_t>(type));
    if (tag == Tag::kArray) {
      writer.put(static_cast<std::uint8_t>(shape.size()));
    }
    std::size_t bytes = item_size(type);
    for (const npy_intp extent : shape) {
      writer.put(std::int64_t{extent});
      bytes *= static_cast<std::size_t>(extent);
    }
    writer.append(data, bytes);
  }

  [[nodiscard]] Shape shape() const { return {extents.data(), rank}; }

  int type;
  std::size_t rank;
  std::array<npy_intp, kMaxRank> extents;
  Bytes data;
};

Bytes skip_any_value(Reader& reader, int depth);

// Reads past one value, and returns its bytes. Most of an info needs no call.
inline Bytes skip_value(Reader& reader, int depth = 0) {
  const Bytes rest = reader.rest();
  if (rest.size() >= 2) {
    const auto tag = static_cast<Tag>(rest[0]);
    if (tag == Tag::kKey) {
      return reader.take(2 + static_cast<std::size_t>(rest[1]));
    }
    if (tag == Tag::kFloat || tag == Tag::kInt) {
      return reader.take(1 + sizeof(double));
    }
  }
  return skip_any_value(reader, depth);
}

}  // namespace fastenv
