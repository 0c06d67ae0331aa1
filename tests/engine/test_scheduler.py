"""The whole table of the rule that chooses each env's next command."""

import pytest

from fastenv._core import Autoreset
from fastenv._engine.record import EnvRecord, Phase
from fastenv._engine.scheduler import Event, next_action

MODES = Autoreset.NEXT_STEP, Autoreset.SAME_STEP, Autoreset.DISABLED

# The last four columns: in an episode, and then finished under each of MODES.
TABLE = """
RUNNING     -      STEP               NONE   RESET  RESET  NONE
RUNNING     -      OTHERS_RESET       NONE   NONE   NONE   NONE
RUNNING     -      UNFILLED           NONE   NONE   RESET  NONE
RESET_SENT  reset  UNFILLED           NONE   NONE   RESET  NONE
REBUILT     -      STEP               ABORT  RESET  RESET  KEEP
REBUILT     -      OTHERS_RESET       KEEP   KEEP   KEEP   KEEP
REBUILT     -      UNFILLED           ABORT  RESET  RESET  KEEP
REBUILT     -      UNFILLED_IN_RESET  KEEP   KEEP   KEEP   KEEP
REBUILT     reset  STEP               ABORT  RESET  RESET  KEEP
REBUILT     reset  OTHERS_RESET       KEEP   KEEP   KEEP   KEEP
REBUILT     reset  UNFILLED           RETRY  RETRY  RETRY  RETRY
REBUILT     reset  UNFILLED_IN_RESET  RETRY  RETRY  RETRY  RETRY
ABORTED     -      STEP               ABORT  RESET  RESET  NONE
ABORTED     -      OTHERS_RESET       NONE   NONE   NONE   NONE
ABORTED     -      UNFILLED           ABORT  RESET  RESET  NONE
"""


@pytest.mark.parametrize("line", TABLE.strip().splitlines(), ids=lambda line: line[:37])
def test_the_next_action(line):
    phase, last_command, event, in_episode, *finished = line.split()
    record = EnvRecord(Phase[phase], sent_reset={} if last_command == "reset" else None)
    for mode, expected in zip(MODES, finished, strict=True):
        assert next_action(record, Event[event], False, mode).name == in_episode
        assert next_action(record, Event[event], True, mode).name == expected
