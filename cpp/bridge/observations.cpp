#include "bridge/observations.hpp"

#include <algorithm>
#include <stdexcept>

#include "ipc/doorbell.hpp"

namespace fastenv {
namespace {

// The source is read once, so both get the same bytes even if a simulator is still writing it.
// In pieces, so that the second copy finds the first in the nearest cache.
void copy_to_both(std::byte* first, std::byte* second, const std::byte* source, std::size_t count) {
  // With a constant bound, GCC would put a slower copy of its own in place of memcpy.
  const std::size_t stride = std::max<std::size_t>(1024, count / 1024);
  for (std::size_t at = 0; at < count; at += stride) {
    const std::size_t piece = std::min(stride, count - at);
    std::memcpy(first + at, source + at, piece);
    std::memcpy(second + at, first + at, piece);
  }
}

// For the usual `state.T`, where NumPy would make a call for each short row. The compiler
// vectorises the loop for a width that it knows.
template <std::size_t Known = 4>
void transpose(float* target, const float* source, std::size_t rows, std::size_t width) {
  if constexpr (Known != 0) {
    if (width != Known) {
      transpose<Known - 1>(target, source, rows, width);
      return;
    }
  }
  const std::size_t columns = Known != 0 ? Known : width;
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t column = 0; column < columns; ++column) {
      target[(row * columns) + column] = source[(column * rows) + row];
    }
  }
}

void copy_in_c_order(std::byte* target, int type, Shape shape, py::handle value) {
  PyArrayObject* array = as_array(value);
  const bool is_alike = PyArray_TYPE(array) == type && PyArray_ISNOTSWAPPED(array) &&
                        same_shape(shape_of(value), shape);
  if (is_alike && PyArray_IS_C_CONTIGUOUS(array)) {
    copy_bytes(target, data_of(value), static_cast<std::size_t>(PyArray_NBYTES(array)));
  } else if (is_alike && type == NPY_FLOAT && shape.size() == 2 && PyArray_ISFARRAY_RO(array)) {
    const auto width = static_cast<std::size_t>(shape[1]);
    transpose(reinterpret_cast<float*>(target), reinterpret_cast<const float*>(data_of(value)),
              static_cast<std::size_t>(shape[0]), width);
  } else {
    const py::object view = owned(
        PyArray_SimpleNewFromData(static_cast<int>(shape.size()), shape.data(), type, target));
    checked(PyArray_CopyInto(as_array(view), array));
  }
}

}  // namespace

