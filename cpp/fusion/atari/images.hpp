// NumPy arrays as images.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "bridge/python.hpp"
#include "fusion/atari/pixels.hpp"

namespace fastenv::atari {

// Whether this is an ndarray, not of a subclass, that is writeable and in C order.
inline bool is_plain_array(py::handle object) {
  return PyArray_CheckExact(object.ptr()) && PyArray_ISCARRAY(as_array(object));
}

inline bool is_byte_array(py::handle object) {
  return is_plain_array(object) && PyArray_TYPE(as_array(object)) == NPY_UINT8;
}

// Nothing unless this is a byte array of shape (height, width) or (height, width, channels).
inline std::optional<ImageShape> image_shape(py::handle object) {
  if (!is_byte_array(object)) {
    return std::nullopt;
  }
  const Shape shape = shape_of(object);
  if (shape.size() != 2 && shape.size() != 3) {
    return std::nullopt;
  }
  return ImageShape{.height = static_cast<std::size_t>(shape[0]),
                    .width = static_cast<std::size_t>(shape[1]),
                    .channels = shape.size() == 2 ? 1 : static_cast<std::size_t>(shape[2])};
}

inline std::uint8_t* pixels_of(py::handle array) {
  return reinterpret_cast<std::uint8_t*>(data_of(array));
}

// An image of one channel has no axis for it, as in ale-py and OpenCV.
inline py::object new_image(ImageShape shape) {
  const std::array sizes = {static_cast<npy_intp>(shape.height), static_cast<npy_intp>(shape.width),
                            static_cast<npy_intp>(shape.channels)};
  return new_array(NPY_UINT8, Shape(sizes).first(shape.channels == 1 ? 2 : 3));
}

}  // namespace fastenv::atari
