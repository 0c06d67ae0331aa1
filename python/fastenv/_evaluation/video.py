"""Videos of episodes: encoded beside the env, and saved by the main process."""

from __future__ import annotations

import contextlib
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from fastenv._common.episode import Episode
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.packaging import needs_extra
from fastenv._evaluation.tasks import EpisodeQueue

_DEFAULT_FPS = 30
_MAX_NAME_LENGTH = 200
# Most players need yuv420p, which needs an even width and height.
_ENCODING = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -c:v libx264 -preset veryfast"


def _ffmpeg() -> str:
    with needs_extra("videos=", "video", '"imageio[ffmpeg]"'):
        import imageio_ffmpeg
    return str(imageio_ffmpeg.get_ffmpeg_exe())


class VideoEncoder:
    """Encodes one episode as it is played, into a nameless file that no crash leaves behind."""

    def __init__(self, env: Any) -> None:
        self._env = env
        frame = self._frame()
        self._shape = frame.shape
        fps = float((env.metadata or {}).get("render_fps") or _DEFAULT_FPS)
        source = f"-f rawvideo -pix_fmt rgb24 -s {frame.shape[1]}x{frame.shape[0]} -r {fps} -i -"
        arguments = f"-v error {source} {_ENCODING} -threads 1 -f mp4 -y /dev/fd/1".split()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [_ffmpeg(), *arguments], stdin=subprocess.PIPE, stdout=self._file
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        self._pipe.write(frame.tobytes())

    def _frame(self) -> Any:
        frame: Any = np.empty(0)
        with contextlib.suppress(NotImplementedError):
            frame = np.asarray(self._env.render())
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise ValueError(
                "videos= needs render() to return a uint8 array of shape (height, width, 3), and "
                f"with render_mode={self._env.render_mode!r} it does not; "
                'make the env with render_mode="rgb_array"'
            )
        return frame

    def add_frame(self) -> None:
        frame = self._frame()
        if frame.shape != self._shape:
            raise ValueError(
                f"render() returned the shape {frame.shape} after {self._shape}; "
                "keep one size for a whole episode"
            )
        self._pipe.write(frame.tobytes())

    def finish(self) -> bytes:
        """The MP4 file's contents."""
        self._pipe.close()
        if status := self._process.wait():
            raise OSError(f"ffmpeg ended with status {status}; its message is on standard error")
        with self._file as file:
            file.seek(0)
            return file.read()

    def discard(self) -> None:
        self._process.kill()
        self._process.wait()
        self._file.close()
        with contextlib.suppress(BrokenPipeError):
            self._pipe.close()


class VideoFolder:
    def __init__(self, folder: str | os.PathLike[str], queue: EpisodeQueue) -> None:
        _ffmpeg()
        self._folder = Path(os.path.abspath(folder))
        existing = set(os.listdir(self._folder)) if self._folder.exists() else set()
        for task in queue.tasks if existing else ():
            for seed in queue.seeds:
                if (name := _file_name(task.name, seed)) in existing:
                    raise FileExistsError(
                        f"{self._folder / name} already exists, and videos= overwrites nothing; "
                        "give another folder"
                    )

    def create(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)

    def add(self, episode: Episode, video: bytes) -> None:
        path = self._folder / _file_name(episode.task, episode.seed)
        with interrupts_deferred(), path.open("xb") as file:
            file.write(video)


def _file_name(task: str | None, seed: int | None) -> str:
    """Quoted, so that no task's name is a path or is another's."""
    if task is None:
        return f"seed-{seed}.mp4"
    name = quote(task, safe=" ")
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[:_MAX_NAME_LENGTH]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"{name}-seed-{seed}.mp4"
