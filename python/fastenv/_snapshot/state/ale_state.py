"""The Arcade Learning Environment's emulator.

``cloneState`` leaves out the last action, which sticky actions repeat, and ALE has no call that
reads or sets it. So we ask the console: a short 6502 program, run for one frame with the
generator rigged to repeat, copies the controller's pins into RAM. It draws nothing, and the
state is put back afterwards.

It also leaves out whether the console is in the middle of a frame, which happens when a game
computes for longer than ALE lets a frame run, as Q*bert does in a reset. The same program sets
that, by ending its frame or not.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ale_py

from fastenv._common.errors import SnapshotError

_READ_PINS = bytes.fromhex(
    "ad8002 85f0"  # The joysticks and the paddles' buttons (SWCHA), to $F0.
    "a53c 2980 85f1"  # The left fire button (INPT4), to $F1.
    "a53d 2980 85f2"  # The right one (INPT5), to $F2.
    "a902 85f3"  # A 2 at $F3 shows that the program ran.
)
_END_FRAME = bytes.fromhex(
    "8500 8502 8502 8502"  # Hold VSYNC for three lines,
    "a900 8500"  # and let go, which ends the frame.
    "4c8000"  # A further frame starts again.
)
_STALL = bytes.fromhex("d0fe")  # Branch to itself.
_PROGRAM_ADDRESS = 0x80  # The start of RAM.
_PINS = slice(0x70, 0x73)
_PROOF = 0x73
_PADDLE_STEP = 23000  # How far a paddle moves in a frame at full strength.
_PADDLE_RANGE = 2**30
_HEADER = struct.Struct("<7i")  # Paddles (2), frames (2), mode, difficulty, length of the rest.
_ROM_HASH = slice(_HEADER.size + 4, _HEADER.size + 36)
_PROCESSOR = re.compile(rb"M6502(?:Low|High)")
_VIDEO_CHIP = b"\x03\0\0\0TIA"
_GENERATOR = re.compile(rb"(?:\d+ ){623,}\d+")  # A Mersenne Twister, as text.
_ACTIONS = 18
_STATE_IS_TUPLE = tuple(map(int, ale_py.__version__.split(".")[:2])) < (0, 12)
_KEEPS_OLD_PICTURES = ("tic_tac_toe_3d",)


def identity(ale: Any) -> dict[str, Any]:
    return {
        "ale-py version": ale_py.__version__,
        "ROM hash": _read(ale)[_ROM_HASH].decode(errors="replace"),
        "repeat_action_probability": ale.getFloat("repeat_action_probability"),
        "max_num_frames_per_episode": ale.getInt("max_num_frames_per_episode"),
        "emulator frame_skip": ale.getInt("frame_skip"),
    }


def save(ale: Any) -> dict[str, Any]:
    for setting in "sound_obs", "color_averaging":
        if ale.getBool(setting):
            raise SnapshotError(
                f"ALE does not save the buffers behind {setting}, so an Atari env cannot be "
                f"captured with it. Turn {setting} off."
            )
    state = _read(ale)
    game = Path(ale.getString("rom_file")).stem
    if game in _KEEPS_OLD_PICTURES or (_is_mid_frame(state) and _episode_frame(state) > 0):
        raise SnapshotError(
            f"The Atari game {game} shows parts of earlier frames while it computes, and ALE "
            "does not save its picture. If you observe only RAM, give the env the methods "
            "get_snapshot_state(self) and set_snapshot_state(self, state), using clone_state()."
        )
    controls = None
    # After the end nothing is emulated until a reset, which forgets the last action.
    if 0 < ale.getFloat("repeat_action_probability") < 1 and not ale.game_over():
        probe, ends_frame = _probe_state(state), not _is_mid_frame(state)
        try:
            # Each new frame swaps the console's two buffers: a second brings the picture back.
            _held_controls(ale, probe, ends_frame=ends_frame)
            controls = _held_controls(ale, probe, ends_frame=ends_frame)
        finally:
            _write(ale, state)
    return {"emulator": state, "controls": controls}


def prepare(ale: Any, saved: dict[str, Any]) -> Callable[[], None]:
    state, controls = saved["emulator"], saved["controls"]
    is_mid_frame = _is_mid_frame(state)

    def apply() -> None:
        if is_mid_frame and _episode_frame(state) == 0:
            # A reset stopped there. Another one draws the same half of a picture.
            _write(ale, state)
            ale.reset_game()
        elif controls is not None:
            _hold_controls(ale, state, controls)
        if _is_mid_frame(_read(ale)) != is_mid_frame:
            _write(ale, state)
            if ale.game_over():
                ale.reset_game()
            _held_controls(ale, _probe_state(_read(ale)), ends_frame=not is_mid_frame)
        _write(ale, state)

    return apply


def _read(ale: Any) -> bytes:
    state = ale.cloneState(include_rng=True).__getstate__()
    return bytes(state[0] if _STATE_IS_TUPLE else state)


def _write(ale: Any, state: bytes) -> None:
    restored: Any = ale_py.ALEState.__new__(ale_py.ALEState)
    restored.__setstate__((state,) if _STATE_IS_TUPLE else state)
    ale.restoreState(restored)


def _unknown_format() -> SnapshotError:
    return SnapshotError(
        f"fastenv cannot read the last action of ale-py {ale_py.__version__}, which sticky "
        "actions repeat. Use ale-py 0.10 to 0.12, or build the env with "
        "repeat_action_probability=0."
    )


def _episode_frame(state: bytes) -> int:
    return int(_HEADER.unpack_from(state)[3])


def _is_mid_frame(state: bytes) -> bool:
    """The end of a frame stops the processor, and its status says so."""
    processor = _PROCESSOR.search(state)
    if processor is None:
        raise _unknown_format()
    return not state[processor.end() + 52] & 1  # After six registers and seven flags.


def _probe_state(state: bytes, *, repeats: bool = True) -> bytes:
    """``state``, about to run the program, with paddles at zero and free to move."""
    *_, mode, difficulty, length = _HEADER.unpack_from(state)
    body = bytearray(state[_HEADER.size : _HEADER.size + length])
    processor = _PROCESSOR.search(body)
    generator = _GENERATOR.search(body, processor.end()) if processor else None
    video_chip = body.find(_VIDEO_CHIP)
    if processor is None or generator is None or video_chip < 0:
        raise _unknown_format()
    # With the clock at which drawing stops long past, an unfinished frame is left as it is.
    struct.pack_into("<i", body, video_chip + len(_VIDEO_CHIP) + 8, -(2**30))
    struct.pack_into("<i", body, processor.end() + 20, _PROGRAM_ADDRESS)  # After A, X, Y, S, IR.
    if repeats:
        # A twister full of zeros draws only zeros, which are below any probability.
        zeros = b" ".join([b"0"] * 625)
        body[generator.start() - 4 : generator.end()] = struct.pack("<i", len(zeros)) + zeros
    header = _HEADER.pack(0, 0, 0, 0, mode, difficulty, len(body))
    return header + body + struct.pack("<2i", -_PADDLE_RANGE, _PADDLE_RANGE)


def _load_program(ale: Any, probe: bytes, *, ends_frame: bool = True) -> None:
    _write(ale, probe)
    program = _READ_PINS + (_END_FRAME if ends_frame else _STALL)
    for index, byte in enumerate(program):
        ale.setRAM(index, byte)
    ale.setRAM(_PROOF, 0)


def _held_controls(ale: Any, probe: bytes, *, ends_frame: bool = True) -> list[int]:
    """What the last action does: the controller's pins, then the paddle's move."""
    _load_program(ale, probe, ends_frame=ends_frame)
    ale.act(0)
    ram = ale.getRAM()
    if ram[_PROOF] != 2:
        raise _unknown_format()
    moved = _HEADER.unpack_from(_read(ale))[0] // ale.getInt("frame_skip")
    return [*ram[_PINS].tolist(), moved]


def _hold_controls(ale: Any, state: bytes, controls: list[int]) -> None:
    """Makes the last action one that gives these controls."""
    probe, free_running = _probe_state(state), _probe_state(state, repeats=False)
    strength = (abs(controls[-1]) + 0.5) / _PADDLE_STEP
    # Each try may be dropped for the action before; this many are not all dropped.
    tries = math.ceil(math.log(1e-15) / math.log(ale.getFloat("repeat_action_probability")))
    for action in range(_ACTIONS):
        _load_program(ale, free_running)
        for _ in range(tries):
            ale.act(action, strength)
        if _held_controls(ale, probe) == controls:
            return
    raise _unknown_format()
