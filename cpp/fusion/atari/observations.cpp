#include "fusion/atari/observations.hpp"

#include <algorithm>
#include <array>

#include "fusion/atari/images.hpp"
#include "fusion/atari/objects.hpp"

namespace fastenv::atari {
namespace {

constexpr const char* kOddImage = "its image is not a plain uint8 array of the usual shape";
constexpr const char* kOddArguments = "it was called with unusual arguments";

bool is_reason(py::handle result) { return PyUnicode_CheckExact(result.ptr()); }

template <typename Convert>
py::object to_grey(py::handle rgb, const Convert& convert) {
  const std::optional<ImageShape> shape = image_shape(rgb);
  if (!shape || shape->channels != 3 || shape->size() == 0) {
    return py::str(kOddImage);
  }
  py::object grey = new_image({.height = shape->height, .width = shape->width, .channels = 1});
  convert(pixels_of(rgb), *shape, pixels_of(grey));
  return grey;
}

// `image[..., None]`. A reason is passed on.
py::object with_last_axis(py::object image) {
  if (is_reason(image)) {
    return image;
  }
  std::array<npy_intp, 4> sizes = {1, 1, 1, 1};
  std::ranges::copy(shape_of(image), sizes.begin());
  PyArray_Dims dimensions{.ptr = sizes.data(), .len = PyArray_NDIM(as_array(image)) + 1};
  return owned(PyArray_Newshape(as_array(image), &dimensions, NPY_CORDER));
}

// `image.astype(np.float32) / 255.0`
py::object scaled(py::handle image) {
  py::object result = new_array(NPY_FLOAT32, shape_of(image));
  std::transform(pixels_of(image), pixels_of(image) + PyArray_NBYTES(as_array(image)),
                 reinterpret_cast<float*>(data_of(result)),
                 [](std::uint8_t value) { return static_cast<float>(value) / 255.0F; });
  return result;
}

}  // namespace

py::object to_opencv_grey(py::handle rgb) { return to_grey(rgb, grey_like_opencv); }

py::object to_gymnasium_grey(py::handle rgb) { return to_grey(rgb, grey_like_gymnasium); }

py::object resized(AreaResize& kernel, py::handle image) {
  if (image_shape(image) != kernel.from()) {
    return py::str(kOddImage);
  }
  py::object result = new_image(kernel.to());
  kernel.apply(pixels_of(image), pixels_of(result));
  return result;
}

py::object Resizer::operator()(py::handle image, py::handle width, py::handle height) {
  const std::optional<ImageShape> shape = image_shape(image);
  if (!shape) {
    return py::str(kOddImage);
  }
  if (*shape != shape_ || !width.is(width_) || !height.is(height_)) {
    found_ = find_kernel_(image.attr("shape"), width, height);
    kernel_ = is_reason(found_) ? nullptr : found_.cast<AreaResize*>();
    shape_ = *shape;
    width_ = py::reinterpret_borrow<py::object>(width);
    height_ = py::reinterpret_borrow<py::object>(height);
  }
  return kernel_ == nullptr ? found_ : resized(*kernel_, image);
}

py::object Resizer::operator()(py::handle image, py::handle size) {
  if (!PyTuple_CheckExact(size.ptr()) || PyTuple_GET_SIZE(size.ptr()) != 2) {
    return py::str("its size is not a tuple of two");
  }
  return (*this)(image, PyTuple_GET_ITEM(size.ptr(), 0), PyTuple_GET_ITEM(size.ptr(), 1));
}

py::object PoolAndResize::call(py::handle arguments, py::handle /*keywords*/) {
  if (PyTuple_GET_SIZE(arguments.ptr()) != 0) {
    return py::str(kOddArguments);
  }
  const py::object buffers = attribute(wrapper_, names_.obs_buffer);
  const py::object newest = buffers[py::int_(0)];
  if (attribute(wrapper_, names_.frame_skip) > py::int_(1)) {
    const py::object older = buffers[py::int_(1)];
    if (!is_byte_array(newest) || !is_byte_array(older) ||
        !same_shape(shape_of(newest), shape_of(older))) {
      return py::str(kOddImage);
    }
    // If the resize then declines, Python takes the maximum again, which changes nothing.
    maximum(pixels_of(newest), pixels_of(older),
            static_cast<std::size_t>(PyArray_NBYTES(as_array(newest))), pixels_of(newest));
  }
  py::object image = resize_(newest, attribute(wrapper_, names_.screen_size));
  if (!is_reason(image) && is_true(attribute(wrapper_, names_.scale_obs))) {
    image = scaled(image);
  }
  const bool adds_axis = is_true(attribute(wrapper_, names_.grayscale_obs)) &&
                         is_true(attribute(wrapper_, names_.grayscale_newaxis));
  return adds_axis ? with_last_axis(image) : image;
}

py::object Warp::call(py::handle arguments, py::handle /*keywords*/) {
  if (PyTuple_GET_SIZE(arguments.ptr()) != 1) {
    return py::str(kOddArguments);
  }
  const py::object grey = to_opencv_grey(PyTuple_GET_ITEM(arguments.ptr(), 0));
  return with_last_axis(resize_(grey, attribute(wrapper_, width_), attribute(wrapper_, height_)));
}

py::object Shrink::call(py::handle arguments, py::handle /*keywords*/) {
  if (PyTuple_GET_SIZE(arguments.ptr()) != 1) {
    return py::str(kOddArguments);
  }
  const py::object image =
      resize_(PyTuple_GET_ITEM(arguments.ptr(), 0), attribute(wrapper_, cv2_shape_));
  return is_reason(image) || space_.is_none() ? image
                                              : invoke(image, reshape_, attribute(space_, shape_));
}

py::object Grey::call(py::handle arguments, py::handle /*keywords*/) {
  if (PyTuple_GET_SIZE(arguments.ptr()) != 1) {
    return py::str(kOddArguments);
  }
  const py::object image = to_gymnasium_grey(PyTuple_GET_ITEM(arguments.ptr(), 0));
  return keeps_axis_ ? with_last_axis(image) : image;
}

}  // namespace fastenv::atari
