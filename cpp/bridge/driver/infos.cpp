#include "bridge/driver/infos.hpp"

#include <algorithm>
#include <array>
#include <string_view>

namespace fastenv {
namespace {

template <std::size_t Size>
constexpr auto encoded_key(std::string_view text) {
  std::array<std::byte, Size + 2> bytes{std::byte{static_cast<std::uint8_t>(Tag::kKey)},
                                        std::byte{Size}};
  std::ranges::transform(text, bytes.begin() + 2,
                         [](char letter) { return static_cast<std::byte>(letter); });
  return bytes;
}

constexpr auto kFinalObsKey = encoded_key<9>("final_obs");
constexpr auto kFinalInfoKey = encoded_key<10>("final_info");
constexpr std::array<std::byte, 5> kEmptyDict{std::byte{static_cast<std::uint8_t>(Tag::kDict)}};
constexpr std::size_t kMaxMaskKeys = 4096;

Tag tag_of(Bytes value) { return static_cast<Tag>(value.front()); }

bool same_bytes(Bytes left, Bytes right) {
  return left.size() == right.size() && std::memcmp(left.data(), right.data(), left.size()) == 0;
}

bool is_mask(py::handle value, npy_intp rows) {
  return PyArray_CheckExact(value.ptr()) && PyArray_TYPE(as_array(value)) == NPY_BOOL &&
         std::ranges::equal(shape_of(value), Shape(&rows, 1));
}

// A mask may share its name with another, or with an env's own key. Gymnasium then merges them.
void put_column(py::handle infos, py::handle key, py::handle column, npy_intp rows) {
  const py::handle earlier = PyDict_SetDefault(infos.ptr(), key.ptr(), column.ptr());
  if (!earlier) {
    throw py::error_already_set();
  }
  if (!earlier.is(column)) {
    const bool are_masks = is_mask(earlier, rows) && is_mask(column, rows);
    set_item(infos, key, are_masks ? earlier | column : py::reinterpret_borrow<py::object>(column));
  }
}

}  // namespace

py::list InfoRows::step_infos(const Batch& batch, Codec& codec) const {
  py::list infos(batch.rows());
  for (std::size_t row = 0; row < batch.rows(); ++row) {
    const RowValues& values = batch.values[row];
    py::object info = decode_info(codec, values.step_info);
    const bool timed_out = batch.truncated[row] != 0 && batch.terminated[row] == 0;
    set_item(info, truncated_key_, timed_out ? Py_True : Py_False);
    if (!values.final_observation.empty()) {
      set_item(info, final_key_, codec.decode(values.final_observation));
    }
    PyList_SET_ITEM(infos.ptr(), static_cast<Py_ssize_t>(row), info.release().ptr());
  }
  return infos;
}

py::list InfoRows::own_infos(const Batch& batch, const Selection& rows, Codec& codec) {
  py::list infos;
  for (std::size_t position = 0; position < rows.size(); ++position) {
    const RowValues& values = batch.values[rows[position]];
    const Bytes info = values.reset_info.empty() ? values.step_info : values.reset_info;
    infos.append(decode_info(codec, info));
  }
  return infos;
}

void InfoRows::replace_reset_infos(const Batch& batch, Codec& codec, const py::object& infos) {
  for (std::size_t row = 0; row < batch.rows(); ++row) {
    if (batch.was_reset[row] != 0) {
      infos[py::int_(row)] = decode_info(codec, batch.values[row].reset_info);
    }
  }
}

// Sorts the items of many encoded dicts by key, in the order that keys are first seen.
class InfoColumns::Table {
 public:
  Table(Codec& codec, std::size_t rows) : codec_(&codec), rows_(rows) {}

  void add(std::uint32_t row, Bytes key, Bytes value) {
    // Envs nearly always give the same keys in the same order.
    if (next_ >= columns_.size() || !same_bytes(columns_[next_].encoded_key, key)) {
      next_ = find(key);
    }
    columns_[next_].cells.push_back({.row = row, .value = value});
    next_ = next_ + 1 == columns_.size() ? 0 : next_ + 1;
  }

  void add_items(std::uint32_t row, Bytes dict) {
    if (dict.empty()) {
      return;
    }
    Reader reader(dict);
    if (reader.get<Tag>() != Tag::kDict) {
      throw MalformedMessage();
    }
    for (auto count = reader.get<std::uint32_t>(); count > 0; --count) {
      const Bytes key = skip_value(reader);
      add(row, key, skip_value(reader));
    }
  }

  [[nodiscard]] const std::vector<Column>& columns() const { return columns_; }

 private:
  std::size_t find(Bytes encoded) {
    py::object key = codec_->decode(encoded);
    const py::int_ unused(columns_.size());
    PyObject* index = PyDict_SetDefault(indices_.ptr(), key.ptr(), unused.ptr());
    if (index == nullptr) {
      throw py::error_already_set();
    }
    const std::size_t found = PyLong_AsSize_t(index);
    if (found == columns_.size()) {
      columns_.push_back({.encoded_key = encoded, .key = std::move(key), .cells = {}});
      columns_.back().cells.reserve(rows_);
    }
    return found;
  }

