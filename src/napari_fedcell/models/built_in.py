"""The models that ship in the package."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_MODEL_NAME = "generalist"
STARTER_MODEL_NAME = "starter"


@dataclass(frozen=True)
class BuiltInModel:
    name: str
    description: str
    licence: str
    digest: str

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.safetensors")


BUILT_IN_MODELS = {
    model.name: model
    for model in (
        BuiltInModel(
            DEFAULT_MODEL_NAME,
            "Ships with napari-fedcell: cells and nuclei of most kinds",
            "BSD-3-Clause; its encoder derives from ConvNeXt, Apache-2.0",
            "41f5804c99b5a60fc2a9f3ab3f1b1ab82b6accacbfe11e57de0eacad0ed3e0a1",
        ),
        BuiltInModel(
            STARTER_MODEL_NAME,
            "Ships with napari-fedcell: small and fast",
            "BSD-3-Clause",
            "37adb5610a8ae80f3edc07e2e6b33e1ce0647c19cce1c59ec7ddc2e5831bc6d8",
        ),
    )
}
STARTER_MODEL_PATH = BUILT_IN_MODELS[STARTER_MODEL_NAME].path
