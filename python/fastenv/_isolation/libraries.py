"""What is known about libraries, whose code is not read. Anything else is a doubt."""

from __future__ import annotations

import re
import sys

from fastenv._common.introspection import is_installed


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their envs and wrappers keep their state in the instance.
FAMILIES = _names("gymnasium stable_baselines3 sb3_contrib ale_py minigrid mpe2 pettingzoo fastenv")
# Their functions work on what they are given, and may write to it.
SIMULATORS = _names("mujoco Box2D pygame cv2")
# Their functions change no argument, except those listed below.
_PURE = _names(
    """numpy pandas scipy math cmath itertools functools operator collections copy dataclasses enum
    typing typing_extensions abc re string json csv heapq bisect statistics fractions numbers struct
    textwrap types array random time datetime builtins pathlib posixpath genericpath glob pickle io
    contextlib warnings logging asyncio argparse hashlib pprint traceback weakref __future__
    decimal uuid colorsys codecs base64 zlib gzip queue graphlib calendar tomllib xml yaml"""
)
# They may have a process-wide current figure, which matters only to an env that draws.
PLOTTING = _names("matplotlib mpl_toolkits seaborn pyglet PIL imageio")
_KNOWN = FAMILIES | SIMULATORS | _PURE
# Gymnasium and SB3's wrappers draw only from an env's own np_random.
_DRAWING = _names("random minigrid mpe2 pettingzoo")
_UNSAFE = re.compile(
    r"""gymnasium\.(envs\.(phys2d|tabular|functional_jax)|vector|(.*\.)?(register|make_vec)$)
    | (stable_baselines3|sb3_contrib)\.(?!common($|\.(\w*wrappers|monitor|env_\w+|envs|utils)\b))
    | pickle\.(load|Unpickler) | fastenv\.(remote|_api\.(?!planning)|VectorEnv|Pool)
    | builtins\.(eval|exec|globals|locals|input|__import__)$ | time\.(tzset|\*)$
    | asyncio\..*(run|Runner|run_coroutine_threadsafe|event_loop)$ | contextlib\.(chdir|redirect)
    | operator\.(attrgetter|methodcaller) | warnings\.(?!warn$|catch_warnings$)
    | logging\.(?!(getLogger|Logger|RootLogger|debug|info|warning|error|exception|critical|log)$)
    | (numpy|pandas|scipy|mujoco)\.(.*\.)?(seterr|set_(?!state$)) | pandas\.(.*\.)?options
    | cv2\.(setRNGSeed|rand|VideoCapture) | decimal\.[gs]etcontext | yaml\.add_""",
    re.VERBOSE,
)
# These wait, or use the process's one window.
_INTERACTIVE = re.compile(
    r"""time\.sleep$ | cv2\.(imshow|waitKey) | mujoco\.viewer
    | pygame\.(time\.(wait|delay|Clock\.tick)|display\.(set_mode|get_surface)|key\.|event\.(?!pump))
    """,
    re.VERBOSE,
)
_SAFE_ELSEWHERE = re.compile(
    r"""(os|posix)\.(path\b|getenv$|getcwd$|makedirs$|listdir$|fspath$|urandom$) | os$
    | sys$ | sys\.(float_info|stdout|stderr|version_info|exit)""",
    re.VERBOSE,
)
_GLOBAL_DRAWS = re.compile(
    r"""numpy\.random\.(mtrand\.)?(?!default_rng|_|[A-Z]|bit_generator|mtrand)[\w*]+$
    | numpy\.(matlib|.*\._rand$) | statistics\.NormalDist
    | scipy\.(?!integrate|interpolate|linalg|ndimage|signal|special|constants|fft)\w
    | (stable_baselines3|sb3_contrib)\.(.*set_random_seed$|common\.envs)""",
    re.VERBOSE,
)

