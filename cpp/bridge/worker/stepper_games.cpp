// The Stepper's handling of an env that owns several rows.
#include <stdexcept>
#include <utility>

#include "bridge/worker/calling.hpp"
#include "bridge/worker/stepper.hpp"

namespace fastenv {

// Gives each of a game's rows a record. With None for `entries`, every entry is None.
template <typename Write>
void Stepper::for_each_row(Turn& turn, py::handle entries, const Write& write) {
  const std::uint32_t first = first_row(turn.env_id);
  const std::uint32_t count = rows_of(turn.env_id);
  if (!entries.is_none() && py::len(entries) != count) {
    throw std::logic_error("a game must give one entry for each of its rows");
  }
  for (std::uint32_t index = 0; index < count; ++index) {
    turn.next_record(first + index);
    write(entries.is_none() ? py::none() : at(entries, index), index);
  }
  turn.next_record(turn.env_id, flag::kGame);
}

void Stepper::obey_as_game(Turn& turn, Command order, unsigned modifiers, const py::object& value) {
  Member& member = member_of(turn.env_id);
  bool is_over = true;
  if (order == Command::kReset) {
    reset(turn, member, value);
    return;
  }
  if (order == Command::kKeep) {
    for_each_row(turn, value.is_none() ? value : at(value, 0), [&](py::handle shown, auto) {
      value.is_none() ? show_again(turn, member) : show(turn, member, shown);
    });
    return;
  }
  if (order == Command::kAbort) {  // A row whose info is None has no episode to end.
    for_each_row(turn, at(value, 0), [&](py::handle shown, std::uint32_t index) {
      if (const py::object info = at(at(value, 1), index); info.is_none()) {
        show(turn, member, shown);
      } else {
        write_abort(turn, member, modifiers, shown, info);
      }
    });
  } else {
    const py::tuple arguments = py::make_tuple(value, (modifiers & modifier::kTruncate) != 0);
    is_over = write_game_step(turn, member, modifiers,
                              call_function(member.env.attr(step_name_), arguments));
  }
  turn.field(flag::kStepped, [] {});
  if (is_over) {
    turn.draft.flags |= flag::kTerminated;
    reset_at_once(turn, member, modifiers);
  }
}

// Returns whether the game is over, which is when no row has an episode running.
bool Stepper::write_game_step(Turn& turn, Member& member, unsigned modifiers, py::handle entries) {
  bool is_over = true;
  for_each_row(turn, entries, [&](py::object entry, auto) {
    const bool joins = is_result(entry, 2);
    if (entry.is_none() || (joins && (modifiers & modifier::kTruncate) != 0)) {
      show_again(turn, member);
    } else if (joins) {
      write_reset(turn, member, std::move(entry));
      is_over = false;
    } else if (!write_step(turn, member, modifiers, std::move(entry))) {
      is_over = false;
    }
  });
  return is_over;
}

void Stepper::write_game_reset(Turn& turn, Member& member, py::handle entries) {
  for_each_row(turn, entries, [&](py::object entry, auto) {
    if (py::len(entry) == 1) {
      turn.draft.flags |= flag::kAbsent;
      entry = py::make_tuple(at(entry, 0), py::dict());
    }
    write_reset(turn, member, std::move(entry));
  });
  turn.draft.flags |= flag::kReset;
}

}  // namespace fastenv
