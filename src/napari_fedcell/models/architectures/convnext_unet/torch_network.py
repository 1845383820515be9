"""The first three stages of ConvNeXt-Tiny, with timm's parameter names, and the decoder in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.models.architectures.base import INPUT_CHANNELS
from napari_fedcell.models.architectures.convnext_unet.layout import (
    DECODER_WIDTHS,
    DETAIL_WIDTH,
    ENCODER_DEPTHS,
    ENCODER_WIDTHS,
    INPUT_GAIN,
    INPUT_MEAN,
    INPUT_RANGE,
    NORM_EPSILON,
    OUTPUT_CHANNELS,
)


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of each pixel, so no output depends on the tile or batch."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, eps=NORM_EPSILON)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):
    def __init__(self, channel_count: int, drop_rate: float) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.conv_dw = nn.Conv2d(channel_count, channel_count, 7, padding=3, groups=channel_count)
        self.norm = nn.LayerNorm(channel_count, eps=NORM_EPSILON)
        self.mlp = nn.ModuleDict()
        self.mlp["fc1"] = nn.Linear(channel_count, 4 * channel_count)
        self.mlp["fc2"] = nn.Linear(4 * channel_count, channel_count)
        self.gamma = nn.Parameter(torch.ones(channel_count))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.norm(self.conv_dw(features).permute(0, 2, 3, 1))
        residual = self.mlp["fc2"](functional.gelu(self.mlp["fc1"](residual))) * self.gamma
        if self.training and self.drop_rate:
            is_active = torch.rand(len(features), 1, 1, 1, device=features.device) >= self.drop_rate
            residual = residual * is_active / (1 - self.drop_rate)
        return features + residual.permute(0, 3, 1, 2).to(features.dtype)


class ConvNextStage(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, depth: int, drop_rate: float) -> None:
        super().__init__()
        self.downsample = nn.Sequential()
        if in_channels != out_channels:
            self.downsample.append(ChannelNorm(in_channels))
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 2, stride=2))
        self.blocks = nn.Sequential(*(ConvNextBlock(out_channels, drop_rate) for _ in range(depth)))

    def forward(self, features: Tensor) -> Tensor:
        return self.blocks(self.downsample(features))


class DecoderStage(nn.Module):
    """Doubles the resolution, adds the skip connection and applies one residual pair of convolutions."""

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.upsample = nn.Conv2d(in_channels, 4 * out_channels, 1)
        self.skip_norm = ChannelNorm(skip_channels)
        self.skip = nn.Conv2d(skip_channels, out_channels, 1)
        self.conv1 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        features = functional.pixel_shuffle(self.upsample(features), 2) + self.skip(self.skip_norm(skip))
        features = features.contiguous(memory_format=torch.channels_last)
        return features + self.conv2(self.conv1(features.relu()).relu())


class ConvNextUNet(nn.Module):
    """Maps (N, 2, Y, X) to (N, 5, Y, X). `drop_rate` is the stochastic depth."""

    def __init__(self, drop_rate: float = 0.0) -> None:
        super().__init__()
        first_width, second_width, third_width = ENCODER_WIDTHS
        self.stem = nn.Sequential(
            nn.Conv2d(INPUT_CHANNELS, first_width, 4, stride=4), ChannelNorm(first_width)
        )
        drop_rates = (0.0, drop_rate / 2, drop_rate)
        self.stages = nn.ModuleList(
            map(ConvNextStage, (first_width, *ENCODER_WIDTHS), ENCODER_WIDTHS, ENCODER_DEPTHS, drop_rates)
        )
        self.detail = nn.Sequential(
            nn.Conv2d(INPUT_CHANNELS, DETAIL_WIDTH, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(DETAIL_WIDTH, DETAIL_WIDTH, 3, padding=1),
        )
        self.bottleneck_norm = ChannelNorm(third_width)
        skip_widths = (second_width, first_width, DETAIL_WIDTH)
        self.decoder = nn.ModuleList(
            map(DecoderStage, (third_width, *DECODER_WIDTHS), skip_widths, DECODER_WIDTHS)
        )
        self.head = nn.Conv2d(DECODER_WIDTHS[-1], 4 * OUTPUT_CHANNELS, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if height % 16 or width % 16:  # a training crop is any multiple of 8
            images = functional.pad(images, (0, -width % 16, 0, -height % 16))
        images = (images.clamp(*INPUT_RANGE) - INPUT_MEAN) * INPUT_GAIN
        skips = [self.detail(images)]
        features = self.stem(images)
        for stage in self.stages:
            features = stage(features)
            skips.append(features)
        features = self.bottleneck_norm(skips.pop())
        for stage in self.decoder:
            features = stage(features, skips.pop())
        return functional.pixel_shuffle(self.head(features), 2)[..., :height, :width]
