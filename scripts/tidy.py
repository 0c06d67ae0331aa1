"""Runs clang-tidy over every source of a configured build: `tidy.py BUILD_FOLDER`.

Parsing pybind11 takes most of the time, so the module's sources are checked as one file. They are
joined, not included, because some checks look only at the main file.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def join(sources: list[Path]) -> list[tuple[str, str]]:
    """Each line, and the place that it came from."""
    lines = [("#define FASTENV_IMPORTS_NUMPY", "")]
    included: set[str] = set()
    for source in sources:
        own = source.read_text().splitlines()
        for number, line in enumerate(own, start=1):
            lines.append(("" if line in included else line, f"{source}:{number}"))
        included.update(line for line in own if line.startswith("#include"))
    return lines


def main(build: Path) -> int:
    commands = {
        Path(entry["file"]): entry
        for entry in json.loads((build / "compile_commands.json").read_text())
    }
    tests = sorted(source for source in commands if source.parent.name == "tests")
    lines = join(sorted(commands.keys() - tests))

    joined = build / "joined" / "module.cpp"
    joined.parent.mkdir(exist_ok=True)
    joined.write_text("".join(f"{text}\n" for text, _ in lines))
    # The bridge's flags hold those of the layers below it.
    bridge = next(entry for source, entry in commands.items() if source.parent.name == "bridge")
    entry = {key: value.replace(bridge["file"], str(joined)) for key, value in bridge.items()}
    (joined.parent / "compile_commands.json").write_text(json.dumps([entry, *commands.values()]))

    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}", "-p", joined.parent]
    run = subprocess.run(
        ["clang-tidy", *options, joined, *tests], stdout=subprocess.PIPE, text=True
    )
    place = re.compile(rf"{re.escape(str(joined))}:(\d+)")
    print(place.sub(lambda match: lines[int(match[1]) - 1][1], run.stdout), end="")
    return run.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