Observations::Observations(const py::list& leaves, std::size_t rows, int descriptor) : rows_(rows) {
  std::size_t slot_bytes = 0;
  for (const py::handle description : leaves) {
    Leaf& leaf = leaves_.emplace_back();
    leaf.description = py::reinterpret_borrow<py::object>(description);
    leaf.path = description.attr("path");
    const py::object dtype = description.attr("dtype");
    if (dtype.is_none()) {
      ++objects_;
      continue;
    }
    leaf.type = dtype.attr("num").cast<int>();
    leaf.row_bytes = dtype.attr("itemsize").cast<std::size_t>();
    leaf.batch_shape.push_back(static_cast<npy_intp>(rows));
    for (const py::handle extent : description.attr("shape")) {
      leaf.batch_shape.push_back(extent.cast<npy_intp>());
      leaf.row_bytes *= extent.cast<std::size_t>();
    }
    leaf.is_large = leaf.row_bytes * rows >= kLeaseBytes;
    leaf.offset = slot_bytes;
    slot_bytes += ((leaf.row_bytes * rows) + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  slots_ = std::make_unique<Slots>(
      descriptor < 0 ? Descriptor() : Descriptor::duplicate(descriptor), slot_bytes,
      std::ranges::any_of(leaves_, &Leaf::is_large) ? 1 + kLeasableSlots : 1);
}

inline py::object Observations::Leaf::find(py::handle observation, py::handle runner) const {
  auto value = py::reinterpret_borrow<py::object>(observation);
  for (Py_ssize_t depth = 0; depth < PyTuple_GET_SIZE(path.ptr()); ++depth) {
    PyObject* child = PyObject_GetItem(value.ptr(), PyTuple_GET_ITEM(path.ptr(), depth));
    if (child == nullptr) {
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) {
        throw py::error_already_set();
      }
      PyErr_Clear();  // The runner looks again, and says what is missing.
      return runner.attr("find_leaf")(description, observation);
    }
    value = owned(child);
  }
  return value;
}

inline bool Observations::Leaf::is_exactly(py::handle value) const {
  if (!PyArray_CheckExact(value.ptr())) {
    return false;
  }
  PyArrayObject* array = as_array(value);
  return PyArray_TYPE(array) == type && PyArray_IS_C_CONTIGUOUS(array) &&
         PyArray_ISNOTSWAPPED(array) && same_shape(shape_of(value), Shape(batch_shape).subspan(1));
}

bool Observations::Leaf::try_store(py::handle value, std::byte* target) const {
  if (is_exactly(value)) {
    std::memcpy(target, data_of(value), row_bytes);
    return true;
  }
  const Shape row_shape = Shape(batch_shape).subspan(1);
  if (PyArray_CheckExact(value.ptr())) {
    PyArrayObject* array = as_array(value);
    if (!same_shape(shape_of(value), row_shape)) {
      return false;
    }
    const int own_type = PyArray_TYPE(array);
    const bool is_real =
        PyTypeNum_ISBOOL(own_type) || PyTypeNum_ISINTEGER(own_type) || PyTypeNum_ISFLOAT(own_type);
    const bool only_rounds = is_real && PyTypeNum_ISFLOAT(type);
    if (own_type != type && !only_rounds) {
      return false;  // The cast could lose value.
    }
    copy_in_c_order(target, type, row_shape, value);
    return true;
  }
  if (!row_shape.empty()) {
    return false;
  }
  if (plain_scalar_type(value) == type) {
    std::memcpy(target, scalar_data(value), row_bytes);
    return true;
  }
  if (type == NPY_INT64 && PyLong_CheckExact(value.ptr())) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    std::memcpy(target, &number, sizeof(number));
    return overflow == 0;
  }
  return false;
}

std::byte* Observations::place(std::uint32_t slot, const Leaf& leaf, std::size_t row) const {
  if (row >= rows_) {
    throw MalformedMessage();
  }
  return slots_->data(slot) + leaf.offset + (row * leaf.row_bytes);
}

void Observations::store(std::uint32_t slot, std::size_t row, py::handle observation,
                         py::handle runner) const {
  for (const Leaf& leaf : leaves_) {
    if (leaf.type == NPY_NOTYPE) {
      continue;
    }
    const py::object value = leaf.find(observation, runner);
    std::byte* target = place(0, leaf, row);
    std::byte* to_lease = slot != 0 && leaf.is_large ? place(slot, leaf, row) : nullptr;
    if (!leaf.is_exactly(value)) {
      if (!leaf.try_store(value, target) &&
          !leaf.try_store(runner.attr("fit_leaf")(leaf.description, value), target)) {
        throw std::logic_error("a cast observation still does not fit its space");
      }
      if (to_lease != nullptr) {
        std::memcpy(to_lease, target, leaf.row_bytes);
      }
    } else if (to_lease != nullptr) {
      copy_to_both(target, to_lease, data_of(value), leaf.row_bytes);
    } else {
      std::memcpy(target, data_of(value), leaf.row_bytes);
    }
  }
}

void Observations::store_block(std::size_t first, std::size_t rows, py::handle observations,
                               py::handle runner) const {
  if (first + rows > rows_) {
    throw MalformedMessage();
  }
  for (const Leaf& leaf : leaves_) {
    std::vector<npy_intp> shape = leaf.batch_shape;
    shape.at(0) = static_cast<npy_intp>(rows);
    py::object value = leaf.find(observations, runner);
    if (!PyArray_CheckExact(value.ptr()) || PyArray_TYPE(as_array(value)) != leaf.type ||
        !same_shape(shape_of(value), shape)) {
      value = runner.attr("fit_leaf")(leaf.description.attr("for_rows")(rows), value);
    }
    copy_in_c_order(place(0, leaf, first), leaf.type, shape, value);
  }
}

void Observations::repeat(std::uint32_t slot, std::size_t first, std::size_t rows) const {
  if (slot == 0) {
    return;
  }
  for (const Leaf& leaf : leaves_) {
    if (leaf.is_large) {
      std::memcpy(place(slot, leaf, first), place(0, leaf, first), rows * leaf.row_bytes);
    }
  }
}

