"""From the words on a command line to an env factory."""

from __future__ import annotations

import ast
import contextlib
import difflib
import importlib
import json
import keyword
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from fastenv.cli.errors import CommandError

Factory = Callable[[], Any]

_FORMS = (
    "give an id (CartPole-v1), module:id (ale_py:ALE/Pong-v5), module:factory (my_envs:make) or "
    "file:factory (./my_envs.py:make)"
)
_JSON_WORDS = ("true", "false", "null")


@dataclass(frozen=True)
class NamedEnv:
    """An id, ``module:id`` or ``module:factory``, with keywords. The module may be a path."""

    name: str
    keywords: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Factory:
        """Imports the user's code, so it is called only in the processes that step envs."""
        sys.path.insert(0, os.getcwd())
        folder, module_name, name = self._parts()
        if folder is not None:
            sys.path.insert(0, str(folder))
        module = _import(module_name, folder) if module_name else None
        factory = getattr(module, name, None) if module else None
        if callable(factory):
            return partial(factory, **self.keywords)
        try:
            # The public gymnasium.spec() does not find the newest version.
            registration._find_spec(name)
        except gym.error.Error:
            raise CommandError(_not_found(name, module)) from None
        return partial(gym.make, _joined(module_name, name), **self.keywords)

    def _parts(self) -> tuple[Path | None, str, str]:
        """The folder to import from if a file is named, the module, and the factory or id."""
        module, colon, name = self.name.strip().rpartition(":")
        if name.endswith(".py"):
            raise CommandError(f"add the function or class that makes the env, as in {name}:make")
        if name and (module.endswith(".py") or "/" in module):
            return *_locate(module), name
        if not name or (colon and not all(module.split("."))) or ":" in module:
            raise CommandError(f"{self.name!r} does not name an env; {_FORMS}")
        return None, module, name

    def source(self, *, is_id: bool) -> tuple[str, str]:
        """Import statements, and an expression that builds the env. The user's text stays text."""
        arguments = [
            f"{name}={_literal(value)}" if _is_name(name) else f"**{{{name!r}: {_literal(value)}}}"
            for name, value in self.keywords.items()
        ]
        folder, module, name = self._parts()
        if is_id:
            arguments.insert(0, repr(_joined(module, name)))
            module, function = "gymnasium", "gymnasium.make"
        elif all(map(_is_name, [*module.split("."), name])):
            function = f"{module}.{name}"
        else:
            module, function = (
                "importlib",
                f"getattr(importlib.import_module({module!r}), {name!r})",
            )
        imports = f"import {module}"
        if folder is not None:
            imports = f"import sys\nsys.path.insert(0, {str(folder)!r})\n{imports}"
        return imports, f"{function}({', '.join(arguments)})"


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _literal(value: Any) -> str:
    # Unlike repr, this spells infinity so that it can be read back.
    return ast.unparse(ast.Constant(value))


def _joined(module: str, name: str) -> str:
    return f"{module}:{name}" if module else name


def _locate(file: str) -> tuple[Path, str]:
    """The folder to import a file from, and its module's name there."""
    path = Path(os.path.abspath(os.path.expanduser(file.removesuffix(".py") + ".py")))
    if not path.is_file():
        raise CommandError(f"there is no file {file}; give its path from {os.getcwd()}")
    if "." in path.stem:
        raise CommandError(f"Python cannot import {path.name}; rename it with only one dot")
    folder, names = path.parent, [path.stem]
    while (folder / "__init__.py").is_file() and folder.name:  # For its relative imports.
        folder, names = folder.parent, [folder.name, *names]
    return folder, ".".join(names)


def _import(name: str, folder: Path | None) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(
            f"there is no module {name!r}; install it, or run from the folder that holds it"
        ) from None
    if folder is not None and folder not in Path(getattr(module, "__file__", None) or "").parents:
        raise CommandError(f"another module is already named {name!r}; rename the file")
    return module


def _not_found(name: str, module: ModuleType | None) -> str:
    known = list(gym.registry)
    if module is None:
        problem = f"no env is registered as {name!r}"
        fix = "if a module registers it, give module:id, as in ale_py:ALE/Pong-v5"
    else:
        problem = f"{name!r} is neither a factory in {module.__name__} nor a registered id"
        fix = "after the colon, give a function or class that returns an env, or an id"
        known += [each for each, value in vars(module).items() if callable(value)]
    # People leave out capitals and the version. Of several versions, the last registered wins.
    spellings = {re.sub(r"-v\d+$", "", each).lower(): each for each in known}
    spellings |= {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
    return f"{problem}; did you mean {spellings[close[0]]!r}?" if close else f"{problem}; {fix}"


def parse_keywords(pairs: Iterable[str]) -> dict[str, Any]:
    """Reads each ``NAME=VALUE``. What is not Python or JSON data is text; nothing is run."""
    keywords = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise ValueError(f"{pair!r} is not NAME=VALUE, as in max_episode_steps=100")
        if name in keywords:
            raise ValueError(f"{name} is given twice; give it once")
        keywords[name] = _value(text)
    return keywords


def _value(text: str) -> Any:
    if (word := text.strip().lower()) in _JSON_WORDS:
        return json.loads(word)
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return read(text)
    return text
