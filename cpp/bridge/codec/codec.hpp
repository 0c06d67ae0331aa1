// Python values to bytes and back, for actions, infos and calls.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <utility>

#include "bridge/codec/value_format.hpp"
#include "bridge/python.hpp"
#include "ipc/wire.hpp"

namespace fastenv {

// Exact built-in and NumPy types are written directly. Between processes the rest is pickled;
// within one it is held aside, so that it need not be picklable. No message depends on an earlier
// one, so a lost or discarded message does no harm.
class Codec {
 public:
  static std::shared_ptr<Codec> between_processes(py::object dumps, py::object loads);
  static std::shared_ptr<Codec> within_process(py::object copy);

  // Writes the value as it is now: later changes to it do not show.
  void encode(Writer& writer, py::handle value);
  // As encode(), for any kind of dict. It is decoded as a plain one.
  void encode_dict(Writer& writer, py::handle dict);
  // Within a process, passes on the object itself.
  void share(Writer& writer, py::handle value);

  // A value as it once was, which can be written again.
  struct Frozen {
    Writer bytes;
    py::object copy;  // Instead, if the bytes refer to held objects.
  };
  void encode_and_freeze(Writer& writer, py::handle value, Frozen& frozen);
  void encode_again(Writer& writer, const Frozen& frozen);

  py::object decode(Reader& reader, int depth = 0);
  py::object decode(Bytes bytes) {
    Reader reader(bytes);
    return decode(reader);
  }
  // As decode(), and faster for a discrete action that it has seen before.
  py::object decode_action(Reader& reader) {
    Reader rest = reader;
    if (rest.rest().size() >= 2 + sizeof(std::uint64_t) && rest.get<Tag>() == Tag::kScalar &&
        rest.get<std::uint8_t>() == NPY_INT64) {
      if (const auto value = rest.get<std::uint64_t>(); value < kCachedInts && small_ints_[value]) {
        reader = rest;
        return small_ints_[value];
      }
    }
    return decode(reader);
  }

  // Held objects last until they are dropped. They are numbered, and held() is the next number.
  [[nodiscard]] std::size_t held() const { return first_held_ + held_.size(); }
  [[nodiscard]] bool holds_any() const { return !held_.empty(); }
  void drop_held(std::size_t from = 0);
  void drop_held_before(std::size_t number);

 private:
  static constexpr std::size_t kCachedKeys = 256;
  static constexpr std::size_t kCachedInts = 64;

  [[nodiscard]] bool write(Writer& writer, py::handle value, int depth);
  [[nodiscard]] bool write_sequence(Writer& writer, py::handle sequence, Tag tag, int depth);
  template <typename WriteItem>
  [[nodiscard]] bool write_dict(Writer& writer, py::handle dict, const WriteItem& write_item);
  void write_other(Writer& writer, py::handle value);
  void hold(Writer& writer, py::object value);

  py::object decode_scalar(const Numbers& numbers);
  py::object decode_key(Bytes text);
  py::object decode_sequence(Reader& reader, Tag tag, int depth);
  py::object decode_dict(Reader& reader, int depth);

  py::object dumps_;
  py::object loads_;
  py::object copy_;
  std::deque<py::object> held_;
  std::size_t first_held_ = 0;
  std::array<py::object, kCachedKeys> keys_;  // Interned and hashed once, not on every step.
  std::array<py::object, kCachedInts> small_ints_;
};

}  // namespace fastenv
