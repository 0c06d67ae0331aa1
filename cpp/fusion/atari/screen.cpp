#include "fusion/atari/screen.hpp"

#include <stdexcept>

#include "fusion/atari/images.hpp"
#include "fusion/atari/objects.hpp"

namespace fastenv::atari {

void Screen::refresh() {
  py::object rom_file = call_function(get_string_, rom_file_key_);
  if (are_equal(rom_file, rom_file_)) {
    return;
  }
  py::object indices = call_function(get_indices_).attr("copy")();
  const std::optional<ImageShape> found = image_shape(indices);
  if (!found || found->channels != 1 || found->width != Palette::kScreenWidth) {
    throw std::runtime_error("ale-py's getScreen() gave no Atari screen; pass fuse=False");
  }
  indices_ = std::move(indices);
  rom_file_ = std::move(rom_file);
  grey_ = rgb_ = Palette();
}

ImageShape Screen::shape(Colours colours) const {
  return {.height = static_cast<std::size_t>(shape_of(indices_)[0]),
          .width = Palette::kScreenWidth,
          .channels = static_cast<std::size_t>(colours)};
}

py::object Screen::read(Colours colours) {
  py::object image = new_image(shape(colours));
  draw(colours, image);
  return image;
}

bool Screen::read_into(Colours colours, py::handle image) {
  if (image_shape(image) != shape(colours) ||
      shape_of(image).size() != (colours == Colours::kGrey ? 2 : 3)) {
    return false;
  }
  draw(colours, image);
  return true;
}

void Screen::draw(Colours colours, py::handle image) {
  call_function(get_indices_, indices_);
  Palette& palette = colours == Colours::kGrey ? grey_ : rgb_;
  if (!palette.draw(pixels_of(indices_), shape(colours), pixels_of(image))) {
    invoke(ale_, method(colours), image);
    palette.learn(pixels_of(indices_), shape(colours), pixels_of(image));
  }
}

}  // namespace fastenv::atari
