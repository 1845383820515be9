"""Train the generalist on the open-licence data and synthetic images, for a fixed duration.

`initial_weights` is a safetensors file: timm/convnext_tiny.fb_in22k, or weights of this network.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from bank import ImageBank
from crops import augment_intensity, sample_crops
from safetensors.torch import load_file
from sites import SITE_WEIGHTS, VALIDATION_ONLY_SITES, Sample, read_split, split_by_source
from torch import Tensor
from validation import score_samples

from napari_fedcell.models.architectures.convnext_unet.torch_network import ConvNextUNet
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.tasks.cells.boundary_loss import compute_boundary_losses

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
LOG_INTERVAL = 500
EMA_INTERVAL = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data_directory", "initial_weights", "output_path"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--crop-size", type=int, default=192)
    parser.add_argument("--learning-rate", type=float, default=1.5e-3)
    parser.add_argument("--encoder-rate-factor", type=float, default=0.3)
    parser.add_argument("--drop-rate", type=float, default=0.15)
    parser.add_argument("--real-fraction", type=float, default=0.25)
    parser.add_argument("--freeze", nargs="*", default=[], help="substrings of parameter names")
    parser.add_argument("--bank-capacity", type=int, default=30_000, help="synthetic images, 1.2 MB each")
    parser.add_argument(
        "--leave-out", nargs="*", default=[], choices=SITE_WEIGHTS, help="sites to validate on"
    )
    parser.add_argument(
        "--hold-out", action="store_true", help="validate on a seventh of each site's sources"
    )
    return parser.parse_args()


def read_sites(arguments: argparse.Namespace) -> tuple[dict[str, list[Sample]], dict[str, list[Sample]]]:
    """Training and validation samples by site, all from `train/`."""
    training = {}
    validation = {}
    for site in (*SITE_WEIGHTS, *VALIDATION_ONLY_SITES):
        samples = read_split(arguments.data_directory, site, "train")
        if site in (*VALIDATION_ONLY_SITES, *arguments.leave_out):
            validation[site] = samples
        elif arguments.hold_out:
            training[site], validation[site] = split_by_source(samples)
        else:
            training[site] = samples
    return training, {site: samples for site, samples in validation.items() if samples}


def build_optimizer(network: ConvNextUNet, encoder_rate_factor: float) -> torch.optim.AdamW:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        factor = encoder_rate_factor if name.startswith(("stem", "stages")) else 1.0
        groups.setdefault((factor, 0.05 if parameter.ndim > 1 else 0.0), []).append(parameter)
    options = [{"params": group, "factor": key[0], "weight_decay": key[1]} for key, group in groups.items()]
    return torch.optim.AdamW(options, betas=(0.9, 0.99), fused=True)


def load_initial_weights(network: ConvNextUNet, path: Path) -> None:
    names = network.state_dict().keys()
    state = {name: value.float() for name, value in load_file(path).items() if name in names}
    kernel = state["stem.0.weight"]
    if kernel.shape[1] == 3:  # ImageNet: the cell channel gets the sum of the RGB kernels
        state["stem.0.weight"] = torch.cat([kernel.sum(1, keepdim=True), 0.3 * kernel[:, :1]], 1)
    for name in state.keys() & {"head.weight", "head.bias"}:  # a flows-only network has fewer outputs
        state[name] = torch.cat(
            [state[name], torch.zeros_like(network.state_dict()[name][len(state[name]) :])]
        )
    network.load_state_dict(state, strict=False)


def save_model(network: ConvNextUNet, path: Path) -> None:
    weights = {name: value.half().cpu().numpy() for name, value in network.state_dict().items()}
    Model(ModelInfo(name="generalist", architecture="convnext-unet", diameter=24), weights).write_file(path)


class Trainer:
    def __init__(self, bank: ImageBank, arguments: argparse.Namespace) -> None:
        self.bank = bank
        self.arguments = arguments
        self.network = ConvNextUNet(arguments.drop_rate)
        load_initial_weights(self.network, arguments.initial_weights)
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(not any(substring in name for substring in arguments.freeze))
        self.network.to(DEVICE, memory_format=torch.channels_last)
        self.compiled_draw = torch.compile(self.draw_batch, disable=DEVICE == "cpu")
        self.compiled_loss = torch.compile(self.compute_batch_loss, disable=DEVICE == "cpu")

    def draw_batch(self, offsets: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        images, is_on_image, targets = sample_crops(
            self.bank.pixels, offsets, metadata, self.arguments.crop_size
        )
        return augment_intensity(images, is_on_image).contiguous(memory_format=torch.channels_last), targets

    def compute_batch_loss(self, images: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            outputs = self.network(images)
        return compute_boundary_losses(outputs.float(), targets).mean()

    def compute_gradients(self) -> Tensor:
        indices = self.bank.draw_indices(self.arguments.batch_size, self.arguments.real_fraction)
        loss = self.compiled_loss(
            *self.compiled_draw(self.bank.offsets[indices], self.bank.metadata[indices])
        )
        self.network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        return loss.detach()

    def train_network(self) -> None:
        """Save the exponential moving average of the weights at each log line and at the end."""
        optimizer = build_optimizer(self.network, self.arguments.encoder_rate_factor)
        average = copy.deepcopy(self.network).eval().requires_grad_(False)
        self.compute_gradients()  # compilation is not timed
        start_time = time.monotonic()
        losses = []
        while (progress := (time.monotonic() - start_time) / self.arguments.seconds) < 1:
            schedule = min(progress / 0.03, 1, (1 - progress) / 0.7)
            for group in optimizer.param_groups:
                group["lr"] = self.arguments.learning_rate * group["factor"] * schedule
            losses.append(self.compute_gradients())
            optimizer.step()
            if len(losses) % EMA_INTERVAL == 0:
                decay = max(0, 1 - 20 * EMA_INTERVAL / len(losses))  # averages the last 5% of the steps
                update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
                update_average(list(average.parameters()), list(self.network.parameters()), None)
            if len(losses) % LOG_INTERVAL == 0:
                mean_loss = torch.stack(losses[-LOG_INTERVAL:]).mean()
                print(f"{progress:.0%} step {len(losses)} loss {mean_loss:.3f}")
                save_model(average, self.arguments.output_path)
        print(f"{len(losses)} steps, {self.bank.synthesized_count} synthetic images")
        save_model(average, self.arguments.output_path)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    training, validation = read_sites(arguments)
    bank = ImageBank(training, arguments.bank_capacity, DEVICE)
    Trainer(bank, arguments).train_network()
    bank.close()
    model = Model.from_bytes(arguments.output_path.read_bytes(), arguments.output_path)
    for site, samples in validation.items():
        print(site, score_samples(model, samples))


if __name__ == "__main__":
    main()
