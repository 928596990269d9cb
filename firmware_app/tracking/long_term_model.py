"""A slowly updated model of the target, which detects confident drift of the short-term model.

The short-term model must adapt fast enough to follow a rotating face, so after drifting on to an
occluder it soon scores highly again. The long-term model does not.
"""

from firmware_app.geometry import clamp
from firmware_app.tracking.filters import blend_states
from firmware_app.tracking.presets import LongTermConfig
from firmware_app.tracking.window import FilterModel, MatchScore

_CONFIRMATION_RATE = 0.4


class LongTermModel:
    """A running average of short-term models, mixed with the first frame's filter."""

    def __init__(self, config: LongTermConfig, model: FilterModel) -> None:
        self._config = config
        self.model = model
        self._average = model
        self._initial = model
        self.mean_score: MatchScore | None = None
        self._total_agreement = 0.0

    def compute_similarity(self, score: MatchScore) -> float:
        """Return `score` relative to the target's mean score, so that 1 is typical."""
        # The second frame scores higher than later ones will, so discount the initial mean.
        mean = self.mean_score or MatchScore(0.8 * score.peak, score.colour)
        self.mean_score = mean
        return float(
            score.peak / mean.peak * (score.colour / mean.colour) ** self._config.colour_exponent
        )

    def update_model(self, short_term: FilterModel, score: MatchScore, rate: float) -> None:
        """Blend in `short_term` and update the mean score, faster if `score` is similar."""
        similarity = self.compute_similarity(score)
        agreement = clamp((similarity - self._config.agreement_threshold) / 0.25, 0, 1)
        rate *= self._config.min_rate + self._config.rate * agreement
        self._total_agreement += agreement
        self._average = self._average.blend_with(
            short_term if agreement else short_term._replace(scale=self._average.scale), rate
        )
        self._mix_initial_filter()
        rate = agreement * max(rate, 1 / (self._total_agreement + 1))
        mean = self.mean_score or score
        self.mean_score = MatchScore(
            *(old + rate * (new - old) for old, new in zip(mean, score, strict=True))
        )

    def merge_confirmed(self, confirmed: FilterModel) -> None:
        """Blend in, at a high rate, a model that is known to be of the target."""
        self._average = self._average.blend_with(confirmed, _CONFIRMATION_RATE)
        self._mix_initial_filter()

    def _mix_initial_filter(self) -> None:
        mixed = blend_states(
            self._average.filter, self._initial.filter, self._config.initial_weight
        )
        self.model = self._average._replace(filter=mixed)