# Functions and methods that write to an argument.
WRITES_ARGUMENT = _names(
    """shuffle copyto put place putmask put_along_axis fill_diagonal at heappush heappop heapify
    heapreplace heappushpop insort insort_left insort_right setitem delitem iadd isub imul ior iand
    itruediv iconcat pack_into readinto send"""
)
# Attributes that the known families' methods use, and never change in place.
READ_ONLY_FIELDS = _names("metadata reward_range possible_agents")
# Functions that put their later arguments into their first.
STORES_IN_ARGUMENT = _names("heappush heapreplace heappushpop insort insort_left insort_right")
# The number of arguments after which a NumPy function takes its output array.
INPUT_COUNTS = {"clip": 3, "dot": 2, "round": 2, "around": 2, "cumsum": 3, "concatenate": 2}
OUTPUT_KEYWORDS = _names("out output dst")
# The attributes of a game that PettingZoo's base class writes to.
GAME_FIELDS = _names("agents rewards _cumulative_rewards terminations truncations infos")
READING_METHODS = _names(
    """get keys values items copy index count union intersection difference issubset issuperset
    symmetric_difference isdisjoint most_common total __getitem__ __contains__ __len__"""
)
STORING_METHODS = _names(
    "append appendleft add insert extend extendleft update setdefault put put_nowait __setitem__"
)
ARRAY_WRITES = _names(
    """fill sort put resize itemset partition setflags setfield byteswap insert pop update
    __setitem__ __iadd__ __isub__ __imul__"""
)
# NumPy's functions and array attributes that may give a view. All others give something new.
ARRAY_VIEWS = _names(
    """asarray asanyarray ascontiguousarray asfortranarray asmatrix require reshape ravel squeeze
    transpose permute_dims swapaxes moveaxis rollaxis expand_dims atleast_1d atleast_2d atleast_3d
    broadcast_to broadcast_arrays flip flipud fliplr rot90 split array_split hsplit vsplit dsplit
    diag diagonal real imag frombuffer as_strided sliding_window_view nditer trim_zeros einsum
    ndarray view T mT flat base data getfield flags matrix_transpose conj conjugate unstack
    DataFrame Series asarray_chkfinite float16 float32 float64 int8 int16 int32 int64
    uint8 uint16 uint32 uint64"""
)
# Views that take as many indices as what they view.
SAME_RANK = _names("asarray asanyarray T loc iloc at iat values to_numpy")
# The attributes of a pandas object that give something new. All others may give a view.
FRAME_COPIES = _names(
    """copy astype shape size ndim dtype dtypes empty item tolist to_list to_dict sum
    mean median std var min max abs round count any all pct_change diff rolling ewm cumsum sample
    fillna dropna ffill bfill reset_index sort_values drop assign apply clip unique flatten"""
)
# Built-in and library functions whose result holds nothing of their arguments.
RETURNS_NEW = _names(
    """len int float complex str repr bool bytes bytearray abs round range isinstance issubclass
    hasattr callable any all print format hash id ord chr divmod pow deepcopy asdict dumps"""
)
SHALLOW_COPIES = _names(
    """list tuple set frozenset sorted reversed deque iter filter cycle islice nlargest nsmallest
    Counter"""
)
KEYED_COPIES = _names("dict OrderedDict copy replace")
PAIRINGS = _names("enumerate zip zip_longest product permutations combinations pairwise")
PICKS = _names("next min max choice")


def library_of(name: str) -> str:
    """The C modules behind the standard library count as the modules that show them."""
    package = name.partition(".")[0]
    return package.lstrip("_") if package.lstrip("_") in sys.stdlib_module_names else package


def is_library(module: str) -> bool:
    """Whether it is judged by name. Other modules have their code read."""
    package = library_of(module)
    return package in _KNOWN or package in PLOTTING or package in sys.stdlib_module_names


def is_users(module: str) -> bool:
    """Whether it is the script, or one of the user's own files."""
    return not (is_library(module) or is_installed(module))


def is_interactive(name: str) -> bool:
    return bool(_INTERACTIVE.match(name))


def is_safe(name: str) -> bool:
    """Whether using this dotted name neither waits nor touches process-wide state."""
    package = library_of(name)
    name = package + name[len(name.partition(".")[0]) :]
    if package in _KNOWN:
        return not (_UNSAFE.match(name) or is_interactive(name))
    return bool(_SAFE_ELSEWHERE.match(name))


def draws(name: str) -> bool:
    """Whether it may use a global random generator."""
    return library_of(name) in _DRAWING or bool(_GLOBAL_DRAWS.match(name))
