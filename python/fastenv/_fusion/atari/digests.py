"""The code that has been checked against the compiled steps, by its digest.

It is that of Gymnasium 1.1 to 1.4, ale-py 0.10.2 to 0.12.1 and SB3 2.6 to 2.9. A comment names
releases only where they differ. CONTRIBUTING.md says how to add one.
"""

from fastenv._fusion import thin_wrappers
from fastenv._fusion.compiled import Counter, MaxAndSkipStep, PreprocessingStep

ENV_STEP = {
    "5982398214f4c16d": "ale-py 0.10",
    "7bd6d3274ef533d6": "ale-py 0.11",
    "72bd17c6127a9c09": "ale-py 0.12",
}

FRAME_SKIP: dict[str, type[PreprocessingStep | MaxAndSkipStep]] = {
    "557f183fa0bfdaf7": PreprocessingStep,  # AtariPreprocessing
    "96657f9d00ea9976": MaxAndSkipStep,  # MaxAndSkipEnv
    "3ca6e52903494d7c": MaxAndSkipStep,  # MaxAndSkipObservation
}

# The steps that a frame skip can bypass: the flags that must be True, and what is counted.
INNER_STEP: dict[str, tuple[tuple[str, ...], Counter]] = {
    "f8038939551c3156": ((), Counter.NOTHING),  # Wrapper, and so NoopResetEnv
    "60c3fb14b87c2602": ((), Counter.MONITOR),
    "46d1ccb33ee74cd2": ((), Counter.EPISODE_STATISTICS),
} | {
    digest: (kind.flags, Counter.TIME_LIMIT if kind.is_time_limit else Counter.NOTHING)
    for digest, kind in thin_wrappers.KINDS.items()
}

# The properties through which AtariPreprocessing finds the emulator.
ALE = {"d33f11f1eaf78b4b": "AtariPreprocessing.ale"}
UNWRAPPED = {"ad4beedd84b8d1e9": "Wrapper.unwrapped", "60e0f5e8b6f3cf4e": "Env.unwrapped"}

POOL_AND_RESIZE = {"f67767a1fa739856": "AtariPreprocessing._get_obs"}
WARP = {"cc684a9699e6c473": "WarpFrame.observation"}
TRANSFORM = {"34e1247703f4d009": "TransformObservation.observation"}
STACK = {"480cc931c86460f3": "FrameStackObservation.step"}
CONCATENATE_BOXES = {
    "879e17a69af6b77a": "Gymnasium 1.1 to 1.3",
    "748ae33993d25178": "Gymnasium 1.4",
}

# The lambdas of ResizeObservation, and of GrayscaleObservation with the value of its keep_dim.
SHRINK = {"0f156ebdd320b4d1": "Gymnasium 1.1 to 1.3", "487f07df658d82e6": "Gymnasium 1.4"}
GREY = {"ab44cf3339c6004e": False, "1e448ffa7d00cdcc": True}
