// The Stepper's handling of a block: a batched env, whose rows travel as whole arrays.
#include <stdexcept>
#include <utility>

#include "bridge/worker/calling.hpp"
#include "bridge/worker/stepper.hpp"

namespace fastenv {
namespace {

bool is_column(py::handle value, npy_intp rows) {
  return is_plain_array(value) && same_shape(shape_of(value), {&rows, 1}) &&
         PyArray_ISCARRAY_RO(as_array(value)) && PyArray_DESCR(as_array(value))->kind != 'c';
}

bool is_flags(py::handle value, npy_intp rows) {
  return is_column(value, rows) && PyArray_TYPE(as_array(value)) == NPY_BOOL;
}

bool is_block_step(py::handle result, npy_intp rows) {
  return is_result(result, 5) && is_column(item(result, 1), rows) &&
         is_flags(item(result, 2), rows) && is_flags(item(result, 3), rows);
}

// As floats if they are, and otherwise as doubles.
void write_rewards(Writer& reply, py::handle column, std::size_t rows) {
  const int type = PyArray_TYPE(as_array(column));
  const py::object reals = type == NPY_FLOAT || type == NPY_DOUBLE
                               ? py::reinterpret_borrow<py::object>(column)
                               : owned(PyArray_Cast(as_array(column), NPY_DOUBLE));
  reply.put(static_cast<std::uint8_t>(type));
  reply.sized(
      [&] { reply.append(data_of(reals), rows * item_size(PyArray_TYPE(as_array(reals)))); });
}

// A NumPy bool may be any byte, as in a view of C memory.
void write_flags(Writer& reply, py::handle column, std::size_t rows) {
  std::byte* target = reply.extend(rows);
  const std::byte* flags = data_of(column);
  for (std::size_t row = 0; row < rows; ++row) {
    target[row] = static_cast<std::byte>(flags[row] != std::byte{0});
  }
}

}  // namespace

void Stepper::obey_as_block(Turn& turn, Command order, const py::object& value) {
  Member& member = member_of(turn.env_id);
  if (order == Command::kStep) {
    const py::object block = member.env;
    write_block_step(turn, block, call_method(step_name_, block, value));
  } else if (order == Command::kAbort) {
    write_block_step(turn, py::object(member.env), value);
    turn.draft.flags |= flag::kTerminated;
  } else if (order == Command::kReset) {
    reset(turn, member, value);
  } else {
    show_block(turn, value.is_none() ? py::object() : at(value, 0), py::none());
  }
}

void Stepper::write_block_step(Turn& turn, py::handle block, py::object result) {
  const std::uint32_t rows = rows_of(turn.env_id);
  if (!is_block_step(result, rows)) {
    result = block.attr("read_step")(result);
    if (!is_block_step(result, rows)) {
      throw std::logic_error("a converted result is still malformed");
    }
  }
  turn.field(flag::kStepped, [&] {
    write_rewards(*turn.reply, item(result, 1), rows);
    write_flags(*turn.reply, item(result, 2), rows);
    write_flags(*turn.reply, item(result, 3), rows);
  });
  write_info(turn, flag::kStepInfo, item(result, 4));
  show_block(turn, item(result, 0), py::none());
}

void Stepper::write_block_reset(Turn& turn, py::handle result) {
  if (!is_result(result, 3) || !is_flags(item(result, 0), rows_of(turn.env_id))) {
    throw std::logic_error("a block's reset must give a mask, observations and infos");
  }
  turn.draft.flags |= flag::kReset;
  write_info(turn, flag::kResetInfo, item(result, 2));
  show_block(turn, item(result, 1), item(result, 0));
}

// With no observations, it shows the last ones again.
void Stepper::show_block(Turn& turn, py::handle shown, py::handle reset_mask) {
  const std::uint32_t first = first_row(turn.env_id);
  const std::uint32_t rows = rows_of(turn.env_id);
  if (shown) {
    observations().store_block(first, rows, shown, runner_);
  }
  observations().repeat(turn.slot, first, rows);
  turn.field(flag::kResult, [&] {
    turn.reply->put(first, rows);
    if (!reset_mask.is_none()) {
      write_flags(*turn.reply, reset_mask, rows);
    }
  });
}

}  // namespace fastenv
