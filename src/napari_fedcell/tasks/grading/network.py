"""Encoders that see a tile at different sizes, and the dense head that joins them."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Self, cast

import timm
import torch
from pydantic import Field, StringConstraints, field_validator, model_validator
from timm.models import FeatureInfo
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.errors import FedcellError
from napari_fedcell.tasks.grading.stains import StainMethod
from napari_fedcell.utils.storage import Settings
from napari_fedcell.utils.text import normalise_name

HIDDEN_FEATURE_COUNT = 256
DROPOUT_PROBABILITY = 0.3
FROZEN_STAGES = (1, 2, 3)  # the last stage adds no accuracy, and has two thirds of the weights
ClassName = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f/\\]{1,100}$")]


class GradingSettings(Settings):
    classes: tuple[ClassName, ...] = Field(default=(), max_length=50)
    encoder: str = Field(default="resnetrs50.tf_in1k", pattern=r"^[a-z_]*resne[a-z0-9_]+(\.[a-z0-9_]+)?$")
    """One of timm's ResNets. A server names it, so the pattern excludes URLs, paths and hub repositories."""
    encoder_file: Path | None = Field(default=None, exclude=True)
    """Its pretrained weights, instead of the download."""
    sizes: tuple[Annotated[int, Field(ge=32, le=512)], ...] = Field(
        default=(320, 224), min_length=1, max_length=2
    )
    streams: int = Field(default=2, ge=1, le=2)
    """With one, only the last size is used."""
    frozen: bool = False
    """Train only the head, on features that are computed once."""
    stain: StainMethod = "macenko"
    tile_micrometres: float = Field(default=160.0, ge=20, le=5000)
    mixup: float = Field(default=0.2, ge=0, le=10)

    @property
    def stream_sizes(self) -> tuple[int, ...]:
        return self.sizes[-self.streams :]

    @field_validator("encoder", "stain", mode="before")
    @classmethod
    def _normalise_case(cls, name: object) -> object:
        return name.lower().removeprefix("timm/") if isinstance(name, str) else name

    @model_validator(mode="after")
    def _validate_encoder_and_classes(self) -> Self:
        if not timm.list_pretrained(self.encoder):
            raise ValueError(f"timm has no pretrained encoder '{self.encoder}'")
        if len(set(map(normalise_name, self.classes))) < len(self.classes):
            raise ValueError("a class is named twice")
        return self


class _TileClassifier(nn.Module):
    """Maps RGB tiles (batch, 3, y, x) from 0 to 1 to a logit for each class."""

    def __init__(self, settings: GradingSettings) -> None:
        super().__init__()
        self.sizes = settings.stream_sizes
        config = timm.get_pretrained_cfg(settings.encoder)
        assert config is not None
        self._architecture = settings.encoder.partition(".")[0]
        self._mean_and_std = config.mean, config.std

    def _iter_views(self, tiles: Tensor) -> Iterator[Tensor]:
        mean, std = tiles.new_tensor(self._mean_and_std)[..., None, None]
        tiles = (tiles - mean) / std
        return (functional.interpolate(tiles, size, mode="bilinear", antialias=True) for size in self.sizes)


class StreamClassifier(_TileClassifier):
    """Each size has its own trainable encoder."""

    def __init__(self, settings: GradingSettings, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(settings)
        self.streams = nn.ModuleList(timm.create_model(self._architecture, num_classes=0) for _ in self.sizes)
        self.head = _build_head(len(self.sizes) * cast(int, self.streams[0].num_features), settings)
        if weights:
            for stream in self.streams:
                stream.load_state_dict(weights)

    def forward(self, tiles: Tensor) -> Tensor:
        views = zip(self.streams, self._iter_views(tiles), strict=True)
        return self.head(torch.cat([stream(view) for stream, view in views], 1))


class FrozenClassifier(_TileClassifier):
    """One frozen encoder serves every size. The head reads the spatial means of its `FROZEN_STAGES`."""

    def __init__(self, settings: GradingSettings, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(settings)
        self.encoder = timm.create_model(self._architecture, features_only=True, out_indices=FROZEN_STAGES)
        feature_count = len(self.sizes) * sum(cast(FeatureInfo, self.encoder.feature_info).channels())
        self.head = nn.Sequential(
            nn.BatchNorm1d(feature_count, affine=False), *_build_head(feature_count, settings)
        )
        if weights:
            self.encoder.load_state_dict(weights, strict=False)  # it lacks the last stage
        for parent in list(self.encoder.modules()):
            for name, layer in parent.named_children():
                if type(layer) is nn.BatchNorm2d:
                    setattr(parent, name, _ChannelAffine(layer))
        self.encoder.requires_grad_(False)

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        self.encoder.eval()
        return torch.cat(
            [stage.mean((2, 3)) for view in self._iter_views(tiles) for stage in self.encoder(view)], 1
        )

    def forward(self, tiles: Tensor) -> Tensor:
        return self.head(self.encode_tiles(tiles))


class _ChannelAffine(nn.Module):
    """BatchNorm at inference, without the running statistics that a server's averaging would round."""

    def __init__(self, layer: nn.BatchNorm2d) -> None:
        super().__init__()
        scale = layer.weight * (layer.get_buffer("running_var") + layer.eps).rsqrt()
        self.weight = nn.Parameter(scale)
        self.bias = nn.Parameter(layer.bias - layer.get_buffer("running_mean") * scale)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias[:, None, None], x, self.weight[:, None, None])


def _build_head(feature_count: int, settings: GradingSettings) -> nn.Sequential:
    return nn.Sequential(
        nn.Dropout(DROPOUT_PROBABILITY),
        nn.Linear(feature_count, HIDDEN_FEATURE_COUNT),
        nn.ReLU(),
        nn.Dropout(DROPOUT_PROBABILITY),
        nn.Linear(HIDDEN_FEATURE_COUNT, len(settings.classes)),
    )


def build_classifier(settings: GradingSettings, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
    """`weights` is the state dict of a pretrained encoder."""
    classifier_type = FrozenClassifier if settings.frozen else StreamClassifier
    return classifier_type(settings, weights)


def build_pretrained_classifier(settings: GradingSettings) -> nn.Module:
    """Raises if the weights are unavailable, since random ones would silently give poor scores."""
    file = settings.encoder_file
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        source = {"file": str(file)} if file else None
        encoder = timm.create_model(
            settings.encoder, pretrained=True, pretrained_cfg_overlay=source, num_classes=0
        )
    except Exception as error:  # the hub's client, safetensors and torch each raise different exception types
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise FedcellError(
            f"Cannot get the pretrained weights of {settings.encoder} from {file or 'huggingface.co'}: "
            f"{cause}\n"
            f"Fetch model.safetensors from https://huggingface.co/timm/{settings.encoder} and name it "
            "in the network's setting encoder_file, or choose another encoder, such as resnet18.a1_in1k."
        ) from error
    return build_classifier(settings, encoder.state_dict())
