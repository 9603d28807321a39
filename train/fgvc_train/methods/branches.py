"""Further backbones, which see a region of the image at half the input's side."""

from timm.layers import resample_abs_pos_embed

from fgvc_train.backbones import Backbone, TransformerBackbone, create_backbone
from fgvc_train.config import RunConfig
from fgvc_train.errors import SettingsError


def half_size_backbone(config: RunConfig) -> Backbone:
    """The run's backbone for half its size, with random weights."""
    try:
        if config.size % 2:
            raise SettingsError(f"{config.size} is odd.")
        return create_backbone(config.backbone, config.size // 2)
    except SettingsError as error:
        raise SettingsError(
            f"{config.method} also runs '{config.backbone}' at half of {config.size} px, and that "
            f"backbone cannot run at that size. Use --size {_next_size_that_halves(config)}."
        ) from error


def copy_weights(source: Backbone, target: Backbone) -> None:
    """Between backbones of one architecture, whatever sizes they were built for."""
    weights = source.network.state_dict()
    if isinstance(source, TransformerBackbone) and "pos_embed" in weights:
        network = source.network
        weights["pos_embed"] = resample_abs_pos_embed(
            weights["pos_embed"],
            new_size=[target.last_shape.side] * 2,
            num_prefix_tokens=0 if network.no_embed_class else network.num_prefix_tokens,
        )
    target.network.load_state_dict(weights)


def _next_size_that_halves(config: RunConfig) -> int:
    whole = create_backbone(config.backbone, config.size)
    cell = config.size // whole.last_shape.side if isinstance(whole, TransformerBackbone) else 32
    return (config.size // (2 * cell) + 1) * 2 * cell
