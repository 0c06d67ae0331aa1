// Reads an emulator's picture, through ale-py's Python methods. Nothing of ale-py is linked.
#pragma once

#include <cstdint>
#include <utility>

#include "bridge/python.hpp"
#include "fusion/atari/pixels.hpp"

namespace fastenv::atari {

enum class Colours : std::uint8_t { kGrey = 1, kRgb = 3 };  // The number of channels.

// Gives what getScreenGrayscale and getScreenRGB give, from the colour indices of getScreen.
class Screen {
 public:
  // `ale` is an ALEInterface whose methods are ale-py's own.
  explicit Screen(py::object ale) : ale_(std::move(ale)) {}

  [[nodiscard]] const py::object& ale() const { return ale_; }

  // Notices a newly loaded ROM. It must precede a read if unknown code has run since the last.
  void refresh();

  py::object read(Colours colours);

  // Returns false, having done nothing, unless `image` has the shape and layout that `read` gives.
  bool read_into(Colours colours, py::handle image);

  // The name of ale-py's own method.
  [[nodiscard]] py::handle method(Colours colours) const {
    return colours == Colours::kGrey ? get_grey_ : get_rgb_;
  }

 private:
  [[nodiscard]] ImageShape shape(Colours colours) const;
  void draw(Colours colours, py::handle image);

  py::object ale_;
  py::object indices_;
  py::object rom_file_ = py::none();  // The ROM's television standard decides the palette.
  Palette grey_;
  Palette rgb_;

  py::object get_indices_ = ale_.attr("getScreen");
  py::object get_grey_ = interned("getScreenGrayscale");
  py::object get_rgb_ = interned("getScreenRGB");
  py::object get_string_ = ale_.attr("getString");
  py::object rom_file_key_ = interned("rom_file");
};

}  // namespace fastenv::atari
