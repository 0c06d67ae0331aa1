// A batch's encoded infos, in the two forms that SB3 and Gymnasium return.
#pragma once

#include <utility>
#include <vector>

#include "batch/batch.hpp"
#include "bridge/codec/codec.hpp"
#include "bridge/python.hpp"

namespace fastenv {

// A missing info is an empty one.
inline py::object decode_info(Codec& codec, Bytes info) {
  return info.empty() ? owned(PyDict_New()) : codec.decode(info);
}

// SB3's and Tianshou's form: a dict a row.
class InfoRows {
 public:
  py::list step_infos(const Batch& batch, Codec& codec) const;
  static void replace_reset_infos(const Batch& batch, Codec& codec, const py::object& infos);
  // What each row's last step or reset gave, with nothing added.
  static py::list own_infos(const Batch& batch, const Selection& rows, Codec& codec);

 private:
  py::object truncated_key_ = interned("TimeLimit.truncated");
  py::object final_key_ = interned("terminal_observation");
};

// Gymnasium's form: for each key an array over the rows, and a mask under "_key".
class InfoColumns {
 public:
  // `merge(rows, values, row_count)` makes the column for values that differ in type or shape.
  explicit InfoColumns(py::object merge) : merge_(std::move(merge)) {}

  py::dict build(const Batch& batch, const Selection& rows, Codec& codec);

 private:
  struct Cell {
    std::uint32_t row;
    Bytes value;
  };
  struct Column {
    Bytes encoded_key;
    py::object key;
    std::vector<Cell> cells;
  };
  class Table;

  py::dict finish(const Table& table, Codec& codec, int depth);
  py::object values_of(const Column& column, Codec& codec, int depth);
  [[nodiscard]] py::object uniform_array(const std::vector<Cell>& cells) const;
  [[nodiscard]] py::object object_array(const std::vector<Cell>& cells, Codec& codec) const;
  py::object mask_key(const py::object& key);

  py::object merge_;
  py::dict mask_keys_;
  npy_intp rows_ = 0;
};

}  // namespace fastenv
