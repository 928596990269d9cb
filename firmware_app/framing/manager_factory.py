"""Chooses the target manager for a tracker preset."""

from firmware_app.association.identity import Identity
from firmware_app.association.parameters import Parameters
from firmware_app.errors import FollowcamError
from firmware_app.framing.paper_loop import PaperLoop
from firmware_app.framing.settings import TargetSettings
from firmware_app.framing.target_manager import TargetManager

AnyTargetManager = TargetManager | PaperLoop


def is_paper_preset(preset: str) -> bool:
    return preset.lower().partition("+")[0] == "paper"


def check_identity_supported(preset: str, identity: Identity | None) -> None:
    if identity and is_paper_preset(preset):
        raise FollowcamError("The preset `paper` cannot follow an identity. Use another preset.")


def create_target_manager(
    settings: TargetSettings,
    labels: tuple[str, ...],
    preset: str = "default",
    parameters: Parameters | None = None,
    identity: Identity | None = None,
) -> AnyTargetManager:
    """The paper's loop for the preset `paper`, which ignores `parameters`."""
    check_identity_supported(preset, identity)
    if is_paper_preset(preset):
        return PaperLoop(settings, labels, preset)
    return TargetManager(settings, labels, preset, parameters, identity)
