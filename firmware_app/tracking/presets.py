"""Tracker presets: each selects features, a filter, optional components and their parameters."""

from dataclasses import dataclass, replace

from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.tracking.colour import ColourModel
from firmware_app.tracking.features import FeatureExtractor
from firmware_app.tracking.filters import ConstrainedFilter, KernelFilter, LinearFilter
from firmware_app.tracking.scale import ScalePyramid
from firmware_app.tracking.sharpness import AdaptiveRate


@dataclass(frozen=True)
class LongTermConfig:
    """Parameters of the long-term model. Thresholds are on similarity, where 1 is typical."""

    rate: float = 0.37  # added for similar frames, as a multiple of the short-term rate
    min_rate: float = 0.16  # for every frame that is learned, in the same unit
    agreement_threshold: float = 0.54  # `rate` ramps in above this
    search_threshold: float = 0.61  # re-detection runs below this
    accept_threshold: float = 0.6  # a re-detection must exceed this
    accept_ratio: float = 2.1  # and this multiple of the current box's similarity
    initial_weight: float = 0.25  # constant weight of the first frame's filter
    colour_exponent: float = 0.55


@dataclass(frozen=True)
class TrackerPreset:
    """The complete configuration of one correlation-filter tracker."""

    features: FeatureExtractor
    filter: LinearFilter | KernelFilter | ConstrainedFilter
    window: float  # the side of the search window, in target sizes
    sigma: float  # of the desired Gaussian response, in target sizes
    rate: float  # learning rate per frame at 30 fps
    squareness: float = 0.0  # 0: the window has the target's aspect ratio; 1: it is square
    adaptive: AdaptiveRate | None = None
    colour: ColourModel | None = None
    scale_pyramid: ScalePyramid | None = None
    search_scales: tuple[float, ...] = (1.0,)  # scales at which the whole window is evaluated
    momentum: float = 0.0  # fraction of the velocity that is used to predict the position
    displacement_penalty: float = 0.0  # attenuates peaks far from the window's centre
    alternates_updates: bool = False  # update the filter and the scale on alternate frames
    long_term: LongTermConfig | None = None  # without it, the drift test is the paper's


_DSST = TrackerPreset(
    FeatureExtractor(),
    LinearFilter(),
    window=2.0,
    sigma=1 / 16,
    rate=0.025,
    scale_pyramid=ScalePyramid(),
)
_KCF = TrackerPreset(
    FeatureExtractor(grey_weight=0.0), KernelFilter(), window=2.5, sigma=0.1, rate=0.02
)
_PIXELS = FeatureExtractor(cells=64, hog_bins=0)

PRESETS = {
    # Tuned on augmented runs: random start, reversal, up to 3x speed, grey, relighting, occlusion.
    "default": TrackerPreset(
        FeatureExtractor(
            hog_bins=12, grey_weight=0.13, colour_weight=2.0, normalized=True, taper=0.5
        ),
        ConstrainedFilter(
            temporal_weight=0.45, penalties=(0.43, 40.0), support=1.2, warm_start=0.23
        ),
        window=4.0,
        sigma=0.087,
        rate=0.07,
        squareness=0.88,
        adaptive=AdaptiveRate(max_factor=2.3),
        colour=ColourModel(
            0.25, gate=14.0, rate=1.9, inner=0.7, outer=4.0, size_gain=0.025, shape_gain=0.55
        ),
        scale_pyramid=ScalePyramid(
            count=11,
            step=1.05,
            sigma_steps=1.4,
            tile_cells=40,
            hog_bins=12,
            context=1.07,
            taper=0.17,
            rate=0.7,
            mean_removal=0.78,
            initial_weight=0.22,
            reuses_sample=True,
        ),
        momentum=0.8,
        displacement_penalty=0.6,
        alternates_updates=True,
        long_term=LongTermConfig(),
    ),
    "paper": replace(_DSST, rate=0.02, adaptive=AdaptiveRate()),
    "dsst": _DSST,
    "mosse": TrackerPreset(
        replace(_PIXELS, normalized=True), LinearFilter(), window=2.0, sigma=1 / 16, rate=0.125
    ),
    "csk": TrackerPreset(
        _PIXELS, KernelFilter(sigma=0.2, ridge=0.01), window=2.0, sigma=1 / 16, rate=0.075
    ),
    "kcf": _KCF,
    "samf": replace(
        _KCF,
        features=FeatureExtractor(colour_weight=1.5),
        rate=0.01,
        search_scales=(1.0, 0.985, 0.99, 0.995, 1.005, 1.01, 1.015),
    ),
    "staple": replace(
        _DSST,
        window=2.2,
        rate=0.01,
        squareness=0.5,
        colour=ColourModel(0.3 / 0.7, rate=4.0),
        scale_pyramid=ScalePyramid(rate=2.5),
    ),
    "bacf": TrackerPreset(
        FeatureExtractor(cells=48, grey_weight=0.0, normalized=True),
        ConstrainedFilter(),
        window=5.0,
        sigma=1 / 16,
        rate=0.013,
        squareness=1.0,
        search_scales=(1.0, 0.98, 0.99, 1.01, 1.02),
    ),
}


def find_preset(name: str) -> TrackerPreset:
    """Look up a preset. The suffix `+adaptive` or `+fixed` turns the adaptive rate on or off."""
    base, _, rate = name.lower().partition("+")
    if base not in PRESETS or rate not in ("", "adaptive", "fixed"):
        raise FollowcamError(
            f"There is no preset {name!r}. {suggest_names(base, PRESETS)} Add +adaptive or +fixed "
            "to set the rate."
        )
    preset = PRESETS[base]
    if not rate:
        return preset
    return replace(
        preset, adaptive=(preset.adaptive or AdaptiveRate()) if rate == "adaptive" else None
    )