void Observations::pack(std::span<const std::uint32_t> rows, Writer& packed) const {
  for (const Leaf& leaf : leaves_) {
    for (const std::uint32_t row : rows) {
      packed.append(place(0, leaf, row), leaf.row_bytes);
    }
  }
}

void Observations::unpack(std::uint32_t slot, std::span<const std::uint32_t> rows,
                          Bytes packed) const {
  Reader rest(packed);
  for (const Leaf& leaf : leaves_) {
    for (const std::uint32_t row : rows) {
      copy_bytes(place(0, leaf, row), rest.take(leaf.row_bytes).data(), leaf.row_bytes);
    }
  }
  if (!rest.done()) {
    throw MalformedMessage();
  }
  for (const std::uint32_t row : rows) {
    repeat(slot, row);
  }
}

py::list Observations::load_row(std::size_t row, const py::tuple& objects) const {
  py::list loaded;
  std::size_t position = 0;
  for (const Leaf& leaf : leaves_) {
    loaded.append(
        leaf.type == NPY_NOTYPE
            ? py::object(objects[position++])
            : copied_array(leaf.type, Shape(leaf.batch_shape).subspan(1), place(0, leaf, row)));
  }
  return loaded;
}

py::tuple Observations::objects(py::handle observation, py::handle runner) const {
  py::tuple found(objects_);
  std::size_t position = 0;
  for (const Leaf& leaf : leaves_) {
    if (leaf.type == NPY_NOTYPE) {
      found[position++] = leaf.find(observation, runner);
    }
  }
  return found;
}

// The owner is not an ndarray, so every view of the array keeps the lease alive.
py::object Observations::leased_array(const Leaf& leaf, std::uint32_t slot) {
  auto lease = std::make_unique<Slots::Lease>(slots_->lease(slot));
  std::byte* data = (*lease)->data() + leaf.offset;
  py::object owner = owned(PyCapsule_New(lease.get(), nullptr, [](PyObject* capsule) {
    delete static_cast<Slots::Lease*>(PyCapsule_GetPointer(capsule, nullptr));
  }));
  static_cast<void>(lease.release());  // NOLINT(*-unused-return-value): the capsule owns it now.
  py::object array = owned(PyArray_SimpleNewFromData(static_cast<int>(leaf.batch_shape.size()),
                                                     leaf.batch_shape.data(), leaf.type, data));
  checked(PyArray_SetBaseObject(as_array(array), owner.release().ptr()));
  return array;
}

py::object Observations::gathered_array(const Leaf& leaf, const Selection& rows) const {
  std::vector<npy_intp> shape = leaf.batch_shape;
  shape.front() = static_cast<npy_intp>(rows.size());
  py::object array = new_array(leaf.type, shape);
  for (std::size_t position = 0; position < rows.size(); ++position) {
    copy_bytes(data_of(array) + (position * leaf.row_bytes), place(0, leaf, rows[position]),
               leaf.row_bytes);
  }
  return array;
}

py::list Observations::load(std::uint32_t slot, const Batch& batch, const Selection& rows,
                            Codec& codec) {
  std::vector<py::tuple> rows_of_objects;
  for (std::size_t position = 0; has_objects() && position < rows.size(); ++position) {
    rows_of_objects.emplace_back(codec.decode(batch.values[rows[position]].objects));
  }
  py::list loaded(leaves_.size());
  std::size_t position = 0;
  for (std::size_t index = 0; index < leaves_.size(); ++index) {
    const Leaf& leaf = leaves_[index];
    if (leaf.type == NPY_NOTYPE) {
      py::list column;
      for (const py::tuple& row : rows_of_objects) {
        column.append(row[position]);
      }
      loaded[index] = column;
      ++position;
    } else if (!rows.is_whole()) {
      loaded[index] = gathered_array(leaf, rows);
    } else if (slot != 0 && leaf.is_large) {
      loaded[index] = leased_array(leaf, slot);
    } else {
      loaded[index] = copied_array(leaf.type, leaf.batch_shape, place(0, leaf, 0));
    }
  }
  return loaded;
}

}  // namespace fastenv