  Codec* codec_;
  std::size_t rows_;
  std::vector<Column> columns_;
  py::dict indices_;
  std::size_t next_ = 0;
};

py::dict InfoColumns::build(const Batch& batch, const Selection& rows, Codec& codec) {
  if (!batch.has_values) {
    return {};
  }
  rows_ = static_cast<npy_intp>(rows.size());
  Table table(codec, rows.size());
  for (std::uint32_t row = 0; row < rows.size(); ++row) {
    const RowValues& values = batch.values[rows[row]];
    if (values.final_observation.empty()) {
      table.add_items(row, values.step_info);
    } else {
      table.add(row, kFinalObsKey, values.final_observation);
      table.add(row, kFinalInfoKey, values.step_info.empty() ? kEmptyDict : values.step_info);
    }
    table.add_items(row, values.reset_info);
  }
  return finish(table, codec, 0);
}

py::dict InfoColumns::finish(const Table& table, Codec& codec, int depth) {
  py::dict infos;
  for (const Column& column : table.columns()) {
    const py::object mask = zeroed_array(NPY_BOOL, {&rows_, 1});
    for (const Cell& cell : column.cells) {
      data_of(mask)[cell.row] = std::byte{1};
    }
    put_column(infos, column.key, values_of(column, codec, depth), rows_);
    put_column(infos, mask_key(column.key), mask, rows_);
  }
  return infos;
}

py::object InfoColumns::values_of(const Column& column, Codec& codec, int depth) {
  const std::vector<Cell>& cells = column.cells;
  if (same_bytes(column.encoded_key, kFinalObsKey)) {
    return object_array(cells, codec);
  }
  if (py::object array = uniform_array(cells)) {
    return array;
  }
  const auto all_are = [&](auto... tags) {
    return std::ranges::all_of(
        cells, [&](const Cell& cell) { return ((tag_of(cell.value) == tags) || ...); });
  };
  if (all_are(Tag::kDict) && depth < kMaxReadDepth) {
    Table table(codec, cells.size());
    for (const Cell& cell : cells) {
      table.add_items(cell.row, cell.value);
    }
    return finish(table, codec, depth + 1);
  }
  if (all_are(Tag::kKey, Tag::kText, Tag::kBytes, Tag::kList, Tag::kTuple, Tag::kNone)) {
    return object_array(cells, codec);
  }
  py::list rows;
  py::list values;
  for (const Cell& cell : cells) {
    rows.append(cell.row);
    values.append(codec.decode(cell.value));
  }
  return merge_(rows, values, rows_);
}

// Returns nothing unless all values are numbers of one type, or arrays of one type and shape.
py::object InfoColumns::uniform_array(const std::vector<Cell>& cells) const {
  const Bytes first = cells.front().value;
  Reader reader(first);
  const auto tag = reader.get<Tag>();
  if (tag == Tag::kTrue || tag == Tag::kFalse) {
    py::object array = zeroed_array(NPY_BOOL, {&rows_, 1});
    for (const Cell& cell : cells) {
      if (tag_of(cell.value) != Tag::kTrue && tag_of(cell.value) != Tag::kFalse) {
        return {};
      }
      data_of(array)[cell.row] = tag_of(cell.value) == Tag::kTrue ? std::byte{1} : std::byte{0};
    }
    return array;
  }
  int type = tag == Tag::kInt ? NPY_INT64 : NPY_DOUBLE;
  std::size_t row_bytes = sizeof(double);
  std::array<npy_intp, kMaxRank + 1> shape{rows_};
  std::size_t rank = 1;
  if (tag == Tag::kScalar || tag == Tag::kArray) {
    const Numbers numbers(reader, tag);
    if (tag == Tag::kScalar && numbers.type == NPY_BOOL) {
      return {};  // Gymnasium keeps NumPy's bools as objects.
    }
    type = numbers.type;
    row_bytes = numbers.data.size();
    std::ranges::copy(numbers.shape(), shape.begin() + 1);
    rank += numbers.rank;
  } else if (tag != Tag::kInt && tag != Tag::kFloat) {
    return {};
  }
  // What precedes the data is the tag, the type and the shape.
  const Bytes header = first.first(first.size() - row_bytes);
  py::object array = zeroed_array(type, {shape.data(), rank});
  for (const Cell& cell : cells) {
    if (cell.value.size() != first.size() ||
        !(header.size() == 1 ? cell.value[0] == header[0]
                             : same_bytes(cell.value.first(header.size()), header))) {
      return {};
    }
    copy_bytes(data_of(array) + (cell.row * row_bytes), cell.value.data() + header.size(),
               row_bytes);
  }
  return array;
}

py::object InfoColumns::object_array(const std::vector<Cell>& cells, Codec& codec) const {
  py::object array = owned(PyArray_EMPTY(1, &rows_, NPY_OBJECT, 0));  // Filled with None.
  auto* items = reinterpret_cast<PyObject**>(data_of(array));
  for (const Cell& cell : cells) {
    Py_XDECREF(std::exchange(items[cell.row], codec.decode(cell.value).release().ptr()));
  }
  return array;
}

py::object InfoColumns::mask_key(const py::object& key) {
  const bool is_text = PyUnicode_CheckExact(key.ptr());
  if (PyObject* known = is_text ? PyDict_GetItem(mask_keys_.ptr(), key.ptr()) : nullptr) {
    return py::reinterpret_borrow<py::object>(known);
  }
  py::object name = py::str("_{}").format(key);
  if (is_text && mask_keys_.size() < kMaxMaskKeys) {
    set_item(mask_keys_, key, name);
  }
  return name;
}

}  // namespace fastenv
