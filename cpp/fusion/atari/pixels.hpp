// Operations on 8-bit images in C order. Nothing here touches Python.
//
// Most rows of an Atari screen equal the row above, so results are computed for the other rows
// and copied downwards. No result depends on an earlier image.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace fastenv::atari {

struct ImageShape {
  std::size_t height = 0;
  std::size_t width = 0;
  std::size_t channels = 0;

  [[nodiscard]] std::size_t row_size() const { return width * channels; }
  [[nodiscard]] std::size_t size() const { return height * row_size(); }
  bool operator==(const ImageShape&) const = default;
};

// Maps a screen's colour indices to grey or RGB. ale-py does not expose its palette, so each
// colour is learnt from the first image that ale-py draws with it.
class Palette {
 public:
  static constexpr std::size_t kScreenWidth = 160;

  Palette() { colours_.fill(kUnknown); }

  // `shape` is that of `image`: kScreenWidth wide, with one or three channels, the same number in
  // all calls. Returns false, with `image` unspecified, if a colour has not been learnt.
  bool draw(const std::uint8_t* indices, ImageShape shape, std::uint8_t* image) const;
  void learn(const std::uint8_t* indices, ImageShape shape, const std::uint8_t* image);

 private:
  static constexpr std::uint32_t kUnknown = 0xff000000;

  template <std::size_t kChannels>
  bool draw_rows(const std::uint8_t* indices, std::size_t height, std::uint8_t* image) const;

  std::array<std::uint32_t, 256> colours_{};  // The channels are the low bytes.
};

// `result` may be `first`.
void maximum(const std::uint8_t* first, const std::uint8_t* second, std::size_t size,
             std::uint8_t* result);

// OpenCV's COLOR_RGB2GRAY. `shape` is that of `rgb`.
void grey_like_opencv(const std::uint8_t* rgb, ImageShape shape, std::uint8_t* grey);

// Gymnasium's GrayscaleObservation. `shape` is that of `rgb`.
void grey_like_gymnasium(const std::uint8_t* rgb, ImageShape shape, std::uint8_t* grey);

}  // namespace fastenv::atari
