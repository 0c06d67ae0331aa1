// The methods of the wrappers that grey and resize frames. All return new arrays, as they do.
#pragma once

#include <utility>

#include "bridge/python.hpp"
#include "fusion/atari/area_resize.hpp"
#include "fusion/callable.hpp"

namespace fastenv::atari {

// These return the image, or a str: the reason why Python must do the work.
py::object to_opencv_grey(py::handle rgb);
py::object to_gymnasium_grey(py::handle rgb);
py::object resized(AreaResize& kernel, py::handle image);

// `cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)`, or a str as above.
class Resizer {
 public:
  // `find_kernel(shape, width, height)` returns an AreaResize that agrees with OpenCV, or a str.
  explicit Resizer(py::object find_kernel) : find_kernel_(std::move(find_kernel)) {}

  py::object operator()(py::handle image, py::handle width, py::handle height);
  py::object operator()(py::handle image, py::handle size);

 private:
  py::object find_kernel_;

  // The last answer, and its question.
  py::object found_;
  AreaResize* kernel_ = nullptr;
  ImageShape shape_;
  py::object width_;
  py::object height_;
};

// AtariPreprocessing._get_obs
class PoolAndResize : public fusion::Callable {
 public:
  PoolAndResize(py::object wrapper, py::object find_kernel)
      : wrapper_(std::move(wrapper)), resize_(std::move(find_kernel)) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  py::object wrapper_;
  Resizer resize_;

  struct {
    py::object frame_skip = interned("frame_skip");
    py::object grayscale_newaxis = interned("grayscale_newaxis");
    py::object grayscale_obs = interned("grayscale_obs");
    py::object obs_buffer = interned("obs_buffer");
    py::object scale_obs = interned("scale_obs");
    py::object screen_size = interned("screen_size");
  } names_;
};

// WarpFrame.observation
class Warp : public fusion::Callable {
 public:
  Warp(py::object wrapper, py::object find_kernel)
      : wrapper_(std::move(wrapper)), resize_(std::move(find_kernel)) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  py::object wrapper_;
  Resizer resize_;
  py::object width_ = interned("width");
  py::object height_ = interned("height");
};

// ResizeObservation.observation. Some releases reshape the result to fit `space`, else None.
class Shrink : public fusion::Callable {
 public:
  Shrink(py::object wrapper, py::object find_kernel, py::object space)
      : wrapper_(std::move(wrapper)), resize_(std::move(find_kernel)), space_(std::move(space)) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  py::object wrapper_;
  Resizer resize_;
  py::object space_;
  py::object cv2_shape_ = interned("cv2_shape");
  py::object shape_ = interned("shape");
  py::object reshape_ = interned("reshape");
};

// GrayscaleObservation.observation
class Grey : public fusion::Callable {
 public:
  explicit Grey(bool keeps_axis) : keeps_axis_(keeps_axis) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  bool keeps_axis_;
};

}  // namespace fastenv::atari
